"""A simulated disk tier: a folder that knows only its files' names, and one worker's use of it."""

import heapq
import itertools
from collections.abc import Callable

import numpy as np

from disagg.plan.network import Clock
from transceiver.layout import Layout
from workers.kv.disk import commands as disk
from workers.kv.disk.commands import DiskCommand, DiskEvent, Staged
from workers.kv.disk.search import longest_prefix
from workers.protocol import DiskListing, short_name

_Use = tuple[int, int]  # the number of a touch, and minus the block's place. Lowest goes first.


class SimulatedFolder:
    def __init__(self, layout: Layout, limit_bytes: int) -> None:
        self.layout = layout
        self.files: dict[bytes, _Use] = {}
        self._free_bytes = limit_bytes
        self._oldest_first: list[tuple[_Use, bytes]] = []  # a heap, with stale entries
        self._touches = itertools.count()

    def uses(self, places: dict[bytes, int]) -> dict[bytes, _Use]:
        touch = next(self._touches)
        return {name: (touch, -place) for name, place in places.items()}

    def put(self, name: bytes, use: _Use) -> None:
        """Add a file, or note its use. Call `evict` afterwards."""
        if name not in self.files:
            self._free_bytes -= self.bytes_of(name)
        self.files[name] = use
        heapq.heappush(self._oldest_first, (use, name))

    def delete(self, name: bytes) -> None:
        if self.files.pop(name, None):
            self._free_bytes += self.bytes_of(name)

    def evict(self) -> list[bytes]:
        evicted = []
        while self._free_bytes < 0:
            use, name = heapq.heappop(self._oldest_first)
            if self.files.get(name) == use:
                self.delete(name)
                evicted.append(name)
        return evicted

    def bytes_of(self, name: bytes) -> int:
        return self.layout.groups[name[-1]].page_bytes

    def listing(self) -> DiskListing:
        shards: dict[int, list[int]] = {shard: [] for shard in range(256)}
        for name in sorted(self.files, key=short_name):
            shards[name[0]].append(short_name(name))
        return DiskListing({n: np.array(names, "<u8").tobytes() for n, names in shards.items()})


class SimulatedDisk:
    """It answers for all of a worker's ranks. Reads queue behind each other, and so do writes."""

    def __init__(
        self,
        folder: SimulatedFolder,
        clock: Clock,
        bytes_per_s: float,
        ranks: int,
        emit: Callable[[DiskEvent], None],
    ) -> None:
        self._folder = folder
        self._clock = clock
        self._bytes_per_s = bytes_per_s
        self._ranks = ranks
        self._emit = emit
        self._free_s: dict[type, float] = {}  # by the kind of command
        self._uses: dict[bytes, _Use] = {}  # of the last touch
        self._evicted: list[bytes] = []  # that the engine has yet to hear of

    def submit(self, command: DiskCommand) -> None:
        blocks: list[Staged] = getattr(command, "blocks", [])
        took_s = sum(self._folder.bytes_of(each.name) for each in blocks) / self._bytes_per_s
        ends_s = max(self._clock.now, self._free_s.get(type(command), 0)) + took_s
        self._free_s[type(command)] = ends_s
        self._clock.at(ends_s, self.carry_out, command)

    def carry_out(self, command: DiskCommand) -> None:
        event = self.answer(command)
        is_from_every_rank = isinstance(event, disk.DiskReadEnded | disk.DiskWritten)
        for _ in range(self._ranks if is_from_every_rank else 1):
            self._emit(event)

    def answer(self, command: DiskCommand) -> DiskEvent:
        folder = self._folder
        match command:
            case disk.DiskFind(number):
                end = longest_prefix(folder.layout, command, folder.files.__contains__)
                return disk.DiskFound(number, end)
            case disk.DiskRead(number, _, blocks):
                missing = [each.name for each in blocks if each.name not in folder.files]
                return disk.DiskReadEnded(number, missing)
            case disk.DiskTouch(places):
                self._uses = folder.uses(places)
                for name in filter(folder.files.__contains__, places):
                    folder.put(name, self._uses[name])
                return disk.DiskTouched([name for name in places if name not in folder.files])
            case disk.DiskCreate(names):
                evicted = [name for name in self._evicted if name not in folder.files]
                self._evicted = []
                return disk.DiskCreated("", len(names), evicted)
            case disk.DiskWrite():
                return disk.DiskWritten(has_failed=False)
            case disk.DiskPublish(_, names, are_whole):
                published = names if are_whole else []
                for name in published:
                    folder.put(name, self._uses[name])
                self._evicted += folder.evict()
                return disk.DiskPublished(published)
            case disk.DiskClear():
                for name in list(folder.files):
                    folder.delete(name)
                return disk.DiskCleared(has_failed=False)
            case disk.DiskList(router):
                return disk.DiskListed(router, folder.listing())
