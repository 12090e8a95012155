"""Chooses a machine for each rank, or says why there is no room."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workers.settings import SetupError, WorkerSettings


@dataclass
class Node:
    address: str
    free: float  # of the one resource that ranks compete for


@dataclass(frozen=True)
class Need:
    """What each rank takes from Ray."""

    resource: str
    amount: float


def gpu_need(workers: Sequence[WorkerSettings], gpus: float) -> Need:
    """A GPU for each rank. Workers of one rank may share, but NCCL's ranks cannot."""
    if gpus < 1 or any(worker.ranks > 1 for worker in workers):
        return Need("GPU", 1)
    sharers = math.ceil(len(workers) / math.floor(gpus))
    return Need("GPU", math.floor(1000 / sharers) / 1000)


def place(workers: Sequence[WorkerSettings], need: Need, nodes: Sequence[Node]) -> list[list[str]]:
    """Each rank's address. Workers are spread out, and the ranks of one are kept together."""
    room = {node.address: math.floor(node.free / need.amount + 1e-6) for node in nodes}
    ranks, most = sum(worker.ranks for worker in workers), sum(room.values())
    if ranks > most:
        free = ", ".join(f"{node.free:g} on {node.address}" for node in nodes)
        raise SetupError(
            f"there is room for {most} more ranks of {need.amount:g} {need.resource}, not {ranks} "
            f"(free: {free}). A worker has tensor_parallel_size times pipeline_parallel_size "
            "ranks. Start fewer or smaller workers, or add nodes."
        )
    placed: list[list[str]] = [[] for _ in workers]
    for index in sorted(range(len(workers)), key=lambda index: -workers[index].ranks):
        worker, addresses = workers[index], placed[index]
        while missing := worker.ranks - len(addresses):
            roomiest = max(room, key=room.__getitem__)
            count = min(missing, room[roomiest])
            # Tensor parallel ranks all-reduce in every layer, so cut between pipeline stages.
            if count < missing and count > worker.tensor_parallel:
                count -= count % worker.tensor_parallel
            addresses += [roomiest] * count
            room[roomiest] -= count
    return placed
