"""The sending end of a KV transfer: which pages to write when, and when they may be freed."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from transceiver.layout import Layout
from transceiver.messages import Grant, Notice, Progress, Reopen, Write, Written

# A long transfer is cut into writes of about this size, whose ends show that it is moving.
_WRITE_BYTES = 64 << 20
_Tables = Sequence[Sequence[int]]  # a block table for each group


@dataclass(slots=True)
class _Send:
    grant: Grant
    unsent: list[deque[int]]  # for each group, the positions not yet written
    dp_rank: int = 0
    writes: int = 0
    sent_bytes: int = 0
    posted_all: bool = False
    aborted: bool = False
    broken: bool = False


@dataclass(slots=True)
class _Link:
    """The writes under way to one endpoint."""

    moved_s: float
    writes: int = 0


class Sender:
    """Methods return the writes to post, and the notices to send to the receiver."""

    def __init__(self, layout: Layout, streaming: bool, timeout_s: float) -> None:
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
        self, transfer: str, dp_rank: int, tables: _Tables, tokens: int, last: bool, now: float
    ) -> list[Write | Notice]:
        """The first `tokens` are computed. Write the granted pages that will not change again."""
        send = self._sends.get(transfer)
        if send is None or send.aborted or not (last or self._streaming):
            return []
        writes = []
        send.dp_rank = dp_rank
        for index, (group, unsent) in enumerate(zip(self._layout.groups, send.unsent, strict=True)):
            full_blocks = 0 if group.recurrent else tokens // self._layout.block_tokens
            ready = []
            while unsent and (last or unsent[0] < full_blocks):
                ready.append(unsent.popleft())
            pages = max(1, _WRITE_BYTES // group.page_bytes)
            for start in range(0, len(ready), pages):
                positions = ready[start : start + pages]
                writes.append(self._write(send, index, tables[index], positions, now))
        send.posted_all = last
        return [*writes, *self._report(send)]

    def is_writing(self, transfer: str) -> bool:
        """Whether a write may still be reading the source's pages."""
        return transfer in self._sends and self._sends[transfer].writes > 0

    def written(self, event: Written, now: float) -> list[Notice]:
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
            return self.abort(event.transfer, event.error)
        return self._report(send)

    def abort(self, transfer: str, failure: str = "") -> list[Notice]:
        """Post no more. The transfer stops once the writes already posted have ended."""
        if (send := self._sends.get(transfer)) is None:
            return []
        is_news, send.aborted = failure and not send.aborted, True
        notices = [Notice(transfer, Progress.FAILED, reason=failure)] if is_news else []
        return notices + self._report(send)

    def tick(self, now: float) -> list[Notice | Reopen]:
        """Send heartbeats, and fail stuck writes, which only a new agent can end."""
        # A write that queues behind others to the same peer is not late while they move.
        stuck = [name for name, link in self._links.items() if now > link.moved_s + self._timeout_s]
        for name in stuck:
            self._links[name].moved_s = now
        commands: list[Notice | Reopen] = [Reopen()] if stuck else []
        for transfer, send in self._sends.items():
            if send.writes and send.grant.endpoint[0].name in stuck:
                commands += self.abort(transfer, f"no write ended in {self._timeout_s:g} s")
            elif not send.aborted:
                commands.append(Notice(transfer, Progress.HEARTBEAT))
        return commands

    def _write(
        self, send: _Send, group: int, table: Sequence[int], positions: list[int], now: float
    ) -> Write:
        grant, number = send.grant, next(self._numbers)
        sources = [table[position] for position in positions]
        targets = [grant.pages[group][position] for position in positions]
        send.writes += 1
        self._links.setdefault(grant.endpoint[0].name, _Link(now)).writes += 1
        return Write(number, grant.transfer, send.dp_rank, grant.endpoint, group, sources, targets)

    def _report(self, send: _Send) -> list[Notice]:
        transfer = send.grant.transfer
        if not send.writes and (send.aborted or send.posted_all):
            del self._sends[transfer]
            progress = Progress.STOPPED if send.aborted else Progress.DONE
            return [Notice(transfer, Progress.BROKEN if send.broken else progress, send.sent_bytes)]
        return [Notice(transfer, Progress.SENDING)] if send.posted_all and not send.aborted else []
