"""How many threads a kernel has, and on which cores.

A rank's cores are the affinity of its main thread, which the supervisor may change at any moment.

A kernel ends when its last thread does, and the others spin meanwhile. Left to the system, two of
them often come to share a core, as soon as any other program has run on one. Each then spins while
the other needs the core, at the end of every kernel. So a step's threads keep to a core each.
"""

import os
import threading

import numba
import numpy as np
import torch
from numba import prange, types

from workers.kernels.cpu.jit import Array, kernel

CORE_WORDS = 16  # of a `cpu_set_t`

# Where TBB is installed, Numba prefers it. But it may give one thread several turns of a `prange`.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_set_affinity = types.ExternalFunction("sched_setaffinity", types.int32(*[types.intp] * 3))


class _Threads(threading.local):
    """Each thread that calls kernels has its own further threads."""

    most = 1
    count = 0
    may_pin = False
    placed_among: frozenset[int] = frozenset()  # the rank's cores, when they were last placed
    own_cores: frozenset[int] = frozenset()  # the calling thread's affinity, as it was then set


_threads = _Threads()


def allow_pinning() -> None:
    """For a thread that launches steps. Any thread that it started would inherit its one core."""
    _threads.may_pin = True


def use_threads(most: int) -> None:
    """Let the kernels that this thread calls use so many cores."""
    _threads.most = min(most, numba.config.NUMBA_NUM_THREADS)
    fit_threads()
    # Numba's start resets this. Were torch to start a second pool, OpenMP would count more threads
    # than cores, and put ours to sleep after every kernel.
    torch.set_num_threads(1)


def fit_threads() -> int:
    """A core that was lent to us may be taken back in mid-step. Returns the most that we use."""
    cores = os.sched_getaffinity(os.getpid())
    count = min(_threads.most, len(cores))
    if count != _threads.count:
        _threads.count = count
        numba.set_num_threads(count)
    if _threads.may_pin and _threads.most > 1 and not _is_placed(cores):
        _place(sorted(cores), count)
    return _threads.most


def _is_placed(cores: set[int]) -> bool:
    """The supervisor may also have changed the cores and changed them back, which unpins us."""
    return cores == _threads.placed_among and os.sched_getaffinity(0) == _threads.own_cores


def _place(cores: list[int], count: int) -> None:
    """With more cores than threads, other ranks use the same cores, so the system must choose."""
    is_allowed = np.zeros((count, max(64 * CORE_WORDS, cores[-1] + 1)), np.bool_)
    if count == len(cores):
        # The first thread does the most. Two servers on the same cores should not both load one.
        is_allowed[range(count), np.roll(cores, os.getpid())] = True
    else:
        is_allowed[:, cores] = True
    _set_each_affinity(np.packbits(is_allowed, axis=1, bitorder="little"))
    _threads.placed_among = frozenset(cores)
    _threads.own_cores = frozenset(os.sched_getaffinity(0))


@kernel(parallel=True)
def _set_each_affinity(masks: Array) -> None:
    """There is a mask for each thread, so `prange` gives each thread one."""
    for thread in prange(len(masks)):
        mask = masks[thread]
        _set_affinity(0, len(mask), mask.ctypes.data)
