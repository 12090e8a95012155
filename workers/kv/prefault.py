"""Has a CPU's next KV blocks backed with memory while the server is idle.

The system backs a page of the KV cache only as it is first written. For a small model, those page
faults would take up to a tenth of a prefill's time.
"""

from msgspec import Struct

from transceiver.layout import Layout
from workers.kv.store import BlockStore
from workers.settings import WorkerSettings

_AHEAD_BYTES = 64 << 20  # of a rank's memory


class Prefault(Struct, frozen=True, tag=True):
    """It changes no page's contents, so the pages may be taken and written meanwhile."""

    dp_rank: int
    group: int
    pages: list[int]


class Prefaulter:
    def __init__(self, layout: Layout, stores: list[BlockStore], settings: WorkerSettings) -> None:
        self.is_due = True  # whether pages may have been taken since the last time
        self._stores = stores if settings.device == "cpu" else []
        self._pool_bytes = _AHEAD_BYTES // len(layout.groups)
        self._page_bytes = layout.page_bytes

    def commands(self) -> list[Prefault]:
        """For the pages that each pool will hand out next."""
        if not self.is_due:
            return []
        self.is_due = False
        return [
            Prefault(store.dp_rank, group, pool.next_free(self._pages_ahead(group)))
            for store in self._stores
            for group, pool in enumerate(store.pools)
        ]

    def _pages_ahead(self, group: int) -> int:
        """A pipeline stage may have no layer of a group, and its pages then have no bytes."""
        return self._pool_bytes // max(1, self._page_bytes[group])
