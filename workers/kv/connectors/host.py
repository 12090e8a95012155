"""The host tier: pools in host memory that keep the blocks which the device's pools evict."""

from workers.kv.connectors import Block
from workers.kv.copies import Copies, PageCopy, Route
from workers.kv.pool import BlockPool


class HostConnector:
    """Its copies are ordered with the steps by fences, so a page may be used as soon as it asks."""

    def __init__(
        self, pools: list[BlockPool], device_pools: list[BlockPool], dp_rank: int, copies: Copies
    ) -> None:
        self.pools = pools
        self._device_pools = device_pools
        self._dp_rank = dp_rank
        self._copies = copies

    def has(self, block: Block) -> bool:
        return block.key in self.pools[block.group].index

    def claim(self, block: Block) -> None:
        self.pools[block.group].hold(self._page_of(block))

    def fill(self, block: Block, page: int) -> None:
        assert block.key is not None
        kept = self._page_of(block)
        self._copy(PageCopy(Route.FROM_HOST, self._dp_rank, block.group, kept, page), page)
        self.pools[block.group].release(kept, is_spare=True)
        self._device_pools[block.group].publish(page, block.key)

    def save(self, group: int, key: bytes, page: int) -> None:
        """Keep the block that the device is evicting from this page, if there is room."""
        pool = self.pools[group]
        if key in pool.index:
            kept = pool.index[key]
            pool.hold(kept)  # Releasing it makes it the most recently used.
        elif pool.available:
            kept, _ = pool.take()
            pool.publish(kept, key)
            self._copy(PageCopy(Route.TO_HOST, self._dp_rank, group, page, kept), page)
        else:
            return
        pool.release(kept)

    def _page_of(self, block: Block) -> int:
        assert block.key is not None
        return self.pools[block.group].index[block.key]

    def _copy(self, copy: PageCopy, device_page: int) -> None:
        self._copies.add(copy, [self._device_pools[copy.group].extent(device_page)])
