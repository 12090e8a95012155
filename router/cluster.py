"""The dispatcher, joined to the workers' sockets."""

import asyncio
from collections.abc import Iterable

import zmq
import zmq.asyncio

from router.dispatcher import Dispatcher, Job
from router.roster import Member, Roster
from router.settings import RouterSettings
from workers import protocol


class Cluster:
    """Use it from the thread of the event loop that awaits `listen`."""

    def __init__(self, settings: RouterSettings, host: str) -> None:
        self.roster = Roster(settings)
        self._dispatcher = Dispatcher(self.roster)
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"tcp://{host}:*")
        self.address = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}

    def join(self, member: Member) -> None:
        self.roster.join(member)
        outbox = self._outboxes[member.info.peer.incarnation] = self._context.socket(zmq.PUSH)
        outbox.connect(member.info.peer.address)

    def lose(self, member: Member) -> None:
        self._dispatcher.lose(member)
        self._outboxes.pop(member.info.peer.incarnation).close()
        self._flush()

    def submit(self, job: Job) -> None:
        self._dispatcher.submit(job)
        self._flush()

    def cancel(self, job: Job, samples: Iterable[int]) -> None:
        self._dispatcher.cancel(job, samples)
        self._flush()

    async def listen(self) -> None:
        inbox = zmq.asyncio.Socket.from_socket(self._inbox)
        while True:
            self._dispatcher.receive(protocol.decode_report(await inbox.recv()))
            self._flush()
            # A receive that finds a message does not yield, and the clients must have a turn.
            await asyncio.sleep(0)

    def close(self) -> None:
        self._context.destroy()

    def _flush(self) -> None:
        for post in self._dispatcher.posts:
            self._outboxes[post.peer.incarnation].send(protocol.encode(post.message))
        self._dispatcher.posts.clear()
