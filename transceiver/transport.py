"""Runs an agent on its own thread, because posting a write can block for the whole copy."""

import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from transceiver.layout import Layout
from transceiver.messages import Opened, Port, Reopen, Write, Written
from transceiver.nixl import Agent, TransportError
from transceiver.plan import plan

_POLL_S = 0.0005
_IDLE_POLL_S = 0.002  # of an agent that has no thread of its own


@dataclass(slots=True)
class _Posted:
    write: Write
    handles: dict[int, int] = field(default_factory=dict)  # with the bytes of each
    sent_bytes: int = 0
    error: str = ""


class Transport:
    """Carries out commands, and calls `emit` from its thread as each ends."""

    def __init__(
        self,
        address: int,
        size: int,
        layout: Layout,
        lane: int,
        emit: Callable[[Written | Opened | Exception], None],
        enter_gpu: Callable[[], None] | None = None,
    ) -> None:
        """If the arena is on a GPU, `enter_gpu` gives the calling thread its CUDA context."""
        self._address, self._size, self._layout, self._emit = address, size, layout, emit
        self._lane, self._enter_gpu = lane, enter_gpu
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
            if self._enter_gpu:
                self._enter_gpu()
            while self._take_command():
                if self._enter_gpu:
                    self._agent.progress()
                self._posted = [posted for posted in self._posted if not self._reap(posted)]
            self._shut()
        except Exception as error:
            self._emit(error)

    def _take_command(self) -> bool:
        idle_s = _IDLE_POLL_S if self._enter_gpu else None
        try:
            command = self._commands.get(timeout=_POLL_S if self._posted else idle_s)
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
        agent = Agent(name, self._address, self._size, on_gpu=bool(self._enter_gpu))
        self._emit(Opened(self._lane, Port(name, agent.metadata(), self._address, self._layout)))
        return agent

    def _shut(self) -> None:
        self._agent.close()
        for posted in self._posted:
            posted.handles, posted.error = {}, "the sender's agent was closed"
            self._reap(posted)
        self._posted = []

    def _post(self, write: Write) -> None:
        posted = _Posted(write)
        self._posted.append(posted)
        for port in write.endpoint if write.lane == self._lane else ():
            pieces = plan(self._layout, port.layout, write.group, write.sources, write.targets)
            try:
                if len(pieces):
                    posted.handles[self._agent.write(port, pieces)] = int(pieces[:, 2].sum())
            except TransportError as error:
                posted.error = str(error)

    def _reap(self, posted: _Posted) -> bool:
        """Report a write if all its parts have ended, well or badly."""
        for handle in list(posted.handles):
            try:
                if self._agent.landed(handle):
                    posted.sent_bytes += posted.handles.pop(handle)
            except TransportError as error:
                del posted.handles[handle]
                posted.error = str(error)
        if not posted.handles:
            write = posted.write
            self._emit(Written(write.number, write.transfer, posted.sent_bytes, posted.error))
        return not posted.handles
