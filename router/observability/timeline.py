"""Divides a prompt's time into stages, from the milestones of its path. It reads no clock.

Without a failure the stages are queue, prefill, transfer and decode, in that order. A failure turns
the work that it wasted into recovery, which lasts until the prompt is back where it was: until
another prefill begins or, once the answer has begun, until its next token. A prompt that is paused
is in the queue again, for as long.
"""

from dataclasses import dataclass

from msgspec import Struct

from router.dispatch.path import Leg, Milestone, Stage


class Stretch(Struct, frozen=True):
    stage: Stage
    took_s: float


@dataclass(slots=True)
class _Start:
    stage: Stage
    at_s: float


class Timeline:
    def __init__(self, arrived_s: float, tokenized_s: float) -> None:
        self._starts = [_Start(Stage.QUEUE, arrived_s)]
        self._submitted_s = tokenized_s
        self._has_tokens = False
        self._is_prefilled = False  # and waits for its hand-over
        # A stream's wait begins once its client has had every token, which may be much later.
        self._is_paused = False

    def note(self, milestone: Milestone, leg: Leg, now: float, last_token_s: float) -> None:
        if self._is_paused and milestone is not Milestone.SUBMITTED:
            self._is_paused = False
            self._enter(Stage.QUEUE, last_token_s)
        current = self._starts[-1]
        match milestone:
            case Milestone.SUBMITTED:
                self._submitted_s = now
                self._is_prefilled = False
                if current.stage is Stage.TRANSFER and not self._has_tokens:
                    self._enter(Stage.QUEUE, now)
            case Milestone.PREFILLING if not self._has_tokens:
                self._enter(Stage.PREFILL, now)
            case Milestone.PREFILLED if not self._has_tokens:
                self._end_prefill(leg.prefill_s, now)
                self._enter(Stage.TRANSFER, now)
                self._is_prefilled = True
            case Milestone.PAUSED if self._is_working_towards_first_token():
                self._enter(Stage.QUEUE, now)
            case Milestone.PAUSED if current.stage in (Stage.TRANSFER, Stage.DECODE):
                self._is_paused = True
            case Milestone.DECODING:
                self._end_prefill(leg.prefill_s, now)
                self._enter(Stage.DECODE, now)
                self._has_tokens = True
            # A stream that migrates, or one sample among others that decode, stays in decode.
            case Milestone.TRANSFERRING if current.stage is not Stage.DECODE:
                self._end_prefill(leg.prefill_s, now)
                self._enter(Stage.TRANSFER, now)
                self._has_tokens = True
            case Milestone.TRANSFERRED if current.stage is Stage.TRANSFER:
                # Before its first token, the request now waits for a batch slot.
                self._enter(Stage.DECODE if self._has_tokens else Stage.QUEUE, now)
            case Milestone.FAILED:
                self._fail(last_token_s)

    def stretches(self, end_s: float, last_token_s: float) -> tuple[Stretch, ...]:
        starts = self._starts.copy()
        if self._is_paused:
            starts.append(_Start(Stage.QUEUE, max(last_token_s, starts[-1].at_s)))
        times_s = [min(start.at_s, end_s) for start in starts] + [end_s]
        return tuple(
            Stretch(start.stage, until_s - from_s)
            for start, from_s, until_s in zip(starts, times_s, times_s[1:], strict=False)
            if until_s > from_s
        )

    def _is_working_towards_first_token(self) -> bool:
        return not self._has_tokens and self._starts[-1].stage in (Stage.PREFILL, Stage.TRANSFER)

    def _fail(self, last_token_s: float) -> None:
        """A failure is noticed late, so the recovery begins with the last progress that is kept."""
        match self._starts[-1].stage:
            case Stage.QUEUE:
                self._enter(Stage.RECOVERY, self._submitted_s)
            case Stage.PREFILL | Stage.TRANSFER:
                wasted = self._starts.pop()
                if self._is_working_towards_first_token():  # That prefill gave the client nothing.
                    wasted = self._starts.pop()
                self._enter(Stage.RECOVERY, wasted.at_s)
            case Stage.DECODE:
                self._enter(Stage.RECOVERY, last_token_s)

    def _end_prefill(self, prefill_s: float, now: float) -> None:
        """The worker's own measure is better than when a busy router heard that it had begun."""
        if self._has_tokens or self._is_prefilled:
            return
        if self._starts[-1].stage is Stage.PREFILL:
            self._starts.pop()
        self._enter(Stage.PREFILL, max(now - prefill_s, self._submitted_s))

    def _enter(self, stage: Stage, at_s: float) -> None:
        """A stage that would be left with no time is taken out."""
        if at_s <= self._starts[-1].at_s and self._starts[1:]:
            at_s = self._starts.pop().at_s
        if stage is not self._starts[-1].stage:
            self._starts.append(_Start(stage, at_s))
