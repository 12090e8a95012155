"""Where the ranks of a worker find each other's collective sockets.

torch's own store listens on every interface, lets anyone in, and looks up names in the DNS.
"""

import threading
from collections.abc import Sequence

import msgspec
from torch._C._distributed_c10d import Store

from workers.sockets import Sockets

_POLL_MS = 50


class Rendezvous(Store):
    """Every rank has a copy of every entry. A wait for a dead rank ends when we are killed too."""

    def __init__(self, sockets: Sockets, addresses: Sequence[str]) -> None:
        super().__init__()
        self._sockets = sockets
        self._addresses = addresses
        self._entries: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        entry = msgspec.msgpack.encode((key, value.encode() if isinstance(value, str) else value))
        with self._lock:
            for address in self._addresses:
                self._sockets.send(address, entry)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        while not self._entries.keys() >= {*keys}:
            self._read(_POLL_MS)

    def check(self, keys: list[str]) -> bool:
        self._read(0)
        return self._entries.keys() >= {*keys}

    def _read(self, timeout_ms: int) -> None:
        with self._lock:
            if self._sockets.inbox.poll(timeout_ms):
                key, value = msgspec.msgpack.decode(self._sockets.inbox.recv())
                self._entries[key] = value
