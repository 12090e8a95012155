"""The pages of one group: a free list, reference counts, and the LRU index for prefix caching."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Each page is free, held, or cached: no one holds it, but it can be found by its key.

    A cached page is *spare* if its block is also kept somewhere else. Spare pages are evicted
    first, so that the caches together hold as many different blocks as they can.
    """

    def __init__(self, pages_per_extent: int, extents: Iterable[int]) -> None:
        self.pages_per_extent = pages_per_extent
        self.index: dict[bytes, int] = {}  # pages, by key
        self.changed: set[bytes] = set()  # keys that have entered or left the index
        self.holders: dict[int, int] = {}  # for each held page, how many hold it
        self.idle_extents: dict[int, None] = {}  # those with no held page, longest idle first
        self._keys: dict[int, bytes] = {}
        self._free: dict[int, None] = {}  # taken from the end, where memory is warm
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._spare: OrderedDict[int, None] = OrderedDict()  # These are not in `_cached`.
        self._held_pages: dict[int, int] = {}  # for each extent that is not idle, how many
        for extent in sorted(extents, reverse=True):
            self.add_extent(extent)

    def __len__(self) -> int:
        return self.available + len(self.holders)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached) + len(self._spare)

    def extent(self, page: int) -> int:
        return page // self.pages_per_extent

    def pages(self, extent: int) -> range:
        return range(extent * self.pages_per_extent, (extent + 1) * self.pages_per_extent)

    def next_free(self, most: int) -> list[int]:
        """The free pages that `take` will hand out first."""
        return list(itertools.islice(reversed(self._free), most))

    def take(self) -> tuple[int, bytes | None]:
        """Hold a page for new contents. Also returns the key of an only copy that this evicts."""
        if self._free:
            page, _ = self._free.popitem()
            evicted = None
        elif self._spare:
            page, _ = self._spare.popitem(last=False)
            self._forget(page)
            evicted = None
        else:
            page, _ = self._cached.popitem(last=False)
            evicted = self._forget(page)
        self._hold_first(page)
        return page, evicted

    def hold(self, page: int) -> None:
        """Become a holder of a page that is held or cached."""
        if page in self.holders:
            self.holders[page] += 1
        else:
            del self._queue_of(page)[page]
            self._hold_first(page)

    def release(self, page: int, is_spare: bool = False) -> None:
        """Only the last holder decides whether the page is spare."""
        if self.holders[page] > 1:
            self.holders[page] -= 1
            return
        del self.holders[page]
        if page not in self._keys:
            self._free[page] = None
        elif is_spare:
            self._spare[page] = None
        else:
            self._cached[page] = None
        extent = page // self.pages_per_extent
        if still_held := self._held_pages.pop(extent) - 1:
            self._held_pages[extent] = still_held
        else:
            self.idle_extents[extent] = None

    def publish(self, page: int, key: bytes) -> None:
        """Let a held page be found. It must never be written again."""
        if key not in self.index:
            self.index[key] = page
            self._keys[page] = key
            self.changed.add(key)

    def keys_by_recency(self) -> list[bytes]:
        """The block that would be evicted last comes first."""
        pages = [*self.holders, *reversed(self._cached), *reversed(self._spare)]
        return [self._keys[page] for page in pages if page in self._keys]

    def forget_all(self) -> None:
        """No page can be found any more. Those that are held stay so."""
        for page in list(self._keys):
            self._forget(page)
        for queue in (self._cached, self._spare):
            self._free.update(queue)
            queue.clear()

    def add_extent(self, extent: int) -> None:
        self._free.update(dict.fromkeys(reversed(self.pages(extent))))
        self.idle_extents[extent] = None

    def remove_extent(self, extent: int) -> list[tuple[int, bytes]]:
        """Give up an idle extent. Returns the pages that this evicts, with their keys."""
        del self.idle_extents[extent]
        evicted = []
        for page in self.pages(extent):
            if key := self._forget(page):
                del self._queue_of(page)[page]
                evicted.append((page, key))
            else:
                del self._free[page]
        return evicted

    def check(self) -> list[int]:
        """Assert that each page has exactly one status, and return the pool's extents."""
        pages = sorted([*self._free, *self._cached, *self._spare, *self.holders])
        extents = sorted({self.extent(page) for page in pages})
        assert pages == [page for extent in extents for page in self.pages(extent)]
        assert {*self._cached, *self._spare} == self._keys.keys() - self.holders.keys()
        assert self.index == {key: page for page, key in self._keys.items()}
        assert self.idle_extents.keys() == set(extents) - set(map(self.extent, self.holders))
        return extents

    def _queue_of(self, cached_page: int) -> OrderedDict[int, None]:
        return self._spare if cached_page in self._spare else self._cached

    def _hold_first(self, page: int) -> None:
        self.holders[page] = 1
        extent = page // self.pages_per_extent
        self._held_pages[extent] = self._held_pages.get(extent, 0) + 1
        self.idle_extents.pop(extent, None)

    def _forget(self, page: int) -> bytes | None:
        key = self._keys.pop(page, None)
        if key:
            del self.index[key]
            self.changed.add(key)
        return key
