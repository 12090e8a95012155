"""A worker's process: the engine, joined to sockets and a clock."""

import time

from workers.assemble import Allowance, assemble
from workers.mailbox import Mailbox
from workers.models.catalog import Model
from workers.protocol import PeerGone, Post, Report
from workers.settings import WorkerSettings


class Worker:
    def __init__(
        self, model: Model, settings: WorkerSettings, allowance: Allowance, host: str
    ) -> None:
        self._mailbox = mailbox = Mailbox(host)
        self._replica = assemble(model, settings, allowance, mailbox.address, mailbox.emit)
        self.info = self._replica.engine.info

    def run(self, router: str) -> None:
        """Serve until the process ends. An error anywhere in the worker is raised here."""
        engine, mailbox = self._replica.engine, self._mailbox
        try:
            while True:
                deadline = engine.next_deadline()
                events = mailbox.wait(None if deadline is None else deadline - time.monotonic())
                for command in engine.turn(events, time.monotonic()):
                    match command:
                        case Report():
                            mailbox.send(router, command)
                        case Post(peer, message):
                            mailbox.send(peer.address, message)
                        case _:
                            self._replica.submit(command)
                for event in events:
                    if isinstance(event, PeerGone):
                        mailbox.forget(event.peer.address)
        finally:
            self._replica.close()
            mailbox.close()
