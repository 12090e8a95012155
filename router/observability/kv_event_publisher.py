"""Publishes KV events over ZeroMQ, in vLLM's frames, and replays those that were missed."""

import asyncio
import itertools
import time
from collections import deque

import zmq
import zmq.asyncio

from router.dispatch.cluster import Cluster
from router.observability.kv_events import KVEvent, KVEventBatch, KVEvents
from router.settings import KVEventSettings
from workers.protocol import PING_S, Report, WorkerInfo, encode

_USUAL_PORT = 5557
_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class KVEventPublisher:
    """Make it before any worker joins the cluster. Raises `ValueError` for a bad endpoint."""

    def __init__(self, settings: KVEventSettings, cluster: Cluster) -> None:
        self._registry = cluster.registry
        self._topic = settings.topic.encode()
        self._events = KVEvents()
        self._numbers = itertools.count()
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps)
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._socket = self._context.socket(zmq.PUB)
        self._socket.sndhwm = settings.hwm
        self._replays = self._context.socket(zmq.ROUTER)
        self._replays.sndhwm = 2 * (settings.buffer_steps + 1)
        try:
            self._open(settings)
        except zmq.ZMQError as error:
            self.close()
            raise ValueError(str(error)) from None
        cluster.on_report = self._note_report

    async def listen(self) -> None:
        replays = zmq.asyncio.Socket.from_socket(self._replays)
        while True:
            if await replays.poll(int(1000 * PING_S)):
                self._replay(await replays.recv_multipart())
                await asyncio.sleep(0)  # A receive that finds a message does not yield.
            self._publish(self._events.of_losses(self._living()))

    def close(self) -> None:
        self._context.destroy()

    def _open(self, settings: KVEventSettings) -> None:
        """As in vLLM, an endpoint that names a host is a subscriber's, and we connect to it."""
        endpoint = settings.endpoint
        if endpoint is None:
            host = self._registry.settings.host.replace("localhost", "127.0.0.1")
            self._socket.ipv6 = ":" in host
            self._socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{_USUAL_PORT}")
        elif "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://"):
            self._socket.ipv6 = "::" in endpoint
            self._socket.bind(endpoint)
        else:
            self._socket.connect(endpoint)
        if settings.replay_endpoint:
            self._replays.ipv6 = "::" in settings.replay_endpoint
            self._replays.bind(settings.replay_endpoint)

    def _living(self) -> dict[str, WorkerInfo]:
        workers = self._registry.workers.values()
        return {worker.peer.incarnation: worker.info for worker in workers if not worker.dead}

    def _note_report(self, report: Report) -> None:
        has_news = report.cached or report.on_disk or report.resets or report.is_snapshot
        if has_news and (info := self._living().get(report.incarnation)):
            self._publish(self._events.of_report(report, info))

    def _publish(self, events: list[KVEvent]) -> None:
        if events:
            number = next(self._numbers)
            batch = encode(KVEventBatch(time.time(), events))
            self._kept.append((number, batch))
            self._socket.send_multipart([self._topic, number.to_bytes(8), batch])

    def _replay(self, request: list[bytes]) -> None:
        """A request is the client's id, an empty frame, and the first number that it wants."""
        if len(request) != 3:
            return
        client, _, first = request
        for number, batch in self._kept:
            if number >= int.from_bytes(first[:8]):
                self._replays.send_multipart([client, b"", self._topic, number.to_bytes(8), batch])
        self._replays.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])
