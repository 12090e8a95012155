"""Finds prefixes on disk, and reads their blocks into the pages of a load."""

import itertools
from collections import deque
from dataclasses import dataclass

from transceiver.layout import Layout
from workers.kv.connectors import Block
from workers.kv.disk.commands import DiskFind, DiskRead, Staged
from workers.kv.load_times import LoadTimes
from workers.kv.manager import KVCacheManager, Lease
from workers.protocol import disk_name

# A disk that leaves a question unanswered for this long is asked no more, until it answers.
STALL_S = 5.0
_READS_AT_ONCE = 8  # The staging extents are divided among this many, for the ranks' threads.


@dataclass(frozen=True, slots=True)
class _Read:
    lease: Lease
    blocks: dict[Staged, Block]


class DiskReader:
    """A load is known by its lease."""

    def __init__(self, cache: KVCacheManager, layout: Layout, extents: range) -> None:
        self.read_bytes = 0
        self.failures = 0
        self.moved_s = 0.0  # when reading last began, or a read last ended
        self._cache = cache
        self._groups = layout.groups
        self._blocks_per_read = max(1, len(extents) // _READS_AT_ONCE)
        self._free = list(reversed(extents))  # taken from the end, where memory is warm
        self._unstaging: deque[tuple[int, int]] = deque()  # each a copy's fence, and its extent
        self._numbers = itertools.count()
        self._unsent: list[DiskFind | DiskRead] = []
        self._asked_s: dict[int, float] = {}  # by number, of each `DiskFind`. The oldest is first.
        self._find_times = LoadTimes()  # Each counts as a load of one token.
        self._unread: dict[Lease, deque[Block]] = {}  # of each load that is wanted, in order
        self._reads: dict[int, _Read] = {}

    def is_stalled(self, now: float) -> bool:
        oldest_find_s = next(iter(self._asked_s.values()), now)
        last_read_s = self.moved_s if self._reads else now
        return now > min(oldest_find_s, last_read_s) + STALL_S

    def find_s(self, now: float) -> float:
        """How long the answer to `find` has taken lately. Zero unless it has been slow."""
        self._find_times.tick(now)
        return self._find_times.token_s

    def find(self, keys: list[bytes], start: int, now: float) -> int:
        """Returns the number that the answer will have."""
        number = next(self._numbers)
        self._asked_s[number] = now
        self._unsent.append(DiskFind(number, keys, start))
        return number

    def note_found(self, number: int, now: float) -> None:
        self._find_times.note(1, now - self._asked_s.pop(number), now)

    def begin(self, lease: Lease, blocks: list[Block]) -> None:
        self._unread[lease] = deque(sorted(blocks, key=lambda block: block.place))

    def abandon(self, lease: Lease) -> None:
        """From now on nothing is put into its pages, whatever the disk does."""
        self._unread.pop(lease, None)

    def finish_read(self, number: int, failed: set[bytes], now: float) -> Lease | None:
        """Returns the read's load, if that has now ended.

        A load goes on past a damaged block, so that all its damaged files are found and replaced.
        """
        read = self._reads.pop(number)
        lease = read.lease
        self.moved_s = now
        self.failures += len(failed)
        for staged, block in read.blocks.items():
            if staged.name in failed or lease not in self._unread:
                self._free.append(staged.extent)
                continue
            page = lease.block_tables[block.group][block.place]
            fence = lease.store.unstage(block.group, staged.extent, page)
            self._unstaging.append((fence, staged.extent))
            self._cache.publish(lease, block)
            self.read_bytes += self._groups[block.group].page_bytes
        is_all_asked = lease in self._unread and not self._unread[lease]
        if not is_all_asked or any(each.lease is lease for each in self._reads.values()):
            return None
        del self._unread[lease]
        return lease

    def take_commands(self, now: float) -> list[DiskFind | DiskRead]:
        while self._unstaging and self._unstaging[0][0] <= self._cache.copies.finished:
            self._free.append(self._unstaging.popleft()[1])
        for lease, unread in self._unread.items():
            while unread and self._free:
                self._read_next(lease, unread, now)
        commands = self._unsent
        self._unsent = []
        return commands

    def _read_next(self, lease: Lease, unread: deque[Block], now: float) -> None:
        blocks = {}
        for _ in range(min(self._blocks_per_read, len(unread), len(self._free))):
            block = unread.popleft()
            assert block.key is not None
            blocks[Staged(disk_name(block.key, block.group), self._free.pop())] = block
        if not self._reads:
            self.moved_s = now
        number = next(self._numbers)
        self._reads[number] = _Read(lease, blocks)
        self._unsent.append(DiskRead(number, lease.store.dp_rank, list(blocks)))
