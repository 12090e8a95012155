"""Names, watches and ends a process on this machine, without mistaking a later one for it."""

import contextlib
import ctypes
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

_START_FIELD = 19  # in /proc/PID/stat, counted from after the command's name


@dataclass(frozen=True)
class ProcessId:
    """Pids are reused, so a process is known by its start time too."""

    pid: int
    # Since boot. psutil's `create_time` changes when the clock is set, as after a laptop's sleep.
    start_ticks: int


def identify(pid: int) -> ProcessId:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        raise psutil.NoSuchProcess(pid) from None
    after_the_name = stat.rpartition(b")")[2].split()
    return ProcessId(pid, int(after_the_name[_START_FIELD]))


def end(which: ProcessId) -> Literal[True]:
    """Kill a process, and return only once none of its threads can run.

    A remote call to a node that is lost gives None, so the result shows that this really ran.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(which.pid)
        if identify(which.pid) == which:
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)
    return True


def is_running(which: ProcessId) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(which.pid)
        return identify(which.pid) == which and process.status() != psutil.STATUS_ZOMBIE
    return False


def cpu_time_ns(which: ProcessId) -> int | None:
    """None if it has exited. psutil's figure is too coarse to tell idle from frozen."""
    with contextlib.suppress(psutil.NoSuchProcess, OSError):
        if identify(which.pid) != which:
            return None
        clock = ctypes.c_int()
        error = ctypes.CDLL(None).clock_getcpuclockid(which.pid, ctypes.byref(clock))
        if not error:
            return time.clock_gettime_ns(clock.value)
    return None
