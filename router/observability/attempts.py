"""A prompt's path as users read it: in /perf_metrics, the dashboard, the log and traces."""

import itertools
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from router.dispatch.path import Leg, Stage
from router.dispatch.reasons import Reason
from router.dispatch.registry import State, WorkerHandle


class Failure(StrEnum):
    DIED = "died"
    SILENT = "silent"
    LEFT = "left"  # A drained worker may be ended while a request is still on its way there.
    TRANSFER_FAILED = "transfer failed"
    GIVEN_BACK = "given back"  # as by a worker that has not heard from the router for too long


class AttemptRecord(Struct, frozen=True):
    """A leg, as /perf_metrics lists it."""

    prefiller: str
    decoder: str
    reason: Reason  # why it was split, or was not
    reached: Stage
    transferred_at: float | None  # the Unix time at which the decoder had the KV cache
    failure: Failure | None
    failed_workers: tuple[str, ...]


def record(leg: Leg, transferred_at: float | None) -> AttemptRecord:
    return AttemptRecord(
        prefiller=leg.prefiller.id,
        decoder=leg.decoder.id,
        reason=leg.reason,
        reached=leg.stage,
        transferred_at=transferred_at,
        failure=_failure(leg),
        failed_workers=tuple(worker.id for worker in leg.lost_workers),
    )


def prefilled_by(legs: Sequence[Leg]) -> str | None:
    """The worker that gave the first token or, until one has, the one that is prefilling."""
    if not legs:
        return None
    for leg in legs:
        if leg.has_tokens:
            return leg.prefiller.id
    latest = legs[-1]
    is_under_way = latest.stage is not Stage.QUEUE and not latest.has_failed
    return latest.prefiller.id if is_under_way else None


def decoded_by(legs: Sequence[Leg]) -> tuple[str, ...]:
    """The decoders in their order. One that has two legs in a row is named once."""
    decoders = [leg.decoder.id for leg in legs if _has_decoded(leg)]
    return tuple(decoder for decoder, _ in itertools.groupby(decoders))


def describe(legs: Sequence[Leg], is_open: bool) -> str:
    """Such as "context-0 for generation-0 (died), then context-0 → generation-1".

    An arrow is a KV transfer that was completed, and "for" one that was not.
    """
    if not legs:
        return "no worker"
    return ", then ".join(_describe_leg(leg, is_open) for leg in legs)


def _has_decoded(leg: Leg) -> bool:
    never_got_kv_cache = leg.has_failed and leg.awaits_transfer
    return leg.has_tokens and not never_got_kv_cache


def _describe_leg(leg: Leg, is_open: bool) -> str:
    prefiller = _describe_worker(leg.prefiller, leg)
    decoder = _describe_worker(leg.decoder, leg)
    failed_without_loss = leg.has_failed and not leg.lost_workers
    may_yet_decode = is_open and not leg.has_failed
    decoder_matters = leg.decoder in leg.lost_workers or failed_without_loss or may_yet_decode

    if not leg.is_split:
        text = decoder
    elif leg.stage is Stage.DECODE:
        text = f"{prefiller} → {decoder}"
    elif decoder_matters:
        text = f"{prefiller} for {decoder}"
    else:
        text = prefiller

    if leg.stage is Stage.QUEUE:
        text = f"sent to {text}"
    if failed_without_loss:
        text = f"{text} ({_failure(leg)})"
    return text


def _describe_worker(worker: WorkerHandle, leg: Leg) -> str:
    return f"{worker.id} ({_failure(leg)})" if worker in leg.lost_workers else worker.id


def _failure(leg: Leg) -> Failure | None:
    exited = [worker for worker in leg.lost_workers if worker.dead]
    if any(worker.state is State.DEAD for worker in exited):
        return Failure.DIED
    if exited:
        return Failure.LEFT
    if leg.lost_workers:
        return Failure.SILENT
    if not leg.has_failed:
        return None
    was_transferring = leg.awaits_transfer and leg.stage is not Stage.QUEUE
    return Failure.TRANSFER_FAILED if was_transferring else Failure.GIVEN_BACK
