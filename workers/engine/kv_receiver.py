"""The generation worker's half of a KV transfer: a split request waits for blocks, then decodes."""

from collections.abc import Iterator

from msgspec.structs import replace

from transceiver.messages import Endpoint, Progress
from workers.engine.burst import Burst
from workers.engine.outbox import Command
from workers.kv.inbound import Effects, Ended, Inbound, InboundEnd
from workers.protocol import Peer, Post, Retry, TransferStatus
from workers.scheduler.loading import PrefixLoader
from workers.scheduler.scheduler import Scheduler
from workers.scheduler.sequence import Sequence


class KVReceiver:
    """It joins the scheduler, which knows the sequences, to `Inbound`, which knows the pages.

    News of a transfer that is a fetch goes to the loader.
    """

    def __init__(self, inbound: Inbound, scheduler: Scheduler, loader: PrefixLoader) -> None:
        self._loader = loader
        self._inbound = inbound
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._sequences: dict[str, Sequence] = {}  # by transfer, until its pages are safe
        self._burst = Burst(scheduler)
        self._requeued: list[str] = []

    def __len__(self) -> int:
        return len(self._sequences) + len(self._burst.arrived)

    def grant(self, endpoints: list[Endpoint], now: float) -> list[Post]:
        """Reserve blocks for waiting prompts, in order, and ask their context workers to begin."""
        if not self._inbound.receiver.is_open:
            return []
        while sequence := self._scheduler.next_to_receive(self._with_blocks()):
            connector = self._inbound.new_connector()
            lease = self._scheduler.admission.reserve_from(connector, sequence)
            if lease is None:
                break
            assert sequence.prefiller is not None
            request = replace(sequence.request, samples=sequence.samples)
            sharing = sequence.sharing
            if sharing.is_spare_on_decoder:
                full_blocks = len(sequence.tokens) // sequence.prefix.block_tokens
                lease.spare = range(connector.first_place, full_blocks)
            name = self._inbound.open(request, sequence.prefiller, lease, connector, sharing)
            self._sequences[name] = sequence
        return self._inbound.grant(endpoints, now)

    def receive(self, message: TransferStatus, now: float) -> list[Command]:
        if message.notice.progress is Progress.SENDING:
            self._loader.note_progress(message.notice.transfer, now)
        return self.apply(self._inbound.receive(message, now), now)

    def cancel(self, sequence: Sequence, now: float) -> list[Command]:
        """End a sequence that is receiving, and call its transfer off."""
        self._requests.end(sequence)
        if sequence in self._burst.arrived:
            del self._burst.arrived[sequence]
            return []
        name = next(name for name, each in self._sequences.items() if each is sequence)
        return self.apply(self._inbound.abort(name), now)

    def lose(self, peer: Peer, has_exited: bool, now: float) -> list[Command]:
        """Return to the router every request that waits for this peer's prefill."""
        commands = self.apply(self._inbound.lose(peer, has_exited), now)
        self._loader.lose(peer, list(self._requests.waiting))
        for sequence in list(self._requests.waiting):
            if sequence.prefiller == peer:
                commands.append(self._retry(sequence))
        # The router may get these before it has heard of the loss itself.
        return [
            replace(each, lost_peer=peer.incarnation) if isinstance(each, Retry) else each
            for each in commands
        ]

    def apply(self, effects: Effects, now: float) -> list[Command]:
        """Resume or give back the sequences whose transfers have ended, and pass the rest on."""
        commands: list[Command] = []
        for effect in effects:
            if not isinstance(effect, Ended):
                commands.append(effect)
            elif effect.transfer in self._sequences:
                commands += self._end(effect, now)
            else:
                self._loader.end_fetch(effect, now)
        return commands

    def resume_burst(self, now: float) -> None:
        for sequence, tokens in self._burst.take_due(self._sequences.values(), now).items():
            self._requests.resume(sequence, tokens)

    def take_requeued(self) -> list[str]:
        """The requests whose KV cache has arrived since the last call, and that must wait."""
        requeued = self._requeued
        self._requeued = []
        return requeued

    def _with_blocks(self) -> Iterator[Sequence]:
        yield from self._sequences.values()
        yield from self._burst.arrived

    def _end(self, ended: Ended, now: float) -> list[Command]:
        sequence = self._sequences[ended.transfer]
        if ended.ending is not InboundEnd.FAILED:
            del self._sequences[ended.transfer]
        if sequence.is_finished:
            return []
        # A token that ends its sample goes out at once. Others wait for their step.
        commands: list[Command] = [token for token in ended.tokens if token.finish]
        if ended.ending is not InboundEnd.ARRIVED:
            commands.append(self._retry(sequence))  # The router ignores samples that have ended.
        elif now < sequence.burst_ends_s:
            self._burst.arrived[sequence] = ended.tokens
            self._requeued.append(sequence.request.id)
        else:
            self._requests.resume(sequence, ended.tokens)
            if self._scheduler.table.is_full:
                self._requeued.append(sequence.request.id)
        return commands

    def _retry(self, sequence: Sequence) -> Retry:
        self._requests.end(sequence)
        return Retry(sequence.request.id, sequence.samples)
