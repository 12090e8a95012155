"""A worker's process: the engine, joined to sockets and a clock."""

import os
import time
import uuid

from torch._C._distributed_c10d import HashStore

from workers.assemble import Allowance, assemble
from workers.engine.loop import Engine
from workers.mailbox import Mailbox
from workers.models.catalog import Model
from workers.parallel.collectives import Collectives
from workers.parallel.place import Place
from workers.protocol import Peer, PeerGone, Post, Report, WorkerInfo
from workers.settings import WorkerSettings


class Worker:
    def __init__(
        self, model: Model, settings: WorkerSettings, allowance: Allowance, host: str
    ) -> None:
        self._mailbox = mailbox = Mailbox(host)
        ranks = Collectives(
            Place(0, settings, len(model.architecture.sublayers)), HashStore(), host
        )
        self._replica = rank = assemble(model, ranks, allowance, mailbox.emit)
        peer = Peer(uuid.uuid4().hex, mailbox.address, rank.sizes.max_seq_len)
        self.info = WorkerInfo(peer, rank.fingerprint, (os.getpid(),))
        self._engine = Engine(self.info, rank.layout, rank.sizes, settings)

    def run(self, router: str) -> None:
        """Serve until the process ends. An error anywhere in the worker is raised here."""
        engine, mailbox = self._engine, self._mailbox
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
