"""A prompt's path: which workers it was sent to, how far it got on each, and what failed.

The dispatcher writes the path, and no decision depends on it. It reads no clock. Whoever times the
prompt hears of each milestone as it is reached.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from router.dispatch.reasons import Reason
from router.dispatch.registry import WorkerHandle
from workers.protocol import Token


class Stage(StrEnum):
    QUEUE = "queue"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"
    RECOVERY = "recovery"  # the time that a failure has cost


class Milestone(Enum):
    SUBMITTED = auto()
    PREFILLING = auto()
    PREFILLED = auto()  # by a prefiller. The first token waits for the hand-over.
    PAUSED = auto()  # It has given up its batch slot, or its client has fallen behind.
    # A leg has given its first token, or its first since a failure or a pause: one of these two.
    DECODING = auto()
    TRANSFERRING = auto()  # The decoder has yet to get the KV cache.
    TRANSFERRED = auto()
    FAILED = auto()


@dataclass(eq=False)
class Leg:
    """A prompt's stay on one worker or one pair. Samples that travel together share a leg."""

    prefiller: WorkerHandle  # the decoder itself, unless the leg is split
    decoder: WorkerHandle
    reason: Reason  # why it is split, or is not
    stage: Stage = Stage.QUEUE  # the furthest that it has reached
    has_tokens: bool = False  # that the client gets
    is_flowing: bool = False  # It has given a token, and has not failed or paused since.
    has_failed: bool = False
    lost_workers: list[WorkerHandle] = field(default_factory=list)  # that died or fell silent
    prefill_s: float = 0.0  # by the worker's own clock

    @property
    def is_split(self) -> bool:
        return self.prefiller is not self.decoder

    @property
    def awaits_transfer(self) -> bool:
        return self.is_split and self.stage is not Stage.DECODE

    @property
    def is_steady(self) -> bool:
        """Whether a further token is no news."""
        return self.is_flowing and self.stage is Stage.DECODE

    def needs(self, worker: WorkerHandle) -> bool:
        return worker is self.decoder or (worker is self.prefiller and self.awaits_transfer)


class RequestPath:
    def __init__(self) -> None:
        self.legs: list[Leg] = []
        self.recoveries = 0
        self.on_milestone: Callable[[Milestone, Leg], None] = lambda milestone, leg: None
        self._is_recovering = False

    def begin(
        self, prefiller: WorkerHandle, decoder: WorkerHandle, reason: Reason, in_use: set[Leg]
    ) -> Leg:
        """`in_use` has the legs that the prompt's other samples are on."""
        leg = self._leg_to_join(prefiller, decoder, in_use)
        if leg is None:
            leg = Leg(prefiller, decoder, reason)
            self.legs.append(leg)
        self.on_milestone(Milestone.SUBMITTED, leg)
        return leg

    def note_prefill(self, leg: Leg) -> None:
        if leg.has_failed:
            return  # A worker's last reports may come after the news of its death.
        if leg.stage is Stage.QUEUE:
            leg.stage = Stage.PREFILL
        self.on_milestone(Milestone.PREFILLING, leg)

    def note_prefill_end(self, leg: Leg, prefill_s: float) -> None:
        if leg.has_failed or leg.has_tokens:
            return
        leg.stage = Stage.TRANSFER
        leg.prefill_s = prefill_s
        self.on_milestone(Milestone.PREFILLED, leg)

    def note_transfer_end(self, leg: Leg) -> None:
        if leg.stage is Stage.TRANSFER and not leg.has_failed:
            leg.stage = Stage.DECODE
            self.on_milestone(Milestone.TRANSFERRED, leg)

    def note_pause(self) -> None:
        for leg in self.legs:
            leg.is_flowing = False
        if self.legs:
            self.on_milestone(Milestone.PAUSED, self.legs[-1])

    def note_token(self, leg: Leg, token: Token, has_kv_cache: bool) -> None:
        """`has_kv_cache` says that the token is from a decoder that can go on from it."""
        if not leg.is_flowing:
            self._note_answer(leg, token)
        if has_kv_cache:
            self.note_transfer_end(leg)
        if not leg.decoder.is_responsive:  # The token was on its way when the decoder was lost.
            self.note_failure(leg)

    def note_failure(self, leg: Leg, lost_incarnation: str | None = None) -> None:
        """A decoder may know of a lost worker before the router does, and then names it."""
        leg.is_flowing = False
        leg.has_failed = True
        for worker in (leg.prefiller, leg.decoder):
            is_lost = not worker.is_responsive or worker.peer.incarnation == lost_incarnation
            if is_lost and leg.needs(worker) and worker not in leg.lost_workers:
                leg.lost_workers.append(worker)
        self._begin_recovery(leg)

    def note_no_worker(self) -> None:
        """A new prompt that finds no worker is in the queue. One that had a worker has lost it."""
        if self.legs:
            self._begin_recovery(self.legs[-1])

    def _begin_recovery(self, leg: Leg) -> None:
        self._is_recovering = True
        self.on_milestone(Milestone.FAILED, leg)

    def _note_answer(self, leg: Leg, token: Token) -> None:
        """A leg that had failed goes on if its silent worker wakes before another takes over."""
        leg.is_flowing = True
        leg.has_failed = False
        leg.lost_workers.clear()
        if not leg.has_tokens:
            leg.has_tokens = True
            leg.stage = Stage.TRANSFER if leg.awaits_transfer else Stage.DECODE
            leg.prefill_s = token.prefill_s
        self._is_recovering = False
        milestone = Milestone.TRANSFERRING if leg.awaits_transfer else Milestone.DECODING
        self.on_milestone(milestone, leg)

    def _leg_to_join(
        self, prefiller: WorkerHandle, decoder: WorkerHandle, in_use: set[Leg]
    ) -> Leg | None:
        """Without joining, a path would grow with each sample and each pause."""
        for leg in reversed(self.legs):
            has_same_workers = leg.prefiller is prefiller and leg.decoder is decoder
            is_current = leg is self.legs[-1] and not self._is_recovering
            is_setting_out = leg in in_use and leg.stage is Stage.QUEUE
            if has_same_workers and not leg.has_failed and (is_current or is_setting_out):
                return leg
        return None
