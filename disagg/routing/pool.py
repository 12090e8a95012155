"""Keeps the routers running, for the supervisor, and tells them who the workers are."""

import asyncio
import contextlib
import copy
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import ray
import zmq.asyncio
from msgspec.structs import replace

from disagg.cluster.blocking import in_thread
from disagg.cluster.machine import ProcessId
from disagg.config.merge import Config
from disagg.routing.history import History
from disagg.routing.host import RouterHost
from router import control
from router.control import (
    SUMMARY_S,
    Change,
    EventKind,
    LoadingWorker,
    Membership,
    RouterInfo,
    Summary,
)
from router.dispatch.cluster import Cluster
from router.observability.timing import Timing
from router.observability.tracker import KEPT_REQUESTS
from router.shared_responses import empty_store
from workers.protocol import PING_S, Role, RouterGone, encode
from workers.settings import SetupError
from workers.sockets import Sockets

log = logging.getLogger(__name__)

_LOOK_S = 0.05
_PLACING_S = 600  # for a node to start a forker, which may have to download the model
_LAST_READ_S = 5  # beyond the drain, before a router is killed
_LAST_CALL_S = 2  # and beyond that, for the call that kills it
_HOPELESS_STARTS = 3  # that have failed in a row


@dataclass(eq=False)
class _Router:
    node: str | None  # None is this machine.
    info: RouterInfo
    summary: Summary | None = None  # its latest
    quiet_s: float = 0.0
    is_successor: bool = False
    failed_starts: int = 0  # since it last served


class RouterPool:
    """It also keeps a copy of what routers share, to give to each one that joins."""

    def __init__(self, config: Config, cluster: Cluster, local: RouterHost, address: str) -> None:
        self.config = config
        self.history = History()
        self.failure: str | None = None  # why the server cannot mend itself
        self.hopeless: str | None = None  # why, once no router is left and none can start
        self.loading: dict[str, Role] = {}  # the workers that have yet to join, by id
        self._cluster, self._local, self._address = cluster, local, address
        self._sockets, self._routers = Sockets(address), list[_Router]()
        self._remote: dict[str, Any] = {}  # a `RouterHost` actor, by node
        self._starting_hosts = asyncio.Lock()  # A node's routers share one.
        self._summaries, self._ended = dict[str, Summary](), deque[Timing](maxlen=KEPT_REQUESTS)
        self._responses = empty_store(config.router)
        self._published: Membership | None = None
        self._stops = 0  # how many `Stop` messages each router is due
        self._stop_by_s = math.inf
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, count: int) -> None:
        """Return once every router is serving."""
        for node in (None, *self.config.router_nodes):
            for _ in range(count):
                id_ = f"router-{len(self._routers)}"
                self._routers.append(router := _Router(node, RouterInfo(id_, "starting", 0)))
                self._tasks.append(asyncio.create_task(self._keep_alive(router)))
        while any(router.info.state != "ready" for router in self._routers):
            for ended in (await asyncio.wait(self._tasks, timeout=_LOOK_S / 5))[0]:
                ended.result()

    def stop(self, at_once: bool) -> None:
        """Unless it is `at_once`, open requests may finish."""
        wait_s = 0 if at_once else self.config.router.drain_timeout_s
        self._stop_by_s = min(self._stop_by_s, time.monotonic() + wait_s + _LAST_READ_S)
        while self._stops < (2 if at_once else 1):
            self._stops += 1
            self._send_all(control.Stop())
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def until_stopped(self) -> None:
        """It does not wait for a call to the forker or to Ray that is stuck."""
        running = set(self._tasks)
        while running and time.monotonic() < self._stop_by_s + _LAST_CALL_S:
            ended, running = await asyncio.wait(running, timeout=_LOOK_S)
            for task in ended:
                task.result()

    async def until_unused(self, version: str) -> None:
        """Until every router has heard that it is retiring, and has no request that needs it."""

        def needs(router: _Router) -> bool:
            summary = router.summary
            return summary is not None and (
                summary.retiring != version or version in summary.versions
            )

        while any(map(needs, self._routers)):
            await asyncio.sleep(_LOOK_S)

    def publish(self) -> bool:
        """Tell the routers if anything has changed, and return whether it has."""
        members = self._cluster.health.members()
        self.history.compare(members)
        now = Membership(
            workers=members,
            routers=[each.info for each in self._routers],
            is_scaling=self._cluster.registry.is_scaling,
            retiring=self._cluster.registry.retiring,
            loading=[LoadingWorker(id_, role) for id_, role in self.loading.items()],
            events=list(self.history.events),
            failure=self.failure,
        )
        if has_changed := now != self._published:
            self._published = now
            self._send_all(now)
        return has_changed

    async def listen(self, change: Callable[[Change], Coroutine[Any, Any, str | None]]) -> None:
        async def answer(asked: Change) -> None:
            # Its request is an open one, and a stop must not wait for a change that is stuck.
            changing = tasks.create_task(change(asked))
            either: list[asyncio.Future[Any]] = [changing, self._stopping]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            stopped = f"The server is stopping: {self.failure or 'it was asked to'}."
            error = changing.result() if changing.done() else stopped
            self.publish()
            self._send(asked.address, control.Changed(asked.number, error))

        async def beat() -> None:
            while True:
                await asyncio.sleep(PING_S)
                if not self.publish():
                    self._send_all(control.Heartbeat())

        inbox = zmq.asyncio.Socket.from_socket(self._sockets.inbox)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(beat())
            while True:
                match message := control.decode(await inbox.recv()):
                    case Summary():
                        self._hear(message)
                    case control.Stored():
                        self._keep(message)
                    case control.Sync(number, address):
                        self._send(address, control.Synced(number, self._sockets.address))
                    case Change():
                        tasks.create_task(answer(message))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._sockets.close()

    def _keep(self, stored: control.Stored) -> None:
        """Keep a response, and tell the routers that lack it. If it was deleted first, say that."""
        self._responses.put(stored.tenant, stored.id, stored.data)
        latest = replace(stored, data=self._responses.get(stored.tenant, stored.id))
        for address in {router.info.address for router in self._routers} - stored.told - {""}:
            self._send(address, latest)

    def _hear(self, summary: Summary) -> None:
        self._ended += summary.ended
        others = [each for name, each in self._summaries.items() if name != summary.name]
        self._summaries[summary.name] = replace(summary, ended=[], open=[])
        which = summary.router.id, summary.router.pid
        router = next((r for r in self._routers if (r.info.id, r.info.pid) == which), None)
        if router is None or router.info.state == "dead":
            return  # Its last words came after its exit.
        if router.summary is None:
            ended = list(self._ended)
            known: list[control.Message] = [
                replace(s, ended=ended * (s is others[0])) for s in others
            ]
            known += [control.Stored(*each) for each in self._responses]
            for message in (*known, *[control.Stop()] * self._stops):
                self._send(summary.router.address, message)
        router.summary, router.quiet_s = summary, 0.0
        if router.info != summary.router:
            if summary.router.state == "ready":
                what = EventKind.WAS_REPLACED if router.is_successor else EventKind.BECAME_READY
                self.history.record(router.info.id, what)
                router.failed_starts = 0
            router.info = summary.router
            self.publish()

    async def _keep_alive(self, router: _Router) -> None:
        id_ = router.info.id
        farewells: list[asyncio.Task[None]] = []
        while not self._stops:
            try:
                where = id_, router.node or self._address, self._sockets.address
                process = await self._call(router.node, "fork", self.config, where)
                router.info, router.quiet_s = RouterInfo(id_, "starting", process[0]), 0.0
                if await self._watch(router, process, until_draining=True):
                    self.history.record(id_, EventKind.BEGAN_DRAINING)
                    # Its successor starts at once, or a lone router's port would wait for it.
                    self._routers.append(leaving := copy.copy(router))
                    router.info, router.summary = RouterInfo(id_, "starting", 0), None
                    farewells.append(asyncio.create_task(self._see_off(leaving, process)))
                    router.is_successor = True
                    continue
                await self._call(router.node, "end", process)
                limit_s = self.config.router.replace_after_s
                is_frozen = router.quiet_s >= limit_s
                reason = f"it was silent for {limit_s:g} s" if is_frozen else "it exited"
            except Exception as error:  # Whatever Ray or the forker raises, we must try again.
                self._remote.pop(router.node or "", None)
                reason = str(getattr(error, "cause", error)) or type(error).__name__
            served = router.info.state in ("ready", "draining")
            if not self._stops:
                self.history.record(id_, EventKind.DIED, reason)
            self._bury(router)
            if not (served or router.is_successor or self._stops):
                raise SetupError(f"{id_} could not start: {reason}")
            router.is_successor = True
            if not served:
                router.failed_starts += 1
            if all(each.failed_starts >= _HOPELESS_STARTS for each in self._routers):
                self.hopeless = f"no router is left, and none can start: {reason}"
            if not self._stops:
                log.warning("Replacing %s: %s", id_, reason)
                await asyncio.sleep(0 if served else 1)
        await asyncio.gather(*farewells)

    async def _see_off(self, router: _Router, process: ProcessId) -> None:
        with contextlib.suppress(Exception):  # If its node is lost, so is it.
            await self._watch(router, process, until_draining=False)
            await self._call(router.node, "end", process)
        self._routers.remove(router)
        self.history.record(router.info.id, EventKind.LEFT, "it was drained")
        self._bury(router)

    async def _watch(self, router: _Router, process: ProcessId, until_draining: bool) -> bool:
        """Until it has exited or frozen, or else is draining, which gives true.

        Silence is counted in looks, in case we were paused.
        """
        while router.quiet_s < self.config.router.replace_after_s:
            await asyncio.sleep(_LOOK_S)
            router.quiet_s += _LOOK_S
            is_draining = router.info.state == "draining"
            if is_draining and until_draining and not self._stops:
                return True
            is_doubtful = is_draining or router.quiet_s > 2 * SUMMARY_S
            if is_doubtful and not await self._call(router.node, "is_running", process):
                break
            if self._stops and time.monotonic() > self._stop_by_s:
                break
        return False

    def _bury(self, router: _Router) -> None:
        if router.summary:
            self._cluster.tell_workers(RouterGone(router.summary.name))
            self._sockets.forget(router.info.address)
        router.info, router.summary = RouterInfo(router.info.id, "dead", router.info.pid), None
        self.publish()

    async def _call(self, node: str | None, method: str, *arguments: object) -> Any:
        if node is None:
            return await in_thread(getattr(self._local, method), *arguments)
        async with asyncio.timeout(_PLACING_S):
            async with self._starting_hosts:
                if node not in self._remote:
                    self._remote[node] = await in_thread(_remote_host, node, self.config)
                host = self._remote[node]
            return await (await in_thread(getattr(host, method).remote, *arguments))

    def _send_all(self, message: control.Message) -> None:
        for address in filter(None, (router.info.address for router in self._routers)):
            self._send(address, message)

    def _send(self, address: str, message: control.Message) -> None:
        self._sockets.send(address, encode(message), reconnect=True)


def _remote_host(node: str, config: Config) -> Any:
    if not any(each["Alive"] and each["NodeManagerAddress"] == node for each in ray.nodes()):
        raise SetupError(f"router_nodes: {node} is not a node of the Ray cluster.")
    actor = ray.remote(num_cpus=0, resources={f"node:{node}": 0.001})(RouterHost)
    return actor.remote(config)
