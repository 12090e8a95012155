"""The receiving end: when granted pages may be used, and when they may be freed.

Nothing cancels a write. So pages that are given up on stay in quarantine until their sender
says that it has stopped or, if it is dead, until our agent has been replaced. No timer frees them.
"""

from dataclasses import dataclass
from enum import Enum, auto

from transceiver.messages import Notice, Progress


class Verdict(Enum):
    ARRIVED = auto()  # the pages are whole
    FAILED = auto()  # the state will not come; the pages go into quarantine
    CLEARED = auto()  # nothing can write to the pages any more


@dataclass(frozen=True, slots=True)
class Outcome:
    transfer: str
    verdict: Verdict
    reason: str = ""


class _State(Enum):
    GRANTED = auto()
    LANDING = auto()
    QUARANTINED = auto()
    ORPHANED = auto()  # in quarantine, and the sender will never speak again


@dataclass(slots=True)
class _Receive:
    sender: str
    state: _State = _State.GRANTED


_WANTED = (_State.GRANTED, _State.LANDING)


class Receiver:
    """Read and clear `outcomes` after any call. A transfer ends with ARRIVED or CLEARED."""

    def __init__(self, timeout_s: float) -> None:
        self.outcomes: list[Outcome] = []
        self.is_open = False  # Nothing may be granted while our agents are being made.
        self.received_bytes = 0
        self._timeout_s = timeout_s
        self._receives: dict[str, _Receive] = {}
        self._landing: set[str] = set()
        self._heard_s: dict[str, float] = {}

    @property
    def landing(self) -> bool:
        """Whether some sender has posted its last write, and we wait for it."""
        return bool(self._landing)

    def expect(self, transfer: str, sender: str) -> None:
        self._receives[transfer] = _Receive(sender)

    def abandon(self, transfer: str) -> None:
        self._move(transfer, _State.QUARANTINED)

    def hear(self, notice: Notice, now: float) -> None:
        receive = self._receives.get(notice.transfer)
        if receive is None or receive.state is _State.ORPHANED:
            return  # Its last words were overtaken by the news of its death.
        self._heard_s[receive.sender] = now
        self.received_bytes += notice.sent_bytes
        wanted = receive.state in _WANTED
        match notice.progress:
            case Progress.SENDING if wanted:
                self._move(notice.transfer, _State.LANDING)
            case Progress.FAILED:
                self._fail(notice.transfer, notice.reason)
            case Progress.DONE if wanted:
                self._end(notice.transfer, Verdict.ARRIVED)
            case Progress.DONE | Progress.STOPPED:
                self._end(notice.transfer, Verdict.CLEARED)

    def lose(self, sender: str) -> bool:
        """The sender has exited. Returns whether our agent must now be replaced."""
        self._heard_s.pop(sender, None)
        orphans = [name for name, receive in self._receives.items() if receive.sender == sender]
        for transfer in orphans:
            self._fail(transfer, "the context worker is gone")
            self._move(transfer, _State.ORPHANED)
        # If it is being replaced already, the sender never knew the new one.
        replace = bool(orphans) and self.is_open
        if replace:
            self.is_open = False
        return replace

    def opened(self) -> None:
        self.is_open = True
        for transfer, receive in list(self._receives.items()):
            if receive.state is _State.ORPHANED:
                self._end(transfer, Verdict.CLEARED)

    def expire(self, now: float) -> None:
        for transfer in sorted(self._landing):
            if now >= self._deadline(transfer):
                self._fail(transfer, f"the context worker was silent for {self._timeout_s:g} s")

    def next_deadline(self) -> float | None:
        return min(map(self._deadline, self._landing), default=None)

    def _deadline(self, transfer: str) -> float:
        return self._heard_s[self._receives[transfer].sender] + self._timeout_s

    def _fail(self, transfer: str, reason: str) -> None:
        if self._receives[transfer].state in _WANTED:
            self.abandon(transfer)
            self.outcomes.append(Outcome(transfer, Verdict.FAILED, reason))

    def _move(self, transfer: str, state: _State) -> None:
        self._receives[transfer].state = state
        if state is _State.LANDING:
            self._landing.add(transfer)
        else:
            self._landing.discard(transfer)

    def _end(self, transfer: str, verdict: Verdict) -> None:
        del self._receives[transfer]
        self._landing.discard(transfer)
        self.outcomes.append(Outcome(transfer, verdict))
