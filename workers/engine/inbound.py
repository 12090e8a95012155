"""The generation worker's half of a handoff: grant pages, and decode once the state is in them."""

import itertools
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from transceiver.messages import Endpoint, Fingerprint, Grant
from transceiver.receiver import Receiver, Verdict
from workers.cache.manager import Cache, Lease
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.protocol import CallOff, Handoff, Peer, Post, Prefill, Request, Retry, Token

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Job:
    sequence: Sequence
    sender: Peer
    lease: Lease
    tokens: list[Token] = field(default_factory=list)


class Inbound:
    def __init__(
        self,
        receiver: Receiver,
        scheduler: Scheduler,
        cache: Cache,
        fingerprint: Fingerprint,
        me: Peer,
    ) -> None:
        self.receiver = receiver
        self.failures = 0
        self._scheduler = scheduler
        self._cache = cache
        self._fingerprint = fingerprint
        self._me = me
        self._numbers = itertools.count()
        self._jobs: dict[str, _Job] = {}
        self._unsent: dict[str, list[dict[int, int]]] = {}  # grants that wait for a copy

    def __len__(self) -> int:
        return len(self._jobs)

    def grant(self, endpoints: list[Endpoint], now: float) -> list[Post]:
        """Reserve pages for waiting prompts, in order, and ask their context workers to begin."""
        if not self.receiver.is_open:
            return []
        while (sequence := self._next()) and self._reserve(sequence):
            self._scheduler.waiting.remove(sequence)
        posts = []
        for transfer, pages in list(self._unsent.items()):
            job = self._jobs[transfer]
            # A peer's write waits for nothing, so what these pages held must be saved first.
            if not self._cache.is_copying(job.lease):
                del self._unsent[transfer]
                self.receiver.expect(transfer, job.sender.incarnation, now)
                grant = Grant(
                    transfer, self._fingerprint, endpoints[job.lease.store.lane], tuple(pages)
                )
                posts.append(Post(job.sender, Prefill(_restate(job.sequence), grant, self._me)))
        return posts

    def hear(self, message: Handoff, now: float) -> None:
        if job := self._jobs.get(message.notice.transfer):
            job.tokens = message.tokens
            self.receiver.hear(message.notice, now)

    def call_off(self, transfer: str) -> list[Post]:
        """Give up a transfer whose sequence has ended."""
        if self._unsent.pop(transfer, None) is not None:
            self._cache.release(self._jobs.pop(transfer).lease)
            return []
        self.receiver.abandon(transfer)
        return [self._ask_to_stop(transfer)]

    def tick(self, now: float) -> list[Post]:
        return [self._ask_to_stop(transfer) for transfer in self.receiver.tick(now)]

    def lose(self, peer: Peer) -> list[Retry]:
        """Return to the router whatever has yet to be asked of a peer that does not answer."""
        retries = []
        for sequence in self._scheduler.sequences():
            if sequence.context == peer and sequence.inbound in (None, *self._unsent):
                retries.append(self._retry(sequence))
                if sequence.inbound is not None:
                    self.call_off(sequence.inbound)
        return retries

    def settle(self, tokens: list[Token], retries: list[Retry]) -> list[Post]:
        """Act on what the receiver has concluded, and add to what the router will be told."""
        posts = []
        for outcome in self.receiver.outcomes:
            job = self._jobs[outcome.transfer]
            sequence = job.sequence
            if outcome.verdict is Verdict.FAILED:
                log.warning("request %s: transfer failed: %s", sequence.request.id, outcome.reason)
                self.failures += 1
                posts.append(self._ask_to_stop(outcome.transfer))
                retries.append(self._retry(sequence))
                continue
            del self._jobs[outcome.transfer]
            if not sequence.ended:
                tokens += job.tokens
                if outcome.verdict is Verdict.ARRIVED:
                    self._scheduler.resume(sequence, job.tokens)
                else:
                    # Mostly the tokens have ended their samples, and the router ignores this.
                    retries.append(self._retry(sequence))
            self._cache.release(job.lease)
        self.receiver.outcomes.clear()
        return posts

    def _ask_to_stop(self, transfer: str) -> Post:
        return Post(self._jobs[transfer].sender, CallOff(transfer, self._me))

    def _next(self) -> Sequence | None:
        scheduler = self._scheduler
        if scheduler.starved or not scheduler.waiting:
            return None
        receiving = [len(job.sequence.samples) for job in self._jobs.values()]
        return scheduler.waiting.next_to_receive(scheduler.running, receiving, scheduler.seats)

    def _reserve(self, sequence: Sequence) -> bool:
        reservation = self._cache.reserve_to_receive(sequence.prefix)
        sequence.refused = reservation is None
        if reservation is None:
            return False
        assert sequence.context is not None
        sequence.inbound = f"{self._me.incarnation}/{next(self._numbers)}"
        sequence.lease, self._unsent[sequence.inbound] = reservation
        self._cache.hold(sequence.lease)
        self._jobs[sequence.inbound] = _Job(sequence, sequence.context, sequence.lease)
        return True

    def _retry(self, sequence: Sequence) -> Retry:
        self._scheduler.end(sequence)
        return Retry(sequence.request.id, sequence.samples)


def _restate(sequence: Sequence) -> Request:
    return replace(sequence.request, tokens=sequence.tokens.copy(), samples=sequence.samples)
