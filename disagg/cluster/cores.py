"""Divides a machine's cores among its ranks. An idle rank lends its own to the busy ones."""

import time
from collections.abc import Collection, Sequence

from disagg.cluster import machine

_LOOK_EVERY_S = 0.25


def deal(
    cores: list[int], pids: Sequence[int], busy: Collection[int], for_others: int = 0
) -> dict[int, list[int]]:
    """No two busy ranks share a core, unless there are more of them than cores.

    `for_others` idle cores are not lent. A kernel waits for its slowest thread, so one that shares
    a core with another program makes a step several times longer.
    """
    hands = _divide(cores, pids)
    takers = [pid for pid in pids if pid in busy]
    if len(pids) > len(cores):
        return hands | _divide(cores, takers)
    spare = [core for pid in pids if pid not in busy for core in hands[pid]][for_others:]
    return hands | {pid: hands[pid] + spare[n :: len(takers)] for n, pid in enumerate(takers)}


def _divide(cores: list[int], pids: Sequence[int]) -> dict[int, list[int]]:
    if len(pids) > len(cores):
        return {pid: [cores[n % len(cores)]] for n, pid in enumerate(pids)}
    bounds = [len(cores) * n // max(1, len(pids)) for n in range(len(pids) + 1)]
    return {pid: cores[bounds[n] : bounds[n + 1]] for n, pid in enumerate(pids)}


class Cores:
    def __init__(self) -> None:
        self._cores = machine.physical_cores()
        self._hands: dict[int, list[int]] = {}
        self._busy: list[int] = []
        self._for_others = 0
        self._looked_s = self._others_used_s = 0.0

    def divide(self, pids: Sequence[int]) -> None:
        """These are now all the ranks."""
        hands = deal(self._cores, pids, self._busy, self._for_others)
        for pid, cores in hands.items():
            if cores != self._hands.get(pid):
                machine.pin(pid, cores)
        self._hands = hands

    def lend_to(self, busy: list[int]) -> None:
        wishes = busy, self._used_by_others()
        if wishes != (self._busy, self._for_others):
            self._busy, self._for_others = wishes
            self.divide(list(self._hands))

    def _used_by_others(self) -> int:
        """How many cores all processes but the ranks have lately kept busy."""
        now_s = time.monotonic()
        if (passed_s := now_s - self._looked_s) < _LOOK_EVERY_S:
            return self._for_others
        used_s = machine.busy_s(self._cores, except_for=self._hands)
        used = (used_s - self._others_used_s) / passed_s
        self._looked_s, self._others_used_s = now_s, used_s
        return max(0, round(used))
