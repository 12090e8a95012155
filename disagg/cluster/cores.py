"""Divides a machine's cores among its ranks. An idle rank lends its own to the busy ones."""

import time
from collections.abc import Collection, Sequence

from disagg.cluster import machine

_LOOK_EVERY_S = 0.25


def assign(
    cores: list[int], pids: Sequence[int], busy: Collection[int], for_others: int = 0
) -> dict[int, list[int]]:
    """No two busy ranks share a core, unless there are more of them than cores.

    `for_others` idle cores are not lent. A kernel waits for its slowest thread, so one that shares
    a core with another program makes a step several times longer.
    """
    own = _divide(cores, pids)
    borrowers = [pid for pid in pids if pid in busy]
    if len(pids) > len(cores):
        return own | _divide(cores, borrowers)
    spare = [core for pid in pids if pid not in busy for core in own[pid]][for_others:]
    return own | {pid: own[pid] + spare[n :: len(borrowers)] for n, pid in enumerate(borrowers)}


def _divide(cores: list[int], pids: Sequence[int]) -> dict[int, list[int]]:
    if len(pids) > len(cores):
        return {pid: [cores[n % len(cores)]] for n, pid in enumerate(pids)}
    bounds = [len(cores) * n // max(1, len(pids)) for n in range(len(pids) + 1)]
    return {pid: cores[bounds[n] : bounds[n + 1]] for n, pid in enumerate(pids)}


class Cores:
    def __init__(self) -> None:
        self._cores = machine.physical_cores()
        self._assigned: dict[int, list[int]] = {}
        self._busy: list[int] = []
        self._for_others = 0
        self._looked_s = self._others_used_s = 0.0

    def divide(self, pids: Sequence[int]) -> None:
        """Pin each rank to its cores. `pids` must be all the ranks of this machine."""
        assigned = assign(self._cores, pids, self._busy, self._for_others)
        for pid, cores in assigned.items():
            if cores != self._assigned.get(pid):
                machine.pin(pid, cores)
        self._assigned = assigned

    def lend_to(self, busy: list[int]) -> None:
        demand = busy, self._used_by_others()
        if demand != (self._busy, self._for_others):
            self._busy, self._for_others = demand
            self.divide(list(self._assigned))

    def _used_by_others(self) -> int:
        """How many cores all processes but the ranks have lately kept busy."""
        now_s = time.monotonic()
        if (passed_s := now_s - self._looked_s) < _LOOK_EVERY_S:
            return self._for_others
        used_s = machine.busy_s(self._cores, except_for=self._assigned)
        used = (used_s - self._others_used_s) / passed_s
        self._looked_s, self._others_used_s = now_s, used_s
        return max(0, round(used))
