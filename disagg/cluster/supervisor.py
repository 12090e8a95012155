"""Keeps the wanted workers running: starts, replaces, retires and upgrades them."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace

from disagg.cluster.blocking import in_thread
from disagg.cluster.ray_watch import RayWatch
from disagg.cluster.replica import Replica
from disagg.cluster.resources import ResourceManager
from disagg.config.merge import Config
from disagg.routing.host import Description, RouterHost
from disagg.routing.pool import RouterPool
from router.control import Change, EventKind
from router.dispatch.cluster import Cluster
from router.dispatch.registry import PairingError, WorkerHandle
from workers.protocol import PING_S, Role
from workers.settings import CheckpointError, SetupError

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 30
_STABLE_AFTER_S = 60
_LOOK_S = 0.1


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
    served: Description  # what its next incarnation loads
    loaded: Description  # and what this one has
    task: asyncio.Task[None] = field(init=False)
    retired: bool = False
    failure: Exception | None = None  # of its last replacement


class Supervisor:
    """It is on no request's path. It watches the workers, and tells the routers what it sees."""

    def __init__(self, config: Config, cluster: Cluster, routers: RouterPool) -> None:
        """Ray must be running."""
        self._config = config
        self._cluster = cluster
        self._routers = routers
        self._entries: dict[str, _Entry] = {}
        self._changing = asyncio.Lock()
        self._fatal_reason: str | None = None
        # Says why, once the server cannot recover.
        self.fatal_error: asyncio.Future[SetupError] = asyncio.get_running_loop().create_future()

    @property
    def usual_routers(self) -> int:
        return self._resources.usual_routers

    async def start(self, served: Awaitable[Description]) -> None:
        """Return once every worker is serving. Their processes start while the model is read."""
        self._resources = await in_thread(ResourceManager, self._config)
        if self._resources.cores:
            self._cluster.on_busy = self._resources.cores.lend_to
        roles = self._new_names(self._resources.counts)
        self._served, replicas = await asyncio.gather(served, self._resources.launch(roles))
        await self._supervise(roles, replicas)

    async def watch(self, ray: RayWatch) -> None:
        """Tell the routers while the server cannot mend itself, and give up if that is for good.

        Open requests then finish, unless no worker is left to answer them.
        """
        while True:
            workers = self._cluster.registry.workers.values()
            are_all_dead = all(worker.dead for worker in workers)
            does_any_answer = any(worker.is_responsive for worker in workers)
            exited = ray.exited()
            ray_failure = exited or ray.frozen(_LOOK_S)
            failure = ray_failure and f"{ray_failure}, so no worker can be started"
            if failure and (exited or are_all_dead):
                self._give_up(failure)
            if self._routers.hopeless:
                self._give_up(self._routers.hopeless)
            self._note_failure(self._fatal_reason or failure)
            if self._fatal_reason and not does_any_answer:
                self._routers.stop(at_once=True)
            await asyncio.sleep(_LOOK_S)

    def _give_up(self, why: str) -> None:
        self._fatal_reason = self._fatal_reason or why
        if not self.fatal_error.done():
            self.fatal_error.set_result(SetupError(why))

    def _note_failure(self, failure: str | None) -> None:
        if failure == self._routers.failure:
            return
        self._routers.failure = failure
        if failure:
            log.error("The server cannot mend itself: %s", failure)
            self._announce("server", EventKind.FAILED, failure)
        else:
            log.info("Ray has thawed")
            self._announce("server", EventKind.BECAME_READY, "Ray has thawed")

    async def change(self, asked: Change) -> str | None:
        """Scale or upgrade. Returns once that is complete, or else says why it was refused."""
        who = "upgrade" if asked.model else "scaling"
        counts = ", ".join(f"{count} {role}" for role, count in asked.counts.items())
        goal = f"to {asked.model or counts or 'the same counts'}"
        async with self._changing:
            self._cluster.registry.is_scaling = True
            self._announce(who, EventKind.BEGAN, goal)
            try:
                if self._routers.failure:
                    raise SetupError(f"{self._routers.failure}.")
                await (self._upgrade(asked.model) if asked.model else self._scale(asked.counts))
            except Exception as error:  # Whatever Ray raises, the server must go on.
                self._announce(who, EventKind.WAS_REFUSED, _reason(error))
                return _reason(error)
            finally:
                self._cluster.registry.is_scaling = False
            self._announce(who, EventKind.ENDED, goal)
        return None

    def _announce(self, who: str, what: EventKind, why: str = "") -> None:
        """Record an event, and tell the routers of it and of all else that has changed."""
        self._routers.history.record(who, what, why)
        self._routers.publish()

    async def _scale(self, counts: Mapping[Role, int]) -> None:
        """New workers come before old ones go."""
        held = {r: [e for e in self._entries.values() if e.worker.role is r] for r in counts}
        roles = self._new_names({role: count - len(held[role]) for role, count in counts.items()})
        await self._supervise(roles, await self._resources.launch(roles))
        unwanted = []
        for role, count in counts.items():
            responsive_first = sorted(held[role], key=lambda each: not each.worker.is_responsive)
            unwanted += responsive_first[count:]
        await self._retire(unwanted)

    async def _retire(self, entries: list[_Entry]) -> None:
        for entry in entries:
            entry.retired = True
            self._drain(entry.worker)
        await asyncio.gather(*(entry.task for entry in entries))

    def _drain(self, worker: WorkerHandle) -> None:
        self._cluster.drain(worker)
        self._announce(worker.id, EventKind.BEGAN_DRAINING)

    async def _upgrade(self, model: str) -> None:
        old = self._served
        new = await _describe(replace(old.config, model=model, revision=None))
        if other := [name for name, digest in old.digests.items() if digest != new.digests[name]]:
            raise SetupError(f"{model} has another {other[0]}, so it needs a restart.")
        try:
            await self._roll(new)
        except Exception:
            await self._roll(old)
            raise
        self._routers.config = new.config

    async def _roll(self, served: Description) -> None:
        """A worker at a time. Each new one loads beside the old, if there is room for both."""
        self._served, entries = served, sorted(self._entries.values(), key=lambda each: each.role)
        for entry in (entry for entry in entries if entry.served is not served):
            try:
                roles = self._new_names({entry.role: 1})
                await self._supervise(roles, await self._resources.launch(roles))
                has_successor = True
            except CheckpointError:
                raise
            except SetupError as error:
                log.info("Upgrading %s in its place: %s", entry.worker.id, error)
                has_successor = False
            try:
                await self._wait_if_last(entry)
                await (self._retire([entry]) if has_successor else self._reload(entry))
            finally:
                self._cluster.registry.retiring = None
                self._routers.publish()

    async def _wait_if_last(self, entry: _Entry) -> None:
        """An answer comes from one version, so its last worker outlasts all that have begun."""
        version, others = entry.worker.version, self._cluster.registry.ready()
        if not any(other.version == version for other in others if other is not entry.worker):
            self._cluster.registry.retiring = version
            self._routers.publish()
            await self._routers.until_unused(version)

    async def _reload(self, entry: _Entry) -> None:
        old, entry.served = entry.served, self._served
        if failure := await self._until_loaded(entry):
            entry.served = old
            await self._until_loaded(entry)
            raise failure

    async def _until_loaded(self, entry: _Entry) -> Exception | None:
        """A replacement that was already loading has the other weights, and must go too."""
        entry.failure = None
        while not entry.failure and (entry.loaded is not entry.served or entry.worker.dead):
            if entry.loaded is not entry.served and not entry.worker.draining:
                self._drain(entry.worker)
            await asyncio.sleep(PING_S / 5)
        return entry.failure

    def _new_names(self, counts: Mapping[Role, int]) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        for role, count in counts.items():
            names = (f"{role}-{number}" for number in itertools.count())
            unused = (name for name in names if name not in self._entries)
            roles |= dict.fromkeys(itertools.islice(unused, max(0, count)), role)
        return roles

    async def _supervise(self, roles: dict[str, Role], replicas: list[Replica]) -> None:
        workers = await self._load(roles, replicas, served := self._served)
        for replica, worker in zip(replicas, workers, strict=True):
            entry = self._entries[worker.id] = _Entry(worker.role, worker, served, served)
            entry.task = asyncio.create_task(self._keep_alive(entry, replica))

    async def _load(
        self, roles: dict[str, Role], replicas: list[Replica], served: Description
    ) -> list[WorkerHandle]:
        """Have them all join the cluster, or end them all."""
        self._routers.loading |= roles
        for name in roles:
            self._announce(name, EventKind.BEGAN_LOADING)
        try:
            loads = []
            for replica, shares in zip(
                replicas, await self._resources.allot(replicas), strict=True
            ):
                settings = self._resources.settings(replica, served.has_fixed_state)
                loads.append(replica.load(served, settings, shares))
            infos = await asyncio.gather(*loads)
            workers = list(map(WorkerHandle, roles, roles.values(), infos))
            self._cluster.registry.check(workers)
            _check_weights(workers, served)
        except Exception as error:
            for name in roles:
                del self._routers.loading[name]
                self._announce(name, EventKind.FAILED_TO_LOAD, _reason(error))
            await asyncio.gather(*map(self._resources.end, replicas))
            if isinstance(error, PairingError):
                raise SetupError(str(error)) from None
            raise
        for worker in workers:
            log.info("Loaded %s, for up to %d tokens a request", worker.id, worker.peer.max_seq_len)
            self._cluster.join(worker)
            del self._routers.loading[worker.id]
            what = EventKind.WAS_REPLACED if worker.id in self._entries else EventKind.BECAME_READY
            self._routers.history.record(worker.id, what)
        self._routers.publish()
        return workers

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
                self._announce(name, EventKind.LEFT, "it was drained")
                return
            replica = await self._replace(entry)

    async def _run_until_dead(self, worker: WorkerHandle, replica: Replica) -> None:
        running = asyncio.create_task(replica.run())
        while not (running.done() or worker.dead):
            await asyncio.wait([running], timeout=PING_S)
        if cause := running.result() if running.done() else self._why_given_up(worker):
            self._routers.history.record(worker.id, EventKind.DIED, cause)
        running.cancel()
        self._cluster.give_up(worker)
        self._routers.publish()
        await self._resources.end(replica)
        self._cluster.confirm_exit(worker, may_wake=not replica.has_exited)

    def _why_given_up(self, worker: WorkerHandle) -> str | None:
        """None if it had only finished draining."""
        limit_s = self._cluster.registry.settings.replace_after_s
        if worker.quiet_s >= limit_s and worker.silent:
            return f"it was silent for {limit_s:g} s"
        if worker.missed_s >= limit_s:
            return f"another worker could not reach it for {limit_s:g} s"
        return None if worker.draining else "it stopped answering pings"

    async def _replace(self, entry: _Entry) -> Replica | None:
        name = entry.worker.id
        log.info("Replacing %s", name)
        try:
            (replica,) = await self._resources.launch({name: entry.role})
            served = entry.served
            (entry.worker,) = await self._load({name: entry.worker.role}, [replica], served)
        except Exception as error:  # Whatever Ray raises, we must try again later.
            log.error("Cannot replace %s yet: %s", name, error)
            entry.failure, entry.worker.is_lost = error, not self._changing.locked()
            staying = (each for each in self._entries.values() if not each.retired)
            is_hopeless = all(
                e.worker.is_lost and isinstance(e.failure, CheckpointError) for e in staying
            )
            if is_hopeless:
                self._give_up(f"no worker is left, and none can load: {error}")
            return None
        entry.loaded, entry.failure = served, None
        if entry.retired:
            self._drain(entry.worker)
        return replica


async def _describe(config: Config) -> Description:
    """Read another checkpoint in a process of its own, as the routers' forker would."""
    with socket.socket() as unused, contextlib.closing(RouterHost(config, unused)) as host:
        host.start()
        return await in_thread(host.describe)


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _check_weights(workers: list[WorkerHandle], served: Description) -> None:
    for worker in workers:
        served.version = served.version or worker.version
        if worker.version != served.version:
            raise CheckpointError(
                f"the weights of {served.config.model} differ from those that the server started "
                "with. Put the old checkpoint back, or upgrade to the new one."
            )
