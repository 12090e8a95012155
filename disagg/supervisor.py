"""Places workers on Ray, and tells the router when one is gone."""

import asyncio
import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from disagg.actor import WorkerActor
from disagg.config import Config
from disagg.local_ray import LOOPBACK
from router.cluster import Cluster
from router.roster import Member, PairingError
from workers.models.catalog import Model
from workers.protocol import Role
from workers.settings import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Placed:
    role: Role
    number: int
    actor: Any


class Supervisor:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        """Start the workers' processes. Ray must be running."""
        import ray
        from ray._private.utils import estimate_available_memory

        self._ray, self._config, self._cluster = ray, config, cluster
        names = [(role, n) for role, count in config.counts.items() for n in range(count)]
        self._memory_bytes = estimate_available_memory() // len(names)  # It knows cgroups.
        actor = ray.remote(num_cpus=0)(WorkerActor)
        self._placed = [
            _Placed(role, number, actor.remote(cores))
            for (role, number), cores in zip(names, share_cores(len(names)), strict=True)
        ]
        self._watchers: list[asyncio.Task[None]] = []

    async def load(self, model: Model) -> None:
        """Return once every worker is serving."""
        members = await asyncio.gather(*(self._load(placed, model) for placed in self._placed))
        for placed, member in zip(self._placed, members, strict=True):
            try:
                self._cluster.join(member)
            except PairingError as error:
                raise SetupError(str(error)) from None
            self._watchers.append(asyncio.create_task(self._watch(placed, member)))

    async def _load(self, placed: _Placed, model: Model) -> Member:
        name, settings = f"{placed.role} worker {placed.number}", self._config.workers[placed.role]
        try:
            info = await placed.actor.load.remote(model, settings, self._memory_bytes, LOOPBACK)
        except self._ray.exceptions.RayActorError:
            raise SetupError(f"{name} died as it loaded. Is there too little memory?") from None
        if isinstance(info, SetupError):
            raise SetupError(f"{name}: {info}")
        log.info("Loaded %s, for sequences of up to %d tokens", name, info.peer.max_seq_len)
        return Member(placed.role, placed.number, info)

    async def _watch(self, placed: _Placed, member: Member) -> None:
        processes = [psutil.Process(pid) for pid in member.info.pids]
        try:
            await placed.actor.run.remote(self._cluster.address)
        except self._ray.exceptions.RayActorError:
            log.error("%s died", member.id)
        except self._ray.exceptions.RayError as error:
            log.error("%s failed: %s", member.id, error)
        # A write to a peer on this host runs inside the writer, so make sure that it is gone.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await asyncio.to_thread(psutil.wait_procs, processes)
        self._cluster.lose(member)


def share_cores(workers: int) -> list[list[int]]:
    """Give each worker its own physical cores or, if there are too few, one to share."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical: dict[object, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(siblings.format(cpu))
        physical.setdefault(path.read_text() if path.exists() else cpu, cpu)
    cores = list(physical.values())
    bounds = [len(cores) * index // workers for index in range(workers + 1)]
    return [
        cores[bounds[index] : bounds[index + 1]]
        if workers <= len(cores)
        else [cores[index % len(cores)]]
        for index in range(workers)
    ]
