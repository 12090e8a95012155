"""The context worker's half of a handoff: read a prompt for a peer, and send it the state."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from transceiver.messages import Fingerprint, Notice, Progress, Write, Written
from transceiver.sender import Sender
from workers.cache.manager import Cache, Lease
from workers.cache.prefix import Prefix
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.protocol import CallOff, Handoff, Peer, Post, Prefill, Token


@dataclass(slots=True)
class _Job:
    sequence: Sequence
    receiver: Peer
    held: list[Lease] = field(default_factory=list)  # for the writes under way
    tokens: list[Token] = field(default_factory=list)
    drawn_s: float = 0.0


class Outbound:
    def __init__(
        self, sender: Sender, scheduler: Scheduler, cache: Cache, fingerprint: Fingerprint
    ) -> None:
        self.sender = sender
        self._scheduler = scheduler
        self._cache = cache
        self._fingerprint = fingerprint
        self._jobs: dict[str, _Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def accept(self, message: Prefill) -> Sequence:
        request, transfer = message.request, message.grant.transfer
        prefix = Prefix(request.tokens.copy(), self._cache.block_tokens)
        sequence = Sequence(request, prefix, request.samples, outbound=transfer)
        self._jobs[transfer] = _Job(sequence, message.receiver)
        self._scheduler.add(sequence)
        self.sender.open(message.grant)
        if mismatch := self._fingerprint.mismatch(message.grant.fingerprint):
            self.sender.call_off(transfer, mismatch)
        return sequence

    def progress(self, sequence: Sequence, tokens: list[Token], now: float) -> None:
        """A step has computed more of the prompt or, if it drew `tokens`, the last of it."""
        assert sequence.outbound is not None and sequence.lease is not None
        job, lease = self._jobs[sequence.outbound], sequence.lease
        job.tokens, job.drawn_s = tokens, now
        if tokens and all(token.finish for token in tokens):
            self.sender.call_off(sequence.outbound)
        elif sequence.position + 1 < sequence.request.sampling.max_tokens:
            self.sender.offer(
                sequence.outbound, lease.store.lane, lease.tables, lease.computed, bool(tokens), now
            )
            if self.sender.is_writing(sequence.outbound):
                self._cache.hold(lease)
                job.held.append(lease)
        if tokens:
            self._scheduler.end(sequence)

    def written(self, event: Written, now: float) -> None:
        self.sender.written(event, now)
        held = self._jobs[event.transfer].held
        while held and not self.sender.is_writing(event.transfer):
            self._cache.release(held.pop())

    def call_off(self, message: CallOff) -> list[Post]:
        if message.transfer in self._jobs:
            self._stop(message.transfer)
            return []
        # Our last notice is on its way, or else it or the grant was lost.
        return [Post(message.receiver, Handoff(Notice(message.transfer, Progress.BROKEN), []))]

    def lose(self, peer: Peer) -> None:
        for transfer, job in self._jobs.items():
            if job.receiver == peer:
                self._stop(transfer)

    def poll(self, now: float) -> list[Write | Post]:
        """The writes to post, and the notices to pass on."""
        commands: list[Write | Post] = [*self.sender.writes]
        for notice in self.sender.notices:
            last = notice.progress.is_last
            job = self._jobs.pop(notice.transfer) if last else self._jobs[notice.transfer]
            if notice.progress is not Progress.QUEUED:
                self._scheduler.end(job.sequence)
            tokens = [replace(token, transfer_s=now - job.drawn_s) for token in job.tokens if last]
            commands.append(Post(job.receiver, Handoff(notice, tokens)))
        self.sender.writes.clear()
        self.sender.notices.clear()
        return commands

    def _stop(self, transfer: str) -> None:
        self._scheduler.end(self._jobs[transfer].sequence)
        self.sender.call_off(transfer)
