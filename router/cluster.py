"""The dispatcher and the watch, joined to the workers' sockets and a clock."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import zmq.asyncio

from router.dispatcher import Dispatcher, Job
from router.errors import ApiError
from router.roster import Member, Roster
from router.settings import RouterSettings
from router.watch import Watch
from workers import protocol
from workers.sockets import Sockets

_REPORTS_AT_ONCE = 16


class Cluster:
    """Use it from the thread of the event loop that awaits `listen`."""

    def __init__(self, settings: RouterSettings, host: str) -> None:
        self.roster = Roster(settings)
        self._dispatcher = Dispatcher(self.roster)
        self._watch = Watch(self._dispatcher)
        self._sockets = Sockets(host)
        self.address = self._sockets.address
        # Is told the processes that have something to compute, before they are.
        self.on_busy: Callable[[list[int]], None] | None = None

    @property
    def recoveries(self) -> int:
        return self._dispatcher.recoveries

    def join(self, member: Member) -> None:
        self._watch.join(member)
        self._flush()

    def drain(self, member: Member) -> None:
        self._watch.drain(member)
        self._flush()

    def give_up(self, member: Member) -> None:
        self._watch.give_up(member)
        self._flush()

    def bury(self, member: Member) -> None:
        self._watch.bury(member)
        self._sockets.forget(member.peer.address)
        self._flush()

    def submit(self, job: Job, samples: Iterable[int]) -> None:
        self._dispatcher.submit(job, samples)
        self._flush()

    def cancel(self, job: Job, samples: Iterable[int]) -> None:
        self._dispatcher.cancel(job, samples)
        self._flush()

    async def until_ready(self) -> None:
        """Wait, for a bounded time, until some worker can serve."""
        limit_s = self.roster.settings.wait_for_worker_s
        deadline_s = time.monotonic() + limit_s
        while not self.roster.ready():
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
            self._watch.receive(protocol.decode_report(await inbox.recv()))
            # With many workers, a turn of the event loop costs more than a report does.
            with contextlib.suppress(zmq.Again):
                for _ in range(_REPORTS_AT_ONCE - 1):
                    data = self._sockets.inbox.recv(zmq.NOBLOCK)
                    self._watch.receive(protocol.decode_report(data))
            self._flush()
            # A receive that finds a message does not yield, and the clients must have a turn.
            await asyncio.sleep(0)

    async def _tick(self) -> None:
        while True:
            self._watch.tick()
            self._flush()
            await asyncio.sleep(protocol.PING_S)

    def _flush(self) -> None:
        if self.on_busy:
            members = self.roster.members.values()
            self.on_busy([pid for member in members if member.is_busy for pid in member.info.pids])
        for post in self._dispatcher.posts:
            self._sockets.send(post.peer.address, protocol.encode(post.message))
        self._dispatcher.posts.clear()
