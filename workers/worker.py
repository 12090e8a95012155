"""One process of a worker. Rank 0 runs the engine, and every rank carries out its work."""

import os
import time
import uuid
from collections.abc import Sequence
from typing import NoReturn, cast

from workers.assemble import Allowance, assemble
from workers.engine.loop import Engine, Event, Work
from workers.mailbox import Mailbox
from workers.models.catalog import Model
from workers.parallel.collectives import Collectives
from workers.parallel.place import Place
from workers.parallel.rendezvous import Rendezvous
from workers.parallel.tally import Pong
from workers.protocol import Peer, PeerGone, Ping, Post, RankCard, Report, WorkerInfo, encode
from workers.settings import WorkerSettings
from workers.sockets import Sockets
from workers.vocabulary import Vocabulary


class RankProcess:
    """Make one in each process, pass every `card` to every `load`, then `index`, and `run`."""

    def __init__(self, host: str) -> None:
        self._sockets, self._meeting = Sockets(host), Sockets(host)
        self._mailbox = Mailbox(self._sockets)
        self.card = RankCard(host, os.getpid(), self._sockets.address, self._meeting.address)

    def load(
        self,
        model: Model,
        settings: WorkerSettings,
        allowance: Allowance,
        cards: Sequence[RankCard],
    ) -> WorkerInfo:
        """Only rank 0's answer describes the worker. The others' fingerprints must match it."""
        self._cards = cards
        place = Place(cards.index(self.card), settings, len(model.architecture.sublayers))
        store = Rendezvous(self._meeting, [card.rendezvous for card in cards])
        ranks = Collectives(place, store, self.card.host)
        self._rank = rank = assemble(model, ranks, allowance, self._mailbox.emit)
        peer = Peer(uuid.uuid4().hex, self.card.address, rank.sizes.max_seq_len)
        info = WorkerInfo(peer, rank.fingerprint, tuple(card.pid for card in cards), settings)
        self._engine = None if place.rank else Engine(info, rank.layout, rank.sizes)
        return info

    def index(self, vocabulary: Vocabulary) -> None:
        self._rank.runner.index(vocabulary)

    def run(self, router: str) -> NoReturn:
        """Serve until the process ends. An error in any of its threads is raised here."""
        while True:
            items = self._mailbox.wait()
            if self._engine:
                self._lead(self._engine, cast(list[Event], items), router)
            else:
                self._follow(items)

    def _lead(self, engine: Engine, events: list[Event], router: str) -> None:
        for command in engine.turn(events, time.monotonic()):
            match command:
                case Report():
                    self._sockets.send(router, encode(command))
                case Post(peer, message):
                    # A transfer survives the loss of any message, so this link may heal.
                    self._sockets.send(peer.address, encode(message), reconnect=True)
                case _:
                    for follower in self._cards[1:]:
                        self._sockets.send(follower.address, encode(command))
                    self._carry_out(command)
        for event in events:
            if isinstance(event, PeerGone):
                self._sockets.forget(event.peer.address)

    def _follow(self, items: list[Event | Work]) -> None:
        for item in items:
            if isinstance(item, Work | Ping):
                self._carry_out(item)
            else:
                self._sockets.send(self._cards[0].address, encode(item))

    def _carry_out(self, work: Work | Ping) -> None:
        if isinstance(work, Ping):
            self._mailbox.emit(Pong(work.number))
        else:
            self._rank.submit(work)
