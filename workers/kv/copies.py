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
    """Asks the executor to copy pages, in order."""

    number: int
    pages: list[PageCopy]

    @property
    def follows_steps(self) -> bool:
        """Whether it must wait for every step that was launched before.

        A step in flight may yet write the source of a copy within the device. Any other copy reads
        a finished block, or fills a page that no step has.
        """
        return any(page.route is Route.WITHIN for page in self.pages)


class Copied(Struct, frozen=True, tag=True):
    number: int


class Copies:
    """Batches of copies run one after another, so a fence is just the number of a batch.

    Whoever gets a page in an extent that a pending copy touches must wait for that copy before a
    step or a peer uses the page. Only copies touch the host tier's pools, so they need no fences.
    """

    def __init__(self) -> None:
        self.finished = 0  # the number of the last batch that has ended
        self._number = 1  # of the batch that is being collected
        self._batch: list[PageCopy] = []
        self._busy: dict[int, int] = {}  # by extent: the last unfinished batch that touches it

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def add(self, copy: PageCopy, extents: Iterable[int]) -> int:
        """Returns the number of its batch."""
        self._batch.append(copy)
        self._busy.update(dict.fromkeys(extents, self._number))
        return self._number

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
