"""The I/O around the dispatcher and the health monitor: the workers' sockets, and a clock."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import zmq.asyncio

from router.dispatch.dispatcher import Dispatcher, Job
from router.dispatch.health import HealthMonitor
from router.dispatch.registry import WorkerHandle, WorkerRegistry
from router.errors import ApiError
from router.settings import RouterSettings
from workers import protocol
from workers.sockets import Sockets

_REPORTS_AT_ONCE = 16


class Cluster:
    """Use it from the thread of the event loop that awaits `listen`."""

    def __init__(self, settings: RouterSettings, host: str) -> None:
        self.registry = WorkerRegistry(settings)
        self.dispatcher = Dispatcher(self.registry)
        self._health = HealthMonitor(self.dispatcher)
        self._sockets = Sockets(host)
        self.address = self._sockets.address
        # Is called with the pids of the ranks that have work, before that work is sent.
        self.on_busy: Callable[[list[int]], None] | None = None

    def join(self, worker: WorkerHandle) -> None:
        self._send(self._health.join(worker))

    def drain(self, worker: WorkerHandle) -> None:
        self._send(self._health.drain(worker))

    def give_up(self, worker: WorkerHandle) -> None:
        self._send(self._health.give_up(worker))

    def confirm_exit(self, worker: WorkerHandle) -> None:
        self._sockets.forget(worker.peer.address)
        self._send(self._health.confirm_exit(worker))

    def submit(self, job: Job, samples: Iterable[int]) -> None:
        self._send(self.dispatcher.submit(job, samples))

    def cancel(self, job: Job, samples: Iterable[int]) -> None:
        self._send(self.dispatcher.cancel(job, samples))

    async def until_ready(self) -> None:
        """Wait, for a bounded time, until some worker can serve."""
        limit_s = self.registry.settings.wait_for_worker_s
        deadline_s = time.monotonic() + limit_s
        while not self.registry.ready():
            if time.monotonic() >= deadline_s:
                raise ApiError(f"No worker became ready in {limit_s:g} s.", status=503)
            await asyncio.sleep(protocol.PING_S)

    async def listen(self) -> None:
        await asyncio.gather(self._receive(), self._tick())

    def close(self) -> None:
        self._sockets.close()

    async def _receive(self) -> None:
        inbox = zmq.asyncio.Socket.from_socket(self._sockets.inbox)
        while True:
            posts = self._health.receive(protocol.decode_report(await inbox.recv()))
            # With many workers, a turn of the event loop costs more than a report does.
            with contextlib.suppress(zmq.Again):
                for _ in range(_REPORTS_AT_ONCE - 1):
                    data = self._sockets.inbox.recv(zmq.NOBLOCK)
                    posts += self._health.receive(protocol.decode_report(data))
            self._send(posts)
            # A receive that finds a message does not yield, and the clients must have a turn.
            await asyncio.sleep(0)

    async def _tick(self) -> None:
        while True:
            self._send(self._health.tick())
            await asyncio.sleep(protocol.PING_S)

    def _send(self, posts: list[protocol.Post]) -> None:
        if self.on_busy:
            workers = self.registry.workers.values()
            self.on_busy([pid for worker in workers if worker.is_busy for pid in worker.info.pids])
        for post in posts:
            self._sockets.send(post.peer.address, protocol.encode(post.message))
