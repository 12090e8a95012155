"""Runs an agent on its own thread, because posting a write can block for the whole copy."""

import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from transceiver.layout import Layout
from transceiver.messages import Endpoint, Opened, Reopen, Write, Written
from transceiver.nixl import Agent, TransportError
from transceiver.plan import plan

_POLL_S = 0.0005


@dataclass(frozen=True, slots=True)
class _Posted:
    write: Write
    handle: int
    size: int


class Transport:
    """Carries out commands, and calls `emit` from its thread as each ends."""

    def __init__(
        self,
        address: int,
        size: int,
        layout: Layout,
        emit: Callable[[Written | Opened | Exception], None],
    ) -> None:
        self._address, self._size, self._layout, self._emit = address, size, layout, emit
        self._commands: queue.SimpleQueue[Write | Reopen | None] = queue.SimpleQueue()
        self._posted: list[_Posted] = []
        self._agent = self._open()
        self._thread = threading.Thread(target=self._run, name="transfer", daemon=True)
        self._thread.start()

    def submit(self, command: Write | Reopen) -> None:
        self._commands.put(command)

    def close(self) -> None:
        """Once this returns, we no longer touch the arena."""
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._take_command():
                self._posted = [posted for posted in self._posted if not self._reap(posted)]
            self._shut()
        except Exception as error:
            self._emit(error)

    def _take_command(self) -> bool:
        try:
            command = self._commands.get(timeout=_POLL_S if self._posted else None)
        except queue.Empty:
            return True
        match command:
            case Write():
                self._post(command)
            case Reopen():
                self._shut()
                self._agent = self._open()
        return command is not None

    def _open(self) -> Agent:
        name = uuid.uuid4().hex
        agent = Agent(name, self._address, self._size)
        self._emit(Opened(Endpoint(name, agent.metadata(), self._address, self._layout)))
        return agent

    def _shut(self) -> None:
        self._agent.close()
        for posted in self._posted:
            self._emit(Written(posted.write.transfer, 0, "the sender's agent was closed"))
        self._posted = []

    def _post(self, write: Write) -> None:
        target = write.endpoint.layout
        pieces = plan(self._layout, target, write.group, write.sources, write.targets)
        try:
            handle = self._agent.write(write.endpoint, pieces)
        except TransportError as error:
            self._emit(Written(write.transfer, 0, str(error)))
        else:
            self._posted.append(_Posted(write, handle, int(pieces[:, 2].sum())))

    def _reap(self, posted: _Posted) -> bool:
        try:
            if not self._agent.landed(posted.handle):
                return False
            self._emit(Written(posted.write.transfer, posted.size))
        except TransportError as error:
            self._emit(Written(posted.write.transfer, 0, str(error)))
        return True
