"""A CPU as a device: work is done by the time that its launch returns."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.kernels import Kernels, cpu
from workers.kernels.cpu import invariant, tape
from workers.kernels.cpu.threads import allow_pinning

_MADV_POPULATE_WRITE = 23  # Linux's own number, which Python does not name


def host_memory(size: int) -> Tensor:
    """The system backs a page only once it is written, so an unused KV cache costs nothing."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=torch.uint8)


def prefault(memory: Tensor) -> None:
    """Have the system back this memory now. Linux before 5.14 refuses, which does no harm."""
    lead = memory.data_ptr() % mmap.PAGESIZE
    address = ctypes.c_void_p(memory.data_ptr() - lead)
    ctypes.CDLL(None).madvise(address, ctypes.c_size_t(lead + memory.nbytes), _MADV_POPULATE_WRITE)


def keep_freed_memory() -> None:
    """By default glibc hands each large activation back, and the next step faults it in again."""
    trim_threshold = -1
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


class Cpu:
    torch_device = torch.device("cpu")
    has_fp8_products = False

    def __init__(self, threads: int = 1, batch_invariant: bool = False) -> None:
        self.threads = threads
        self.kernels: Kernels = invariant if batch_invariant else cpu

    def allocate(self, size: int) -> Tensor:
        return host_memory(size)

    def allocate_host(self, size: int) -> Tensor:
        return host_memory(size)

    def release(self, memory: Tensor) -> None:
        """It may also be the start of an allocation."""
        size = memory.nbytes - memory.nbytes % mmap.PAGESIZE
        address = ctypes.c_void_p(memory.data_ptr())
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), mmap.MADV_DONTNEED)

    def reclaim(self, memory: Tensor) -> None:
        """Each page comes back as it is written."""

    def empty_cache(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)

    def enter(self) -> None:
        """Any thread may use a CPU."""

    def start_stream(self) -> None:
        """The thread is the stream."""
        allow_pinning()

    def prepare_step(self) -> None:
        cpu.use_threads(self.threads)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.numpy()[:] = source.numpy()  # torch's copy would start its own pool of threads.

    def call_on_host(self, call: Callable[[], None]) -> None:
        tape.launch(call)

    def record_event(self) -> None:
        return None

    def close(self) -> None:
        """Memory goes with its last tensor."""
