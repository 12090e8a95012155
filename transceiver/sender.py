"""The sending end of a KV transfer: which pages to write when, and when they may be freed.

A page goes whole or, if a step offers its first bands while it computes the rest, band by band.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transceiver.layout import MOST_BANDS, Layout
from transceiver.messages import Grant, Notice, Progress, Reopen, Write, Written

# A long transfer is cut into writes of about this size, whose ends show that it is moving.
_WRITE_BYTES = 64 << 20
_ENDLESS = 2**31
_Tables = Sequence[Sequence[int]]  # a block table for each group


@dataclass(frozen=True, slots=True)
class Computed:
    """How far a prefill has come: its first `tokens` have passed through the first `bands`."""

    dp_rank: int
    tables: _Tables
    tokens: int
    is_whole_prompt: bool
    bands: int = MOST_BANDS


class _Unsent:
    """What is left to write of one group's granted pages."""

    def __init__(self, places: list[int]) -> None:
        self._places = places  # in the block table, in order
        self._taken = [0] * MOST_BANDS  # for each band, how many of them are written

    def take(self, end: int, bands: int) -> list[tuple[range, list[int]]]:
        """What is unwritten of the places before `end`, in the first `bands`.

        Neighbouring bands that lack the same places come as one range, to make one write.
        """
        ready = bisect.bisect_left(self._places, end)
        parts = []
        first = 0
        for taken, equals in itertools.groupby(self._taken[:bands]):
            run = range(first, first + len(list(equals)))
            first = run.stop
            if taken < ready:
                parts.append((run, self._places[taken:ready]))
        self._taken[:bands] = [max(taken, ready) for taken in self._taken[:bands]]
        return parts


@dataclass(slots=True)
class _Send:
    grant: Grant
    unsent: list[_Unsent]  # for each group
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
        self.is_streaming = streaming  # whether pages leave before the prefill has ended
        self._layout = layout
        self._timeout_s = timeout_s
        self._numbers = itertools.count()
        self._sends: dict[str, _Send] = {}
        self._links: dict[str, _Link] = {}

    def open(self, grant: Grant) -> None:
        self._sends[grant.transfer] = _Send(grant, [_Unsent(sorted(p)) for p in grant.pages])

    def offer(self, transfer: str, computed: Computed, now: float) -> list[Write | Notice]:
        """Write what will not change again of the granted pages."""
        send = self._sends.get(transfer)
        is_last = computed.is_whole_prompt and computed.bands == MOST_BANDS
        if send is None or send.aborted or not (is_last or self.is_streaming):
            return []
        writes: list[Write] = []
        for index, (group, unsent) in enumerate(zip(self._layout.groups, send.unsent, strict=True)):
            full_blocks = 0 if group.recurrent else computed.tokens // self._layout.block_tokens
            end = _ENDLESS if computed.is_whole_prompt else full_blocks
            for bands, places in unsent.take(end, computed.bands):
                writes += self._writes(send.grant, computed, index, bands, places)
        if writes:
            send.writes += len(writes)
            link = self._links.setdefault(send.grant.endpoint[0].name, _Link(now))
            link.writes += len(writes)
        send.posted_all = is_last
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
        is_news = bool(failure) and not send.aborted
        send.aborted = True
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

    def _writes(
        self, grant: Grant, computed: Computed, group: int, bands: range, places: list[int]
    ) -> Iterator[Write]:
        page_bytes = sum(self._layout.band_bytes[group][band] for band in bands)
        if not page_bytes:
            return  # The group has no layer in these bands.
        pages = max(1, _WRITE_BYTES // page_bytes)
        for start in range(0, len(places), pages):
            some = places[start : start + pages]
            yield Write(
                number=next(self._numbers),
                transfer=grant.transfer,
                dp_rank=computed.dp_rank,
                endpoint=grant.endpoint,
                group=group,
                sources=[computed.tables[group][place] for place in some],
                targets=[grant.pages[group][place] for place in some],
                first_band=bands.start,
                end_band=bands.stop,
            )

    def _report(self, send: _Send) -> list[Notice]:
        transfer = send.grant.transfer
        if not send.writes and (send.aborted or send.posted_all):
            del self._sends[transfer]
            progress = Progress.STOPPED if send.aborted else Progress.DONE
            return [Notice(transfer, Progress.BROKEN if send.broken else progress, send.sent_bytes)]
        return [Notice(transfer, Progress.SENDING)] if send.posted_all and not send.aborted else []
