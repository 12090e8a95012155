"""One process of a worker. Rank 0 runs the engine, and every rank carries out its work."""

import os
import time
import uuid
from collections.abc import Sequence
from typing import NoReturn, cast

from workers.assemble import assemble
from workers.engine.loop import Engine, Event, Work
from workers.mailbox import Mailbox
from workers.models.catalog import Model
from workers.parallel.collectives import Collectives
from workers.parallel.rendezvous import Rendezvous
from workers.parallel.state import ParallelState
from workers.protocol import Peer, PeerGone, RankContact, WorkerInfo, encode
from workers.settings import RankResources, WorkerSettings
from workers.sockets import Sockets
from workers.vocabulary import Vocabulary


class RankProcess:
    """Make one in each process. Give every `contact` to `load`, then `set_vocabulary` and `run`."""

    def __init__(self, host: str) -> None:
        self._sockets, self._meeting = Sockets(host), Sockets(host)
        self._mailbox = Mailbox(self._sockets)
        self.contact = RankContact(host, os.getpid(), self._sockets.address, self._meeting.address)

    def load(
        self,
        model: Model,
        settings: WorkerSettings,
        resources: RankResources,
        contacts: Sequence[RankContact],
    ) -> WorkerInfo:
        """Only rank 0's answer describes the worker. The others' fingerprints must match it."""
        self._contacts = contacts
        sublayers = len(model.architecture.sublayers)
        parallel = ParallelState(contacts.index(self.contact), settings, sublayers)
        store = Rendezvous(self._meeting, [contact.rendezvous for contact in contacts])
        ranks = Collectives(parallel, store, self.contact.host)
        self._rank = rank = assemble(model, ranks, resources, self._mailbox.emit)
        peer = Peer(uuid.uuid4().hex, self.contact.address, rank.sizes.max_seq_len)
        info = WorkerInfo(peer, rank.fingerprint, tuple(each.pid for each in contacts), settings)
        self._engine = None if parallel.rank else Engine(info, rank.layout, rank.sizes)
        return info

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._rank.runner.set_vocabulary(vocabulary)

    def run(self, router: str) -> NoReturn:
        """Serve until the process ends. An error in any of its threads is raised here."""
        while True:
            items = self._mailbox.wait()
            if self._engine:
                self._lead(self._engine, cast(list[Event], items), router)
            else:
                self._follow(items)

    def _lead(self, engine: Engine, events: list[Event], router: str) -> None:
        turn = engine.turn(events, time.monotonic())
        for work in turn.work:
            for follower in self._contacts[1:]:
                self._sockets.send(follower.address, encode(work))
            self._rank.submit(work)
        for post in turn.posts:
            # A KV transfer survives the loss of any message, so this link may reconnect.
            self._sockets.send(post.peer.address, encode(post.message), reconnect=True)
        if turn.report:
            self._sockets.send(router, encode(turn.report))
        for event in events:
            if isinstance(event, PeerGone):
                self._sockets.forget(event.peer.address)

    def _follow(self, items: list[Event | Work]) -> None:
        for item in items:
            if isinstance(item, Work):
                self._rank.submit(item)
            else:
                self._sockets.send(self._contacts[0].address, encode(item))
