"""The disk that all simulated workers share. It is slow at times, and can hang, fill up and rot."""

import functools

from disagg.plan.disk import SimulatedDisk, SimulatedFolder
from transceiver.layout import Layout
from transceiver.plan import plan
from workers.kv.disk import commands as disk

_ROT = 11


class Mount:
    """A file holds a block's cells as a worker of one rank would lay them out."""

    def __init__(self, scenario):
        self.layout = Layout(scenario.groups + scenario.drafter_groups, scenario.block_tokens)
        self.folder = SimulatedFolder(self.layout, scenario.disk_bytes)
        self.contents = {}
        self.damaged = set()  # A checksum would show that.
        self.hangs_until_s = 0.0
        self.is_full_until_s = 0.0

    def damage(self, rng):
        for name in list(self.folder.files):
            if rng.random() < 0.2:
                self.folder.delete(name)
            elif rng.random() < 0.3:
                self.damaged.add(name)


class Disk(SimulatedDisk):
    """One worker's disk threads. Each rank reads and writes its share, at a time of its own."""

    def __init__(self, world, worker, later):
        self._mount = world.mount
        super().__init__(self._mount.folder, world.clock, 1, len(worker.ranks), worker.receive)
        self._world = world
        self._worker = worker
        self._later = later
        self._temporary = {}
        worker.receive(disk.DiskOpened("the one folder"))

    def submit(self, command):
        if isinstance(command, disk.DiskRead | disk.DiskWrite):
            method = self._read if isinstance(command, disk.DiskRead) else self._write
            for rank in self._worker.ranks:
                self._in_time(functools.partial(method, rank, command))
        else:
            self._in_time(functools.partial(self.carry_out, command))

    def answer(self, command):
        mount = self._mount
        if isinstance(command, disk.DiskCreate):
            if self._clock.now < mount.is_full_until_s:
                return disk.DiskCreated("", 0, [], has_failed=True)
            self._temporary = {name: [_ROT] * mount.folder.bytes_of(name) for name in command.names}
        if isinstance(command, disk.DiskPublish) and command.are_whole:
            mount.contents |= self._temporary
            mount.damaged -= self._temporary.keys()
        return super().answer(command)

    def _in_time(self, action):
        def act():
            if (hung_s := self._mount.hangs_until_s - self._clock.now) > 0:
                self._later(hung_s + 1e-6, act)
            else:
                action()

        self._later(self._world.network.delay_s(), act)

    def _read(self, rank, command):
        mount = self._mount
        failed = []
        for name, extent in _own(rank, command):
            group = name[-1]
            page = extent * rank.layout.pages_per_extent[group]
            if name in mount.damaged:
                mount.folder.delete(name)
            if name not in mount.folder.files:
                failed.append(name)
                rank.host[rank.page(group, page)] = [_ROT] * rank.layout.page_bytes[group]
                continue
            for start, to, size in plan(mount.layout, rank.layout, group, [0], [page]).tolist():
                rank.host[to : to + size] = mount.contents[name][start : start + size]
        self._emit(disk.DiskReadEnded(command.number, failed))

    def _write(self, rank, command):
        has_failed = self._clock.now < self._mount.is_full_until_s
        for name, extent in () if has_failed else _own(rank, command):
            group = name[-1]
            page = extent * rank.layout.pages_per_extent[group]
            pieces = plan(rank.layout, self._mount.layout, group, [page], [0])
            for start, to, size in pieces.tolist():
                self._temporary[name][to : to + size] = rank.host[start : start + size]
        self._emit(disk.DiskWritten(has_failed))


def _own(rank, command):
    blocks = command.blocks if command.dp_rank == rank.dp_rank else ()
    return [(block.name, block.extent) for block in blocks]
