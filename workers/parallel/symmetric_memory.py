"""All-reduces in torch's symmetric memory, where a kernel reads the other GPUs' buffers directly.

For a decode step's few rows, that can be quicker than NCCL. But torch's setup waits for ever for a
rank that has failed, and so do its kernels, which nothing can interrupt. No rank could then go back
to NCCL. So this is tried only if the user asks, and an error in it stops the worker's start.
"""

import bisect
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor
from torch._C._distributed_c10d import FileStore, ProcessGroup, Store, _register_process_group

from workers.kernels.cuda import choices
from workers.parallel.communicator import TorchCommunicator
from workers.settings import SetupError

log = logging.getLogger(__name__)

WIDTHS = (2, 4, 8)  # the numbers of ranks that torch has kernels for
_GROUP_NAME: Any = "disagg"
_NCCL = "NCCL"
# A way is chosen for each of these numbers of elements, and serves up to that many.
_BUCKETS = (1 << 13, 1 << 15, 1 << 17, 1 << 19, 1 << 21)
_VECTOR = 8  # elements that torch's kernels load at once


class SymmetricCommunicator(TorchCommunicator):
    """NCCL, but for the all-reduces of bfloat16 that are quicker in symmetric memory."""

    def __init__(self, nccl: Any, store: Store, rank: int, size: int, device: torch.device) -> None:
        """Every rank calls this at once. They must be on one machine."""
        super().__init__(nccl, rank, size)
        self._ways: dict[str, Callable[[Tensor], None]] = {
            _NCCL: super().all_reduce,
            "one-shot": self._one_shot,
            "two-shot": self._two_shot,
        }
        try:
            self._buffer = symm_mem.empty(_BUCKETS[-1], dtype=torch.bfloat16, device=device)
            self._exchange_buffers(store)
            self._winners = [self._choose(elements) for elements in _BUCKETS]
        except (RuntimeError, OSError) as error:
            why = str(error).strip().partition("\n")[0]
            raise SetupError(
                f"torch's symmetric memory does not work on these GPUs ({why}). "
                "Unset DISAGG_CUDA_KERNELS."
            ) from error

    def all_reduce(self, tensor: Tensor) -> None:
        elements = tensor.numel()
        fits = 0 < elements <= _BUCKETS[-1] and elements % _VECTOR == 0
        if fits and tensor.dtype == self._buffer.dtype:
            self._ways[self._winners[bisect.bisect_left(_BUCKETS, elements)]](tensor)
        else:
            super().all_reduce(tensor)

    def _one_shot(self, tensor: Tensor) -> None:
        """Each rank adds up all of the elements."""
        flat = tensor.view(-1)
        shared = self._buffer[: len(flat)]
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, flat, "sum", _GROUP_NAME, flat)

    def _two_shot(self, tensor: Tensor) -> None:
        """Each rank adds up a share of the elements, and then reads the others' shares."""
        flat = tensor.view(-1)
        shared = self._buffer[: len(flat)].copy_(flat)
        torch.ops.symm_mem.two_shot_all_reduce_out(shared, "sum", _GROUP_NAME, flat)

    def _exchange_buffers(self, store: Store) -> None:
        """torch's barrier needs a store that can count, which ours cannot. One in a file can."""
        with ExitStack() as undo:
            if self._rank == 0:
                store.set("folder", undo.enter_context(tempfile.TemporaryDirectory()))
            path = os.path.join(store.get("folder").decode(), "store")
            # torch's registry does not keep the group alive.
            self._named_group = ProcessGroup(FileStore(path), self._rank, self._size)
            _register_process_group(_GROUP_NAME, self._named_group)
            symm_mem.rendezvous(self._buffer, _GROUP_NAME)
            store.set(f"joined {self._rank}", "")
            store.wait([f"joined {rank}" for rank in range(self._size)])

    def _choose(self, elements: int) -> str:
        """Every rank is given all the ranks' results and times, so all choose alike."""
        times_s = {}
        failures = {}
        zeros = self._buffer.new_zeros(elements)
        for name, way in self._ways.items():
            # The last vector of the check is missing, so that the ranks' shares are uneven.
            if name != _NCCL and (fault := self._fault_of(way, elements - _VECTOR)):
                failures[name] = fault
                continue
            own_s = torch.tensor([choices.time_s(partial(way, zeros))], device=zeros.device)
            # The rank that starts last waits for no other, so its time is the true one.
            times_s[name] = float(torch.cat(self.all_gather(own_s)).min())
        problem = f"all-reduce of {elements} values among {self._size} ranks"
        choice = choices.Choice(choices.gpu_name(), problem, times_s, failures)
        if self._rank == 0:
            log.info("Kernel for %s", choice.summary)
        return choice.winner

    def _fault_of(self, way: Callable[[Tensor], None], elements: int) -> str | None:
        device = self._buffer.device
        generator = torch.Generator(device).manual_seed(self._rank)
        total = self._buffer.new_empty(elements).normal_(generator=generator)
        expected = torch.stack(self.all_gather(total)).float().sum(0)
        way(total)
        first, *others = self.all_gather(total)
        if fault := choices.fault_of(choices.relative_error(first, expected)):
            return fault
        # Each rank routes experts by its own copy of the sum.
        return None if all(map(first.equal, others)) else "its result differs from rank to rank"
