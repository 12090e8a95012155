"""The ranks' exchanges of tensors. With one rank, none of them does anything."""

import copy
import functools
import ipaddress
import logging
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from workers.kernels.pin import SYMMETRIC_MEMORY, pinned_backend
from workers.parallel.communicator import Communicator, join_by_gloo, join_by_nccl, nccl_group
from workers.parallel.state import ParallelState, cut
from workers.parallel.unix_sockets import UnixCommunicator

log = logging.getLogger(__name__)


def is_one_machine(host: str) -> bool:
    """Whether a rank at this address belongs to a server that no other machine can join."""
    return ipaddress.ip_address(host).is_loopback


class Collectives:
    def __init__(self, parallel: ParallelState, store: Store, host: str) -> None:
        """Returns once every rank has joined. The store is only where they find each other."""
        self.parallel = parallel
        self.host = host
        self._width = width = parallel.settings.tensor_parallel
        # An all-reduce adds three or more terms in an order that depends on the tensor's size.
        settings = parallel.settings
        self._keeps_order = width > 2 and (settings.batch_invariant or settings.device == "cpu")
        self._store = store  # torch's C++ side does not keep a Python store alive.
        self._all = self._pipeline = self._join("all", parallel.rank, parallel.settings.ranks)
        self._stage = self._join(f"stage {parallel.stage}", parallel.index, width)

    def use_nccl(self, device: torch.device) -> None:
        """Exchange the model's tensors between GPUs."""
        parallel = self.parallel
        if self._width > 1:
            self._stage = self._join_stage_of_gpus(device)
        if parallel.settings.pipeline_parallel > 1:
            store = PrefixStore("nccl all", self._store)
            self._pipeline = join_by_nccl(store, parallel.rank, parallel.settings.ranks)

    def within_stage(self, sublayers: int) -> "Collectives":
        """For another model, of which this rank's stage holds all the layers."""
        ranks = copy.copy(self)
        settings = replace(self.parallel.settings, pipeline_parallel=1)
        ranks.parallel = ParallelState(self.parallel.index, settings, sublayers)
        return ranks

    def all_reduce(self, part: Tensor) -> Tensor:
        if self._stage and self._keeps_order:
            return functools.reduce(Tensor.add_, self._stage.all_gather(part))
        if self._stage:
            self._stage.all_reduce(part)
        return part

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with the value that the stage's first rank has."""
        if self._stage:
            self._stage.broadcast(tensor)

    def gather(self, columns: Tensor, total: int) -> Tensor | None:
        """Join each rank's share of `total` columns, on the stage's first rank."""
        if not self._stage:
            return columns
        padded = F.pad(columns, (0, -(-total // self._width) - columns.shape[1]))
        parts = self._stage.gather(padded)
        trimmed = [part[:, : len(cut(total, i, self._width))] for i, part in enumerate(parts)]
        return torch.cat(trimmed, dim=1) if parts else None

    def to_next_stage(self, tensor: Tensor) -> None:
        assert self._pipeline
        self._pipeline.send(tensor, self.parallel.rank + self._width)

    def from_previous_stage(self, tensor: Tensor) -> Tensor:
        assert self._pipeline
        self._pipeline.receive(tensor, self.parallel.rank - self._width)
        return tensor

    def all_reduce_min(self, values: list[int]) -> list[int]:
        """Each value's minimum over all the ranks."""
        if not self._all:
            return list(values)
        return torch.stack(self._all.all_gather(torch.tensor(values))).amin(0).tolist()

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return [value < 0 for value in self.all_reduce_min([-flag for flag in flags])]

    def _join_stage_of_gpus(self, device: torch.device) -> Communicator:
        index = self.parallel.index
        store = PrefixStore(f"nccl stage {self.parallel.stage}", self._store)
        # Ranks on several machines may have been given different environments.
        if self.on_any_rank([pinned_backend() != SYMMETRIC_MEMORY])[0]:
            return join_by_nccl(store, index, self._width)

        from workers.parallel import symmetric_memory  # It loads Triton.

        store.set(f"host {index}", self.host)
        hosts = {store.get(f"host {each}") for each in range(self._width)}
        is_invariant = self.parallel.settings.batch_invariant
        if len(hosts) == 1 and self._width in symmetric_memory.WIDTHS and not is_invariant:
            nccl = nccl_group(store, index, self._width)
            return symmetric_memory.SymmetricCommunicator(nccl, store, index, self._width, device)
        if index == 0:
            log.warning(
                "All-reduces use NCCL. Symmetric memory needs 2, 4 or 8 tensor-parallel ranks on "
                "one machine, and no batch_invariant."
            )
        return join_by_nccl(store, index, self._width)

    def _join(self, name: str, rank: int, size: int) -> Communicator | None:
        if size == 1:
            return None
        store = PrefixStore(name, self._store)
        if is_one_machine(self.host):
            return UnixCommunicator(store, rank, size)
        return join_by_gloo(store, rank, size, self.host)
