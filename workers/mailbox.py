"""A worker's sockets. Sending never blocks, and other threads can wake the one that waits."""

import math
import os
from collections import deque

import zmq

from workers import protocol
from workers.engine.loop import Event


class Mailbox:
    def __init__(self, host: str) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"tcp://{host}:*")
        self.address = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}
        self._local: deque[Event | BaseException] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        self._poller.register(self._bell, zmq.POLLIN)

    def emit(self, event: Event | BaseException) -> None:
        """Pass an event, or an error to raise, to `wait`. Any thread may call this."""
        self._local.append(event)
        os.eventfd_write(self._bell, 1)

    def wait(self, timeout_s: float | None) -> list[Event]:
        timeout_ms = None if timeout_s is None else max(0, math.ceil(timeout_s * 1000))
        if self._bell in dict(self._poller.poll(timeout_ms)):
            os.eventfd_read(self._bell)
        events: list[Event] = []
        while self._local:
            event = self._local.popleft()
            if isinstance(event, BaseException):
                raise event
            events.append(event)
        while self._inbox.poll(0):
            events.append(protocol.decode_for_worker(self._inbox.recv()))
        return events

    def send(self, address: str, message: protocol.ToWorker | protocol.Report) -> None:
        if address not in self._outboxes:
            self._outboxes[address] = self._context.socket(zmq.PUSH)
            self._outboxes[address].connect(address)
        self._outboxes[address].send(protocol.encode(message))

    def forget(self, address: str) -> None:
        if outbox := self._outboxes.pop(address, None):
            outbox.close()

    def close(self) -> None:
        self._context.destroy()
        os.close(self._bell)
