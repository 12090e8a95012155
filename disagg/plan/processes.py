"""Runs simulations on every core, in processes that never outlive the command."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from disagg.client import Refused
from disagg.cluster import machine

_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1


def run_all(tasks: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The results are in the order of the tasks."""
    if not tasks:
        return []
    machine.freeze_gc()
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(
        max_workers=min(len(tasks), len(os.sched_getaffinity(0))),
        mp_context=multiprocessing.get_context("fork"),
        initializer=_end_with,
        initargs=(os.getpid(),),
    ) as pool:
        try:
            futures = [pool.submit(task) for task in tasks]
            return [future.result() for future in futures]
        except BrokenExecutor:
            raise Refused("a simulation's process was killed. Did memory run out?") from None
        except BaseException:
            # The pool would otherwise wait for every task, even after Ctrl-C.
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise


def _end_with(parent: int) -> None:
    """Linux sends the signal, so this works even if the parent gets SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It had ended before we asked.
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
