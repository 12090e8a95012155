"""Copies between pages, and the fences that make steps and KV transfers wait for them."""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct


class Route(Enum):
    WITHIN = "within"
    TO_HOST = "to host"
    FROM_HOST = "from host"


class PageCopy(Struct, frozen=True, array_like=True):
    route: Route
    dp_rank: int
    group: int
    source: int
    target: int


class Copy(Struct, frozen=True, tag=True):
    """Asks the runner to copy pages, in order, after every step that was launched before."""

    number: int
    pages: list[PageCopy]


class Copied(Struct, frozen=True, tag=True):
    number: int


class Copies:
    """Batches of copies run one after another, so a fence is just the number of a batch.

    Whoever gets a page in an extent that a pending copy touches must wait for that copy before a
    step or a peer uses the page. Only copies touch the host tier, so it needs no fences.
    """

    def __init__(self) -> None:
        self.finished = 0  # the number of the last batch that has ended
        self._number = 1  # of the batch that is being collected
        self._batch: list[PageCopy] = []
        self._busy: dict[int, int] = {}  # by extent: the last unfinished batch that touches it

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def add(self, copy: PageCopy, extents: Iterable[int]) -> None:
        self._batch.append(copy)
        self._busy.update(dict.fromkeys(extents, self._number))

    def fence(self, extent: int) -> int:
        return self._busy.get(extent, 0)

    def flush(self) -> list[Copy]:
        """The command for the copies collected so far, if there are any."""
        if not self._batch:
            return []
        copy = Copy(self._number, self._batch)
        self._number += 1
        self._batch = []
        return [copy]

    def finish(self, event: Copied) -> None:
        self.finished = event.number
        self._busy = {extent: last for extent, last in self._busy.items() if last > event.number}
