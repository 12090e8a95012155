"""The generation worker's half of a KV transfer: grant blocks, and decode once they are filled."""

import itertools
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from transceiver.messages import Endpoint, Grant, Reopen
from transceiver.receiver import Outcomes, Receiver, Verdict
from workers import protocol
from workers.cache.manager import EmptyPages, KVCacheManager, Lease
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence, SequenceStatus
from workers.protocol import Peer, Post, Prefill, Request, Retry, Token, TransferStatus, WorkerInfo

log = logging.getLogger(__name__)

_Commands = list[Post | Reopen | Retry | list[Token]]


class UnsafeCacheError(Exception):
    """Ends the worker. Its replacement has memory that no earlier peer can write to."""


@dataclass(slots=True)
class _Transfer:
    sequence: Sequence
    sender: Peer
    lease: Lease
    ungranted: EmptyPages | None  # until the grant has been sent
    tokens: list[Token] = field(default_factory=list)


class KVReceiver:
    def __init__(
        self, receiver: Receiver, scheduler: Scheduler, cache: KVCacheManager, info: WorkerInfo
    ) -> None:
        self.failures = 0
        self._receiver, self._scheduler, self._cache, self._info = receiver, scheduler, cache, info
        self._numbers = itertools.count()
        self._transfers: dict[str, _Transfer] = {}
        self._slotless: list[str] = []

    def __len__(self) -> int:
        return len(self._transfers)

    def grant(self, endpoints: list[Endpoint], now: float) -> list[Post]:
        """Reserve blocks for waiting prompts, in order, and ask their context workers to begin."""
        if not self._receiver.is_open:
            return []
        while (sequence := self._next()) and self._reserve(sequence):
            pass
        posts = []
        for name, transfer in self._transfers.items():
            # A remote write waits for no local copy, so grant pages only once they are offloaded.
            if transfer.ungranted is not None and not self._cache.is_copying(transfer.lease):
                sequence, endpoint = transfer.sequence, endpoints[transfer.lease.store.dp_rank]
                grant = Grant(name, self._info.fingerprint, endpoint, tuple(transfer.ungranted))
                request = replace(sequence.request, samples=sequence.samples)
                if self._has_rules(transfer.sender, request):
                    request = request.without_rules()
                posts.append(Post(transfer.sender, Prefill(request, grant, self._info.peer)))
                transfer.ungranted = None
                self._receiver.expect(name, transfer.sender.incarnation, now)
        return posts

    def receive(self, message: TransferStatus, now: float) -> _Commands:
        if transfer := self._transfers.get(message.notice.transfer):
            transfer.tokens = message.tokens
        return self.settle(self._receiver.receive(message.notice, now))

    def abort(self, sequence: Sequence) -> list[Post]:
        """Give up the transfer of a sequence that is being cancelled."""
        name = next(name for name, each in self._transfers.items() if each.sequence is sequence)
        if self._transfers[name].ungranted is not None:
            self._cache.release(self._transfers.pop(name).lease)
            return []
        self._receiver.abandon(name)
        return [self._ask_to_stop(name)]

    def tick(self, now: float) -> _Commands:
        reminders = [self._ask_to_stop(name) for name in self._receiver.quarantined()]
        return [*reminders, *self.settle(self._receiver.tick(now))]

    def check_cannot_write(self, gone: protocol.PeerGone) -> None:
        """A sender that only froze may wake, and finish a direct copy that nothing can revoke."""
        shares_a_machine = not gone.may_wake_on.isdisjoint(self._info.machines)
        is_on_fabric = bool(gone.may_wake_on) and self._info.settings.fabric_memory
        if (shares_a_machine or is_on_fabric) and self._receiver.has_granted(gone.peer.incarnation):
            raise UnsafeCacheError(
                "a context worker was lost during a KV transfer, and may yet write to this "
                "worker's KV cache, so this worker must be replaced too"
            )

    def lose(self, peer: Peer, has_exited: bool) -> _Commands:
        """Return to the router every request that waits for this peer's prefill."""
        commands = self.settle(self._receiver.lose(peer.incarnation, has_exited))
        for sequence in self._scheduler.sequences():
            if sequence.prefiller == peer:  # It has not been granted yet.
                if sequence.status is SequenceStatus.RECEIVING:
                    commands += self.abort(sequence)
                commands.append(self._retry(sequence))
        # The router may get these before it has heard of the loss itself.
        return [
            replace(each, lost_peer=peer.incarnation) if isinstance(each, Retry) else each
            for each in commands
        ]

    def settle(self, outcomes: Outcomes) -> _Commands:
        commands: _Commands = []
        for outcome in outcomes:
            if isinstance(outcome, Reopen):
                commands.append(outcome)
            elif outcome.verdict is Verdict.FAILED:
                sequence = self._transfers[outcome.transfer].sequence
                log.warning("request %s: transfer failed: %s", sequence.request.id, outcome.reason)
                self.failures += 1
                commands += [self._ask_to_stop(outcome.transfer), self._retry(sequence)]
            else:
                transfer = self._transfers.pop(outcome.transfer)
                if not transfer.sequence.is_finished:
                    # A token that ends its sample goes out at once. Others wait for their step.
                    commands.append([token for token in transfer.tokens if token.finish])
                    if outcome.verdict is Verdict.ARRIVED:
                        self._scheduler.resume(transfer.sequence, transfer.tokens)
                        if len(self._scheduler.running) == self._scheduler.batch_slots:
                            self._slotless.append(transfer.sequence.request.id)
                    else:  # The sender stopped early. If all samples ended, this retry is ignored.
                        commands.append(self._retry(transfer.sequence))
                self._cache.release(transfer.lease)
        return commands

    def take_slotless(self) -> list[str]:
        """The requests whose KV cache has arrived to a full batch, since the last call."""
        slotless = self._slotless
        self._slotless = []
        return slotless

    def _has_rules(self, sender: Peer, request: Request) -> bool:
        """Whether the sender has these rules, from another prompt that it is prefilling for us."""
        return bool(request.sampling.rules.key) and any(
            each.sender == sender
            and each.ungranted is None
            and not each.sequence.is_finished
            and request.shares_rules_with(each.sequence.request)
            for each in self._transfers.values()
        )

    def _ask_to_stop(self, name: str) -> Post:
        return Post(self._transfers[name].sender, protocol.AbortTransfer(name, self._info.peer))

    def _next(self) -> Sequence | None:
        scheduler = self._scheduler
        if scheduler.starved or not scheduler.waiting:
            return None
        receiving = [len(transfer.sequence.samples) for transfer in self._transfers.values()]
        running, batch_slots = scheduler.running, scheduler.batch_slots
        return scheduler.waiting.next_to_receive(running, receiving, batch_slots)

    def _reserve(self, sequence: Sequence) -> bool:
        if (reservation := self._cache.reserve_to_receive(sequence.prefix)) is None:
            sequence.become(SequenceStatus.BLOCKED)
            return False
        assert sequence.prefiller is not None
        sequence.lease, pages = reservation
        self._scheduler.move(sequence, SequenceStatus.RECEIVING)
        self._cache.hold(sequence.lease)
        name = f"{self._info.peer.incarnation}/{next(self._numbers)}"
        self._transfers[name] = _Transfer(sequence, sequence.prefiller, sequence.lease, pages)
        return True

    def _retry(self, sequence: Sequence) -> Retry:
        self._scheduler.end(sequence)
        return Retry(sequence.request.id, sequence.samples)
