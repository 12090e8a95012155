"""What we do to the machine that a process of ours runs on: its limits, cores and network."""

import contextlib
import gc
import os
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from transceiver import rdma
from workers.settings import SetupError

# OpenMP reads these as torch is imported.
OPENMP_DEFAULTS = {
    "GOMP_SPINCOUNT": "10000",  # Its threads would spin for milliseconds, on others' cores.
    "OMP_NUM_THREADS": "1",  # as Ray has it for a process that takes no whole CPU
}

_WANTED_FILES = 65_536
_LONGEST_REASON = 200


def allow_more_files() -> None:
    """Each connection takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = min(hard, _WANTED_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def address_space_advice(at_least: int = 0) -> str:
    """Empty unless `ulimit -v` is set, and lower than `at_least` if that is given."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    is_enough = 0 < at_least <= limit
    if limit == resource.RLIM_INFINITY or is_enough:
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
        first_line = str(error).strip().partition("\n")[0]
        reason = first_line[:_LONGEST_REASON] or type(error).__name__
        raise SetupError(f"too little memory ({reason}). {advice}".strip()) from None


def freeze_gc() -> None:
    """Call this once loaded. A collection that walked torch's objects would pause every stream."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)  # At the default, one large batch sets off several collections.


def physical_cores() -> list[int]:
    """One of the hardware threads of each core that we may use."""
    first_by_siblings: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings = path.read_text() if path.exists() else str(cpu)
        first_by_siblings.setdefault(siblings, cpu)
    return list(first_by_siblings.values())


def busy_s(cores: list[int], except_for: Iterable[int]) -> float:
    """All the time that these cores have worked, less that of the pids in `except_for`."""
    total_s = 0.0
    for core, times in enumerate(psutil.cpu_times(percpu=True)):
        if core in cores:
            total_s += times.user + times.nice + times.system
    for pid in except_for:
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(pid).cpu_times()
            total_s -= own.user + own.system
    return total_s


def pin(pid: int, cores: list[int]) -> None:
    """Confine every thread of a process. It, or any of its threads, may exit meanwhile.

    The main thread comes last. A rank that sees its change then gives each thread one of the cores.
    """
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in reversed(os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)


def use_interface_of(address: str) -> None:
    """Keep UCX and NCCL on the network that Ray uses, and on RDMA, unless the user has chosen.

    Left alone, they also listen on public interfaces, and try bridges that lead nowhere.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("UCX_NET_DEVICES", ",".join([*rdma.usable_ports(), interface]))
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def keep_nccl_off_the_network(is_on_one_node: bool) -> None:
    """Close the ports that a worker's NCCL can do without, unless the user has chosen."""
    # Its diagnostic service listens on two ports, and neither asks for a secret.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    if is_on_one_node:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")


def keep_nccl_private() -> None:
    """Turn off what NCCL would offer to any user of this machine, unless the user has chosen."""
    keep_nccl_off_the_network(is_on_one_node=True)
    # A Unix socket of NCCL's hands out these kinds of memory without asking who wants them.
    for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NVLS_ENABLE"):
        os.environ.setdefault(name, "0")
