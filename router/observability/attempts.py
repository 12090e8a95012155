"""A prompt's path as users read it: in /perf_metrics, the dashboard, the log and traces."""

import itertools
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from router.dispatch.path import Leg, Stage
from router.dispatch.reasons import Reason
from router.dispatch.registry import State


class Failure(StrEnum):
    DIED = "died"
    SILENT = "silent"
    LEFT = "left"  # A drained worker may be ended while a request is still on its way there.
    TRANSFER_FAILED = "transfer failed"
    GIVEN_BACK = "given back"  # as by a worker that has not heard from the router for too long


class AttemptRecord(Struct, frozen=True):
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
    """The worker that gave the first token or, until one has, the one that has the prefill."""
    for leg in legs:
        if leg.has_tokens:
            return leg.prefiller.id
    if legs and legs[-1].stage is not Stage.QUEUE and not legs[-1].has_failed:
        return legs[-1].prefiller.id
    return None


def decoded_by(legs: Sequence[Leg]) -> tuple[str, ...]:
    """A decoder that never got the KV cache, because of a failure, has decoded nothing."""
    answering = (leg for leg in legs if leg.has_tokens)
    decoders = (leg.decoder.id for leg in answering if not (leg.has_failed and leg.awaits_transfer))
    return tuple(decoder for decoder, _ in itertools.groupby(decoders))


def describe(legs: Sequence[Leg], is_open: bool) -> str:
    """Such as "context-0 for generation-0 (died), then context-0 → generation-1".

    An arrow is a KV transfer that was completed, and "for" one that was not.
    """
    return ", then ".join(_describe(leg, is_open) for leg in legs) or "no worker"


def _describe(leg: Leg, is_open: bool) -> str:
    prefiller, decoder = leg.prefiller.id, leg.decoder.id
    if leg.prefiller in leg.lost_workers:
        prefiller += f" ({_failure(leg)})"
    if leg.decoder in leg.lost_workers:
        decoder += f" ({_failure(leg)})"
    cause = f" ({_failure(leg)})" if leg.has_failed and not leg.lost_workers else ""
    if leg.stage is Stage.DECODE:
        return (f"{prefiller} → {decoder}" if leg.is_split else decoder) + cause
    decoder_matters = leg.decoder in leg.lost_workers or cause or (is_open and not leg.has_failed)
    workers = f"{prefiller} for {decoder}" if leg.is_split and decoder_matters else prefiller
    return ("sent to " if leg.stage is Stage.QUEUE else "") + workers + cause


def _failure(leg: Leg) -> Failure | None:
    states = {worker.state for worker in leg.lost_workers if worker.dead}
    if states:
        return Failure.DIED if State.DEAD in states else Failure.LEFT
    if leg.lost_workers:
        return Failure.SILENT
    if not leg.has_failed:
        return None
    was_transferring = leg.awaits_transfer and leg.stage is not Stage.QUEUE
    return Failure.TRANSFER_FAILED if was_transferring else Failure.GIVEN_BACK
