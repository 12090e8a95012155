"""Keeps the wanted workers running: starts them, replaces the dead, and retires the unwanted."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from disagg.cluster.replica import Replica
from disagg.cluster.resources import ResourceManager
from disagg.config.merge import Config
from router.dispatch.cluster import Cluster
from router.dispatch.registry import PairingError, WorkerHandle
from router.errors import ApiError
from workers.models.catalog import Model
from workers.protocol import PING_S, Role
from workers.settings import CheckpointError, SetupError
from workers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 30
_STABLE_AFTER_S = 60


class Backoff:
    """A worker that keeps dying soon after its start waits twice as long for each replacement."""

    def __init__(self) -> None:
        self._next_s = 0

    def wait_s(self, lived_s: float) -> float:
        wait_s = 0 if lived_s > _STABLE_AFTER_S else self._next_s
        self._next_s = min(2 * wait_s or 1, _LONGEST_BACKOFF_S)
        return wait_s


@dataclass(eq=False)
class _Entry:
    """A worker's name and settings, which pass from each incarnation to its replacement."""

    role: Role  # the one whose settings it has
    worker: WorkerHandle
    task: asyncio.Task[None] = field(init=False)
    retired: bool = False
    is_refused: bool = False  # Its last replacement found the checkpoint changed.


class Supervisor:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        """Ray must be running."""
        self._config, self._cluster, self._resources = config, cluster, ResourceManager(config)
        if self._resources.cores:
            cluster.on_busy = self._resources.cores.lend_to
        self._entries: dict[str, _Entry] = {}
        self._scaling = asyncio.Lock()
        # Says why, once no worker is left and none can load.
        self.fatal_error: asyncio.Future[SetupError] = asyncio.get_running_loop().create_future()

    async def launch(self) -> None:
        """Start the first workers' processes, which take seconds to import torch."""
        self._first_roles = self._new_names(self._resources.counts)
        self._first = await self._resources.launch(self._first_roles)

    async def start(self, model: Model, vocabulary: asyncio.Future[Vocabulary]) -> None:
        """Return once every worker is serving."""
        self._model, self._vocabulary = model, vocabulary
        await self._supervise(self._first_roles, self._first)

    async def scale(self, counts: Mapping[Role, int]) -> None:
        """Return once there are so many workers of each role. New ones come before old ones go."""
        async with self._scaling:
            self._cluster.registry.is_scaling = True
            try:
                await self._scale(counts)
            except SetupError as error:
                raise ApiError(str(error), status=409) from None
            finally:
                self._cluster.registry.is_scaling = False

    async def _scale(self, counts: Mapping[Role, int]) -> None:
        held = {r: [e for e in self._entries.values() if e.worker.role is r] for r in counts}
        roles = self._new_names({role: count - len(held[role]) for role, count in counts.items()})
        await self._supervise(roles, await self._resources.launch(roles))
        unwanted = []
        for role, count in counts.items():
            responsive_first = sorted(held[role], key=lambda each: not each.worker.is_responsive)
            unwanted += responsive_first[count:]
        for entry in unwanted:
            entry.retired = True
            self._cluster.drain(entry.worker)
        await asyncio.gather(*(entry.task for entry in unwanted))

    def _new_names(self, counts: Mapping[Role, int]) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        for role, count in counts.items():
            names = (f"{role}-{number}" for number in itertools.count())
            unused = (name for name in names if name not in self._entries)
            roles |= dict.fromkeys(itertools.islice(unused, max(0, count)), role)
        return roles

    async def _supervise(self, roles: dict[str, Role], replicas: list[Replica]) -> None:
        for replica, worker in zip(replicas, await self._load(roles, replicas), strict=True):
            entry = self._entries[worker.id] = _Entry(worker.role, worker)
            entry.task = asyncio.create_task(self._keep_alive(entry, replica))

    async def _load(self, roles: dict[str, Role], replicas: list[Replica]) -> list[WorkerHandle]:
        """Have them all join the cluster, or end them all."""
        try:
            name, model, loads = self._config.model, self._model, []
            for replica, shares in zip(
                replicas, await self._resources.allot(replicas), strict=True
            ):
                settings = self._resources.settings(replica, model)
                loads.append(replica.load(name, model, settings, shares, self._vocabulary))
            infos = await asyncio.gather(*loads)
            workers = list(map(WorkerHandle, roles, roles.values(), infos))
            self._check_weights(workers)
            self._cluster.registry.check(workers)
        except Exception as error:
            await asyncio.gather(*map(self._resources.end, replicas))
            if isinstance(error, PairingError):
                raise SetupError(str(error)) from None
            raise
        for worker in workers:
            log.info("Loaded %s, for up to %d tokens a request", worker.id, worker.peer.max_seq_len)
            self._cluster.join(worker)
        return workers

    def _check_weights(self, workers: Sequence[WorkerHandle]) -> None:
        serving = {entry.worker.info.fingerprint.weights for entry in self._entries.values()}
        if len(serving | {worker.info.fingerprint.weights for worker in workers}) > 1:
            raise CheckpointError(
                f"the weights of {self._config.model} differ from those that the server started "
                "with. Put the old checkpoint back, or restart the server."
            )

    async def _keep_alive(self, entry: _Entry, replica: Replica | None) -> None:
        name, backoff = entry.worker.id, Backoff()
        while True:
            began_s = time.monotonic()
            if replica:
                await self._run_until_dead(entry.worker, replica)
            lived_s = time.monotonic() - began_s
            await asyncio.sleep(0 if entry.retired else backoff.wait_s(lived_s))
            if entry.retired:
                del self._entries[name], self._cluster.registry.workers[name]
                log.info("Removed %s", name)
                return
            replica = await self._replace(entry)

    async def _run_until_dead(self, worker: WorkerHandle, replica: Replica) -> None:
        running = asyncio.create_task(replica.run(self._cluster.address))
        while not (running.done() or worker.dead):
            await asyncio.wait([running], timeout=PING_S)
        running.cancel()
        self._cluster.give_up(worker)
        await self._resources.end(replica)
        self._cluster.confirm_exit(worker)

    async def _replace(self, entry: _Entry) -> Replica | None:
        name = entry.worker.id
        log.info("Replacing %s", name)
        try:
            (replica,) = await self._resources.launch({name: entry.role})
            (entry.worker,) = await self._load({name: entry.worker.role}, [replica])
        except Exception as error:  # Whatever Ray raises, we must try again later.
            log.error("Cannot replace %s yet: %s", name, error)
            entry.is_refused = isinstance(error, CheckpointError)
            staying = (each for each in self._entries.values() if not each.retired)
            if all(each.is_refused for each in staying) and not self.fatal_error.done():
                message = f"no worker is left, and none can load: {error}"
                self.fatal_error.set_result(SetupError(message))
            return None
        entry.is_refused = False
        if entry.retired:
            self._cluster.drain(entry.worker)
        return replica
