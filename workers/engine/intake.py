"""Takes requests in from routers and peers, and drops those that no one wants any more."""

import logging
from collections.abc import Callable, Iterator

from workers.engine.kv_receiver import KVReceiver
from workers.engine.kv_sender import KVSender
from workers.engine.outbox import Command
from workers.engine.request_check import check_request
from workers.protocol import (
    NO_TOKEN,
    Cancel,
    Finish,
    Peer,
    Prefill,
    Request,
    Retry,
    Sharing,
    Submit,
    Token,
)
from workers.scheduler.loading import PrefixLoader
from workers.scheduler.scheduler import Scheduler
from workers.scheduler.sequence import Sequence, SequenceStatus

log = logging.getLogger(__name__)


class Intake:
    def __init__(
        self,
        scheduler: Scheduler,
        sender: KVSender,
        receiver: KVReceiver,
        loader: PrefixLoader,
        max_seq_len: int,
        vocabulary: int,
    ) -> None:
        self.exited_peers: set[Peer] = set()
        self._scheduler = scheduler
        self._requests = scheduler.requests
        self._rule_book = scheduler.rule_book
        self._sender = sender
        self._receiver = receiver
        self._loader = loader
        self._max_seq_len = max_seq_len
        self._vocabulary = vocabulary

    def submit(self, message: Submit, now: float) -> Iterator[Command]:
        request = message.request
        prefiller = message.prefiller
        if prefiller and prefiller in self.exited_peers:
            # The router has yet to hear of that. Nothing would ever free blocks granted now.
            yield Retry(request.id, request.samples, prefiller.incarnation)
            return
        if self._rule_book.lacks(request):
            yield Retry(request.id, request.samples)
            return
        yield from self._rule_book.add(request)
        request = self._rule_book.with_kept_rules(request)
        if self._can_run(request):
            sequence = self._scheduler.submit(request, prefiller)
            sequence.burst_ends_s = now + message.burst_s
            self._share(sequence, message.sharing, now)
        else:
            yield from _faults(request)

    def prefill(self, message: Prefill, now: float) -> Iterator[Command]:
        """If this worker refuses, the decoder does the prefill itself."""
        if message.receiver in self.exited_peers:
            return  # The message was on its way, and no one is left to call the transfer off.
        if self._rule_book.lacks(message.request):
            yield from self._sender.refuse(message, "the request's rules did not arrive")
            return
        yield from self._rule_book.add(message.request)
        request = self._rule_book.with_kept_rules(message.request)
        if not self._can_run(request):
            yield from self._sender.refuse(message, "the context worker cannot run the request")
            return
        sequence = self._scheduler.submit(request, outbound=message.grant.transfer)
        yield from self._sender.accept(message, sequence)
        self._share(sequence, message.sharing, now)

    def cancel(self, message: Cancel, now: float) -> Iterator[Command]:
        for sequence in self._requests.find(message.request):
            sequence.samples = tuple(s for s in sequence.samples if s not in message.samples)
            if sequence.samples:
                continue
            if sequence.status is SequenceStatus.RECEIVING:
                yield from self._receiver.cancel(sequence, now)
            else:
                self._requests.end(sequence)

    def fail(self, sequence: Sequence, why: Finish = Finish.FAULT) -> Iterator[Command]:
        """End a sequence that cannot be prefilled. If it is a peer's, that one then tries too."""
        if sequence.outbound is None:
            self._requests.end(sequence)
            yield from _faults(sequence.request, why)
        else:
            yield from self._sender.stop(sequence.outbound)

    def fail_for_adapter(self, sequence: Sequence, now: float) -> Iterator[Command]:
        """Its KV transfer may have begun while the ranks were reading the adapter."""
        if sequence.status is SequenceStatus.RECEIVING:
            yield from self._receiver.cancel(sequence, now)
        yield from self.fail(sequence, Finish.NO_ADAPTER)

    def drop_orphans(self, is_lost: Callable[[str], bool], now: float) -> Iterator[Command]:
        """Drop the requests of lost routers. One that was only frozen finds retries as it wakes."""
        for sequence in self._requests.to_decode():
            if is_lost(sequence.router) and not sequence.is_finished:
                yield Retry(sequence.request.id, sequence.samples)
                yield from self.cancel(Cancel(sequence.request.id, sequence.samples), now)

    def forget_idle_rules(self) -> Iterator[Command]:
        if not self._rule_book:
            return
        sequences = [*self._requests.to_decode(), *self._scheduler.running, *self._requests.waiting]
        for step in self._requests.in_flight:
            sequences += step.sequences
        yield from self._rule_book.tick({each.request.sampling.rules.key for each in sequences})

    def _share(self, sequence: Sequence, sharing: Sharing, now: float) -> None:
        sequence.sharing = sharing
        if sequence.prefiller is None and not sequence.is_finished:
            holders = [each for each in sharing.holders if each.peer not in self.exited_peers]
            self._loader.add(sequence, holders, now)

    def _can_run(self, request: Request) -> bool:
        try:
            check_request(request, self._max_seq_len, self._vocabulary)
            self._scheduler.images.check(request)
            self._scheduler.adapters.check(request.adapter)
        except ValueError as error:
            log.error("request %s cannot be run: %s", request.id, error)
            return False
        return True


def _faults(request: Request, why: Finish = Finish.FAULT) -> list[Token]:
    return [Token(request.id, sample, 0, NO_TOKEN, why) for sample in request.samples]
