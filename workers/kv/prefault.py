"""Has a CPU's next KV blocks backed with memory while the server is idle.

The system backs a page of the KV cache only as it is first written. For a small model, those page
faults would take up to a tenth of a prefill's time.
"""

from msgspec import Struct

from transceiver.layout import Layout
from workers.kv.store import BlockStore
from workers.settings import WorkerSettings

_AHEAD_BYTES = 64 << 20  # for each DP rank, in pages of all its shards together


class Prefault(Struct, frozen=True, tag=True):
    """Back these pages with memory. Their contents stay, so they may be written meanwhile."""

    dp_rank: int
    group: int
    pages: list[int]


class Prefaulter:
    def __init__(self, layout: Layout, stores: list[BlockStore], settings: WorkerSettings) -> None:
        self.is_due = True  # whether pages may have been taken since the last time
        self._stores = stores if settings.device == "cpu" else []
        pool_bytes = _AHEAD_BYTES // len(layout.groups)
        # Not `layout.page_bytes`: those are the first stage's, which may have no layer of a group.
        self._pages_ahead = [pool_bytes // group.page_bytes for group in layout.groups]

    def commands(self) -> list[Prefault]:
        """For the pages that each pool will hand out next."""
        if not self.is_due:
            return []
        self.is_due = False
        return [
            Prefault(store.dp_rank, group, pool.next_free(self._pages_ahead[group]))
            for store in self._stores
            for group, pool in enumerate(store.pools)
        ]
