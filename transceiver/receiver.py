"""The receiving end: when granted pages may be used, and when they may be freed.

Nothing cancels a write. So pages that are given up on stay in quarantine until their sender
says that it has stopped or, if it cannot, until our agent has been replaced. No timer frees them.
"""

from dataclasses import dataclass
from enum import Enum, auto

from transceiver.messages import Notice, Progress, Reopen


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
    agent: int  # which of ours the grant names
    heard_s: float
    state: _State = _State.GRANTED


_WANTED = (_State.GRANTED, _State.LANDING)


class Receiver:
    """Read and clear `outcomes` and `commands` after any call.

    A transfer ends with ARRIVED or CLEARED.
    """

    def __init__(self, timeout_s: float) -> None:
        self.outcomes: list[Outcome] = []
        self.commands: list[Reopen] = []
        self.is_open = False  # Nothing may be granted while our agents are being made.
        self.received_bytes = 0
        self._agent = 0
        self._timeout_s = timeout_s
        self._receives: dict[str, _Receive] = {}
        self._landing: set[str] = set()

    @property
    def landing(self) -> bool:
        """Whether some sender has posted its last write, and we wait for it."""
        return bool(self._landing)

    def expect(self, transfer: str, sender: str, now: float) -> None:
        self._receives[transfer] = _Receive(sender, self._agent, now)

    def abandon(self, transfer: str) -> None:
        self._move(transfer, _State.QUARANTINED)

    def hear(self, notice: Notice, now: float) -> None:
        receive = self._receives.get(notice.transfer)
        if receive is None or receive.state is _State.ORPHANED:
            return  # Its last words were overtaken by the news of its death.
        receive.heard_s = now
        self.received_bytes += notice.sent_bytes
        wanted = receive.state in _WANTED
        match notice.progress:
            case Progress.SENDING if wanted:
                self._move(notice.transfer, _State.LANDING)
            case Progress.FAILED:
                self._fail(notice.transfer, notice.reason)
            case Progress.BROKEN:
                self._orphan(notice.transfer, "the context worker lost the transfer")
            case Progress.DONE if wanted:
                self._end(notice.transfer, Verdict.ARRIVED)
            case Progress.DONE | Progress.STOPPED:
                self._end(notice.transfer, Verdict.CLEARED)

    def suspect(self, sender: str) -> None:
        for transfer in self._from(sender):
            self._fail(transfer, "the context worker does not answer")

    def lose(self, sender: str) -> None:
        """The sender has exited."""
        for transfer in self._from(sender):
            self._orphan(transfer, "the context worker is gone")

    def reopen(self) -> None:
        """Replace our agent, unless that is under way."""
        if self.is_open:
            self.is_open = False
            self._agent += 1
            self.commands.append(Reopen())

    def opened(self) -> None:
        self.is_open = True
        for transfer in self._in(_State.ORPHANED):
            self._end(transfer, Verdict.CLEARED)

    def tick(self, now: float) -> list[str]:
        """Fail what has gone quiet. Returns the transfers whose senders have yet to stop."""
        unstopped = self._in(_State.QUARANTINED)
        for transfer, receive in self._receives.items():
            if now > receive.heard_s + self._timeout_s:
                self._fail(transfer, f"the context worker was silent for {self._timeout_s:g} s")
        return unstopped

    def unreached(self, now: float) -> list[str]:
        """The senders that hold pages in quarantine, and have not been heard from in time."""
        held = map(self._receives.__getitem__, self._in(_State.QUARANTINED))
        return sorted({each.sender for each in held if now > each.heard_s + self._timeout_s})

    def _from(self, sender: str) -> list[str]:
        return [name for name, receive in self._receives.items() if receive.sender == sender]

    def _in(self, state: _State) -> list[str]:
        return [name for name, receive in self._receives.items() if receive.state is state]

    def _orphan(self, transfer: str, reason: str) -> None:
        self._fail(transfer, reason)
        self._move(transfer, _State.ORPHANED)
        if self._receives[transfer].agent == self._agent:
            self.reopen()
        elif self.is_open:
            self._end(transfer, Verdict.CLEARED)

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
