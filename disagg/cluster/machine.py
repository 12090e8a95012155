"""What we do to the machine that a rank runs on: its cores, its network and its processes."""

import contextlib
import ctypes
import gc
import os
import resource
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import psutil

from workers.settings import SetupError

# A pid and its process's start time, since pids are reused. The time is in ticks since boot:
# psutil's `create_time` would change whenever the clock is set, as after a laptop's sleep.
ProcessId = tuple[int, int]
_START_FIELD = 19  # in /proc/PID/stat, counted from after the command's name


def identify(pid: int) -> ProcessId:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        raise psutil.NoSuchProcess(pid) from None
    return pid, int(stat.rpartition(b")")[2].split()[_START_FIELD])


def end(pid: int, began: int) -> Literal[True]:
    """Kill a process, and return only once none of its threads can run.

    The result tells this from a call to a node that is lost, which gives None.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if identify(pid) == (pid, began):
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)
    return True


def is_running(pid: int, began: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return identify(pid) == (pid, began) and process.status() != psutil.STATUS_ZOMBIE
    return False


def cpu_time_ns(pid: int, began: int) -> int | None:
    """None if it has exited. psutil's figure is too coarse to tell idle from frozen."""
    clock = ctypes.c_int()
    with contextlib.suppress(psutil.NoSuchProcess, OSError):
        is_same = identify(pid) == (pid, began)
        if is_same and ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0:
            return time.clock_gettime_ns(clock.value)
    return None


def busy_s(cores: list[int], except_for: Iterable[int]) -> float:
    """All the time that these cores have worked, less that of some processes."""
    times = psutil.cpu_times(percpu=True)
    total_s = sum(t.user + t.nice + t.system for core, t in enumerate(times) if core in cores)
    for pid in except_for:
        with contextlib.suppress(psutil.NoSuchProcess):
            total_s -= sum(psutil.Process(pid).cpu_times()[:2])
    return total_s


def allow_more_files() -> None:
    """Each connection takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def address_space_advice(at_least: int = 0) -> str:
    """Empty unless `ulimit -v` is set, and lower than `at_least` if that is given."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or 0 < at_least <= limit:
        return ""
    return (
        f"`ulimit -v` allows a process only {limit / 2**30:.1f} GiB of virtual memory. Raise it to "
        "unlimited, and limit real memory with a cgroup."
    )


@contextlib.contextmanager
def blaming_memory() -> Iterator[None]:
    """Short of address space, libraries fail in any way at all, and none of them says why."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        advice = address_space_advice()
        if not (advice or isinstance(error, MemoryError)):
            raise
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise SetupError(f"too little memory ({reason}). {advice}".strip()) from None


def freeze_gc() -> None:
    """Call this once loaded. A collection that walked torch's objects would pause every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)  # At the default, one large batch's objects set off several.


def physical_cores() -> list[int]:
    """One of the hardware threads of each core that we may use."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores: dict[object, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(siblings.format(cpu))
        cores.setdefault(path.read_text() if path.exists() else cpu, cpu)
    return list(cores.values())


def pin(pid: int, cores: list[int]) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)


def use_interface_of(address: str) -> None:
    """Keep UCX and NCCL on the network that Ray uses, and on RDMA, unless the user has chosen.

    Left alone, they also listen on public interfaces, and try bridges that lead nowhere.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
            active = [port for port in ports if "ACTIVE" in (port / "state").read_text()]
            rdma = [f"{port.parents[1].name}:{port.name}" for port in active]
            os.environ.setdefault("UCX_NET_DEVICES", ",".join([*rdma, name]))
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def keep_nccl_private() -> None:
    """Turn off what NCCL would offer to any user of this machine, unless the user has chosen."""
    # Its diagnostic service listens on two ports, and neither asks for a secret.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    # A Unix socket of NCCL's hands out these kinds of memory without asking who wants them.
    for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE"):
        os.environ.setdefault(name, "0")
