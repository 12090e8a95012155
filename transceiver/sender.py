"""The sending end: which pages to write when, and when the source may let go of them."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from transceiver.layout import Layout
from transceiver.messages import Grant, Notice, Progress, Write, Written

# A long transfer is cut into writes of about this size, whose ends show that it is moving.
_WRITE_BYTES = 64 << 20


@dataclass(slots=True)
class _Send:
    grant: Grant
    unsent: list[deque[int]]  # for each group, the positions not yet written
    lane: int = 0
    writes: int = 0
    sent_bytes: int = 0
    posted_all: bool = False
    called_off: bool = False
    broken: bool = False


@dataclass(slots=True)
class _Link:
    """The writes under way to one endpoint."""

    moved_s: float
    writes: int = 0


class Sender:
    """Read and clear `writes` and `notices` after any call."""

    def __init__(self, layout: Layout, streaming: bool, timeout_s: float) -> None:
        self.writes: list[Write] = []
        self.notices: list[Notice] = []
        self.sent_bytes = 0
        self._layout = layout
        self._streaming = streaming
        self._timeout_s = timeout_s
        self._numbers = itertools.count()
        self._sends: dict[str, _Send] = {}
        self._links: dict[str, _Link] = {}

    def open(self, grant: Grant) -> None:
        self._sends[grant.transfer] = _Send(grant, [deque(sorted(p)) for p in grant.pages])

    def offer(
        self,
        transfer: str,
        lane: int,
        tables: Sequence[Sequence[int]],
        tokens: int,
        last: bool,
        now: float,
    ) -> None:
        """The state of the first `tokens` is in memory. Write what is granted and final."""
        send = self._sends.get(transfer)
        if send is None or send.called_off or not (last or self._streaming):
            return
        send.lane = lane
        for index, (group, unsent) in enumerate(zip(self._layout.groups, send.unsent, strict=True)):
            full_blocks = 0 if group.recurrent else tokens // self._layout.block_tokens
            ready = []
            while unsent and (last or unsent[0] < full_blocks):
                ready.append(unsent.popleft())
            pages = max(1, _WRITE_BYTES // group.page_bytes)
            for start in range(0, len(ready), pages):
                self._post(send, index, tables[index], ready[start : start + pages], now)
        if last:
            send.posted_all = True
            self._report(send)

    def is_writing(self, transfer: str) -> bool:
        """Whether a write may still be reading the source's pages."""
        return transfer in self._sends and self._sends[transfer].writes > 0

    def written(self, event: Written, now: float) -> None:
        send = self._sends[event.transfer]
        send.writes -= 1
        send.sent_bytes += event.sent_bytes
        self.sent_bytes += event.sent_bytes
        link = self._links[send.grant.endpoint[0].name]
        link.writes -= 1
        link.moved_s = now
        if not link.writes:
            del self._links[send.grant.endpoint[0].name]
        if event.error:
            send.broken = True
            self.call_off(event.transfer, event.error)
        else:
            self._report(send)

    def call_off(self, transfer: str, failure: str = "") -> None:
        """Post no more. The transfer stops once the writes already posted have ended."""
        send = self._sends.get(transfer)
        if send is None:
            return
        if failure and not send.called_off:
            self.notices.append(Notice(transfer, Progress.FAILED, reason=failure))
        send.called_off = True
        self._report(send)

    def tick(self, now: float) -> bool:
        """Show signs of life. Returns whether a write is stuck, which only a new agent ends."""
        # A write that queues behind others to the same peer is not late while they move.
        stuck = [name for name, link in self._links.items() if now > link.moved_s + self._timeout_s]
        for name in stuck:
            self._links[name].moved_s = now
        for transfer, send in self._sends.items():
            if send.writes and send.grant.endpoint[0].name in stuck:
                self.call_off(transfer, f"no write ended in {self._timeout_s:g} s")
            elif not send.called_off:
                self.notices.append(Notice(transfer, Progress.QUEUED))
        return bool(stuck)

    def _post(
        self, send: _Send, group: int, table: Sequence[int], positions: list[int], now: float
    ) -> None:
        grant = send.grant
        sources = [table[position] for position in positions]
        targets = [grant.pages[group][position] for position in positions]
        self.writes.append(
            Write(
                next(self._numbers),
                grant.transfer,
                send.lane,
                grant.endpoint,
                group,
                sources,
                targets,
            )
        )
        send.writes += 1
        self._links.setdefault(grant.endpoint[0].name, _Link(now)).writes += 1

    def _report(self, send: _Send) -> None:
        transfer = send.grant.transfer
        if not send.writes and (send.called_off or send.posted_all):
            del self._sends[transfer]
            progress = Progress.STOPPED if send.called_off else Progress.DONE
            progress = Progress.BROKEN if send.broken else progress
            self.notices.append(Notice(transfer, progress, send.sent_bytes))
        elif send.posted_all and not send.called_off:
            self.notices.append(Notice(transfer, Progress.SENDING))
