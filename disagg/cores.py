"""Divides a machine's cores among its ranks. An idle rank lends its own to the busy ones."""

from collections.abc import Collection, Sequence

from disagg import machine


def deal(cores: list[int], pids: Sequence[int], busy: Collection[int]) -> dict[int, list[int]]:
    """No two busy ranks share a core, unless there are more of them than cores."""
    hands = _divide(cores, pids)
    takers = [pid for pid in pids if pid in busy]
    if len(pids) > len(cores):
        return hands | _divide(cores, takers)
    spare = [core for pid in pids if pid not in busy for core in hands[pid]]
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

    def divide(self, pids: Sequence[int]) -> None:
        """These are now all the ranks."""
        hands = deal(self._cores, pids, self._busy)
        for pid, cores in hands.items():
            if cores != self._hands.get(pid):
                machine.pin(pid, cores)
        self._hands = hands

    def lend_to(self, busy: list[int]) -> None:
        if busy != self._busy:
            self._busy = busy
            self.divide(list(self._hands))
