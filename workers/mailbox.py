"""Where a rank waits: for messages, and for its own threads."""

import math
import os
from collections import deque

import msgspec
import zmq

from workers.engine.loop import Event, Work
from workers.sockets import Sockets
from workers.steps import array_from_wire

_decode = msgspec.msgpack.Decoder(Event | Work, dec_hook=array_from_wire).decode


class Mailbox:
    def __init__(self, sockets: Sockets) -> None:
        self._inbox = sockets.inbox
        self._local: deque[Event | BaseException] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        self._poller.register(self._bell, zmq.POLLIN)

    def emit(self, event: Event | BaseException) -> None:
        """Pass an event, or an error to raise, to `wait`. Any thread may call this."""
        self._local.append(event)
        os.eventfd_write(self._bell, 1)

    def wait(self, timeout_s: float | None = None) -> list[Event | Work]:
        ready = dict(self._poller.poll(None if timeout_s is None else math.ceil(1e3 * timeout_s)))
        if self._bell in ready:
            os.eventfd_read(self._bell)
        items: list[Event | Work] = []
        while self._local:
            event = self._local.popleft()
            if isinstance(event, BaseException):
                raise event
            items.append(event)
        while self._inbox in ready and self._inbox.poll(0):
            items.append(_decode(self._inbox.recv()))
        return items
