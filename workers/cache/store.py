"""One DP rank's pools, with eviction, offloading to the host tier, and rebalancing of extents."""

import itertools
from collections.abc import Sequence

from transceiver.layout import Layout
from workers.cache.copies import Copies, PageCopy, Route
from workers.cache.pool import BlockPool
from workers.cache.sizing import Sizes


class BlockStore:
    def __init__(
        self, layout: Layout, sizes: Sizes, rebalance: bool, dp_rank: int, copies: Copies
    ) -> None:
        self.pools = _divide(layout, sizes.extents, first=1)
        self.host = _divide(layout, sizes.host_extents, first=0)
        self.dp_rank = dp_rank
        self._copies = copies
        self._sizes = sizes
        self._rebalance = rebalance

    def has(self, group: int, key: bytes) -> bool:
        return key in self.pools[group].index or key in self.host[group].index

    def acquire(self, wanted: Sequence[Sequence[bytes | None]]) -> list[list[int]] | None:
        """Hold pages from every pool, or change nothing at all.

        For each group, a key asks for the page that `has` it, and None for an empty one.
        """
        found = [
            {key: pool.index[key] for key in keys if key in pool.index}
            for pool, keys in zip(self.pools, wanted, strict=True)
        ]
        spare = [
            pool.available - len(keys) + sum(page in pool.holders for page in pages.values())
            for pool, keys, pages in zip(self.pools, wanted, found, strict=True)
        ]
        moves = self._plan_moves(spare, found)
        if moves is None:
            return None
        # Hold all that was found before taking anything, or taking could evict it.
        stored = []
        for pool, host, keys, pages in zip(self.pools, self.host, wanted, found, strict=True):
            stored.append({key: host.index[key] for key in keys if key and key not in pages})
            for page in pages.values():
                pool.hold(page)
            for page in stored[-1].values():
                host.hold(page)
        for donor, extent, taker in moves:
            for page, key in self.pools[donor].remove_extent(extent):
                self._offload(donor, page, key)
            self.pools[taker].add_extent(extent)
        return [
            [self._get(group, key, found[group], stored[group]) for key in keys]
            for group, keys in enumerate(wanted)
        ]

    def copy(self, group: int, source: int, target: int) -> None:
        extents = map(self.pools[group].extent, (source, target))
        self._copies.add(PageCopy(Route.WITHIN, self.dp_rank, group, source, target), extents)

    def fence(self, group: int, page: int) -> int:
        return self._copies.fence(self.pools[group].extent(page))

    def check(self) -> None:
        """For tests: each extent is in exactly one pool, and each page has one status."""
        extents = sorted(extent for pool in self.pools for extent in pool.check())
        assert extents == list(range(1, self._sizes.arena_extents))
        for pool in self.host:
            pool.check()
            assert not pool.holders

    def _get(
        self, group: int, key: bytes | None, found: dict[bytes, int], stored: dict[bytes, int]
    ) -> int:
        if key in found:
            return found[key]
        pool = self.pools[group]
        page, evicted = pool.take()
        if evicted:
            self._offload(group, page, evicted)
        if key:
            copy = PageCopy(Route.FROM_HOST, self.dp_rank, group, stored[key], page)
            self._copies.add(copy, [pool.extent(page)])
            self.host[group].release(stored[key])
            pool.publish(page, key)
        return page

    def _offload(self, group: int, page: int, key: bytes) -> None:
        host = self.host[group]
        if key in host.index:
            kept = host.index[key]
            host.hold(kept)
        elif host.available:
            kept, _ = host.take()
            host.publish(kept, key)
            copy = PageCopy(Route.TO_HOST, self.dp_rank, group, page, kept)
            self._copies.add(copy, [self.pools[group].extent(page)])
        else:
            return
        host.release(kept)

    def _plan_moves(
        self, spare: list[int], found: list[dict[bytes, int]]
    ) -> list[tuple[int, int, int]] | None:
        """The (donor, extent, taker) moves after which no pool is short, if there are any."""
        if min(spare) >= 0:
            return []
        if not self._rebalance:
            return None
        takers = [
            group
            for group, pool in enumerate(self.pools)
            for _ in range(-(spare[group] // pool.pages_per_extent))
        ]
        offers: list[tuple[int, int]] = []
        for group, pool in enumerate(self.pools):
            above_floor = len(pool) // pool.pages_per_extent - self._sizes.floors[group]
            most = min(above_floor, spare[group] // pool.pages_per_extent, len(takers))
            keep = set(map(pool.extent, found[group].values()))
            idle = (extent for extent in pool.idle_extents if extent not in keep)
            offers += [(group, extent) for extent in itertools.islice(idle, max(0, most))]
        if len(offers) < len(takers):
            return None
        return [(*offer, taker) for offer, taker in zip(offers, takers, strict=False)]


def _divide(layout: Layout, extents: Sequence[int], first: int) -> list[BlockPool]:
    bounds = itertools.pairwise(itertools.accumulate(extents, initial=first))
    return [BlockPool(n, range(*b)) for n, b in zip(layout.pages_per_extent, bounds, strict=True)]
