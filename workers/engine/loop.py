"""The one engine loop. Events and the time go in, commands come out, and nothing blocks.

A role is only what a worker is asked to do: the same loop prefills for peers, decodes
what peers have prefilled, and does both itself.
"""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from transceiver.layout import Layout
from transceiver.messages import Notice, Opened, Reopen, Unmap, Write, Written
from transceiver.receiver import Receiver
from transceiver.sender import Sender
from workers import protocol
from workers.cache.copies import Copied, Copy
from workers.cache.manager import KVCacheManager
from workers.cache.sizing import Sizes
from workers.engine.kv_receiver import KVReceiver
from workers.engine.kv_sender import KVSender
from workers.engine.request_check import check_request
from workers.engine.routers import News, Routers
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import SequenceStatus, Step
from workers.engine.steps import BandsComputed, Compile, Compiled, Forward, Release, Sample, Sampled
from workers.parallel.acks import Pong, RankAcks, Tick
from workers.protocol import (
    NO_TOKEN,
    PING_S,
    Finish,
    Post,
    Report,
    Request,
    Retry,
    Status,
    Token,
    WorkerInfo,
)
from workers.settings import TransferMode

log = logging.getLogger(__name__)

RankEvent = Sampled | BandsComputed | Copied | Compiled | Written | Opened | Pong
Event = protocol.ToWorker | RankEvent | Tick
Work = Forward | Sample | Copy | Compile | Release | Write | Reopen | Unmap | Tick
_Command = Work | Post | Retry | list[Token]

# A large model can take minutes over a step on a CPU. After this long, it has hung.
_LONGEST_STEP_S = 600


@dataclass(frozen=True, slots=True)
class Turn:
    work: list[Work]  # for every rank, in order
    posts: list[Post]  # for other workers
    reports: list[tuple[str, Report]]  # each with its router's address
    gone: list[str]  # addresses that nothing is sent to any more


class Engine:
    def __init__(
        self, info: WorkerInfo, layout: Layout, sizes: Sizes, vocabulary: int = 2**31
    ) -> None:
        """`vocabulary` is the model's number of tokens. A simulated model takes any token."""
        self.info, settings = info, info.settings
        self._vocabulary = vocabulary
        self.cache = cache = KVCacheManager(layout, sizes, settings)
        self.scheduler = scheduler = Scheduler(cache, settings)
        self._overlaps_transfers = settings.transfer_mode is TransferMode.ASYNC
        self._sender = Sender(layout, self._overlaps_transfers, settings.transfer_timeout_s)
        # A sender's heartbeats go out only at ticks, so the receiver allows for a few of those.
        self.receiver = Receiver(settings.transfer_timeout_s + 4 * PING_S)
        self._kv_sender = KVSender(self._sender, scheduler, cache, info.fingerprint)
        self._kv_receiver = KVReceiver(self.receiver, scheduler, cache, info)
        self._acks = RankAcks(settings.ranks, settings.dp_size)
        self._depth = settings.pipeline_parallel + settings.overlap
        # In a pipeline, a token is sampled on the last stage and needed on the first.
        self._runs_ahead = settings.pipeline_parallel == 1
        self._in_flight: deque[Step] = deque()
        self._routers, self._gone = Routers(info.peer.incarnation, scheduler, cache), list[str]()
        self._exited: set[protocol.Peer] = set()
        self._pong = False
        self._unreached: list[str] = []
        self._step_began_s = 0.0  # when the oldest step in flight got the device

    def turn(self, events: list[Event], now: float) -> Turn:
        commands = [command for event in events for command in self._handle(event, now)]
        steps = self._launch_steps(commands, now)
        commands += self._kv_receiver.grant(self._acks.endpoints, now)
        commands += self.cache.copies.flush()
        tokens = [token for each in commands if isinstance(each, list) for token in each]
        others = [each for each in commands if not isinstance(each, list)]
        retries = [each for each in others if isinstance(each, Retry)]
        prefilling = [name for step in steps for name in step.prefilling]
        work = [each for each in others if not isinstance(each, Post | Retry)]
        posts = [each for each in others if isinstance(each, Post)]
        if self._pong or self._unreached:
            self._unreached = self.receiver.unreached(now)
        news = News(tokens, retries, prefilling, self._pong, self._unreached)
        news.slotless = self._kv_receiver.take_slotless()
        gone, self._gone, self._pong = self._gone, [], False
        return Turn(work, posts, self._routers.report(self.status(), news, now), gone)

    def status(self) -> Status:
        costs, speculator = self.scheduler.costs, self.scheduler.speculator
        blocks_total, blocks_in_use = self.cache.count(recurrent=False)
        return Status(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            blocks_total=blocks_total,
            blocks_in_use=blocks_in_use,
            free_tokens=self.cache.free_tokens(),
            slots_in_use=self.cache.count(recurrent=True)[1],
            transfers_in_flight=len(self._kv_sender) + len(self._kv_receiver),
            transfers_failed=self._kv_receiver.failures,
            bytes_sent=self._sender.sent_bytes,
            bytes_received=self.receiver.received_bytes,
            tokens_computed=self.scheduler.tokens_computed,
            preemptions=self.scheduler.preemptions,
            draft_tokens=speculator.draft_tokens if speculator else 0,
            accepted_tokens=speculator.accepted_tokens if speculator else 0,
            decode_step_s=costs.decode_step_s,
            prefill_token_s=costs.prefill_token_s,
            itl_goal_s=costs.itl_goal_s,
            step_cost=costs.cost,
            running_tokens=sum(len(sequence.tokens) for sequence in self.scheduler.running),
        )

    def _handle(self, event: Event, now: float) -> Iterator[_Command]:
        match event:
            case Sampled():
                yield from self._finish_step(event, now)
            case BandsComputed():
                yield from self._kv_sender.send_bands(event, self._in_flight, now)
            case protocol.Submit(request, prefiller) if prefiller in self._exited:
                # The router has yet to hear of it. Nothing would ever free blocks granted now.
                yield Retry(
                    request.id, request.samples, prefiller.incarnation if prefiller else None
                )
            case protocol.Submit():
                yield from self._submit(event)
            case protocol.Prefill():
                yield from self._prefill(event)
            case Compiled(number) if self._acks.completes(event):
                self.scheduler.rule_book.finish_compile(number)
            case protocol.Cancel():
                yield from self._cancel(event)
            case protocol.AbortTransfer():
                yield from self._kv_sender.abort(event)
            case Written() if whole := self._acks.written(event):
                yield from self._kv_sender.written(whole, now)
            case protocol.TransferStatus():
                yield from self._kv_receiver.receive(event, now)
            case Copied() if self._acks.completes(event):
                self.cache.copies.finish(event)
            case Opened() if self._acks.opened(event):
                yield from self._kv_receiver.settle(self.receiver.opened())
            case protocol.Ping():
                self._routers.hear(event)
            case protocol.RouterGone(router):
                self._gone += filter(None, [self._routers.forget(router)])
                yield from self._drop_orphans()
            case Tick():
                yield event
                self._routers.tick()
                yield from self._drop_orphans()
                yield from self._check_deadlines(now)
                yield from self._forget_idle_rules()
            case Pong() if self._acks.completes(event):
                self._pong = not self._in_flight or now < self._step_began_s + _LONGEST_STEP_S
            case protocol.PeerSilent(peer) | protocol.PeerGone(peer):
                if isinstance(event, protocol.PeerGone):
                    self._kv_receiver.check_cannot_write(event)
                yield from self._kv_sender.lose(peer)
                has_exited = isinstance(event, protocol.PeerGone)
                yield from self._kv_receiver.lose(peer, has_exited)
                if has_exited:
                    self._exited.add(peer)
                    self._gone.append(peer.address)
                yield Unmap()

    def _launch_steps(self, commands: list[_Command], now: float) -> list[Step]:
        """Fill the pipeline of steps in flight. Their work is appended to `commands`."""
        steps: list[Step] = []
        if self.receiver.landing and not self._overlaps_transfers:
            return steps
        arriving = bool(self._kv_receiver) or any(s.prefiller for s in self.scheduler.waiting)
        while len(self._in_flight) < self._depth:
            if self._runs_ahead and self._in_flight and not self._in_flight[-1].runs_ahead:
                break  # Streams that are not in that step would from now on be a second batch.
            step = self.scheduler.schedule(arriving, now)
            commands += self.cache.copies.flush()
            if step is None:
                break
            if not self._in_flight:
                self._step_began_s = now
                commands.append(step.handed_over)
            self._kv_sender.watch(step)
            steps.append(step)
            commands.append(step.forward)
            self._in_flight.append(step)
            # A negative token stands for one that is not sampled yet. Penalties and grammars need
            # it, so such a step is sampled later.
            if min(step.forward.tokens) >= 0:
                commands.append(self.scheduler.sample(step, self._runs_ahead))
        return steps

    def _finish_step(self, result: Sampled, now: float) -> Iterator[_Command]:
        step = self._in_flight.popleft()
        self.scheduler.observe(step, now - self._step_began_s)
        self._step_began_s = now
        reported, outbound = self.scheduler.settle(step, result, now)
        yield reported
        for sequence, tokens in outbound.items():
            yield from self._kv_sender.progress(sequence, tokens, now)
        if self._in_flight:
            yield self._in_flight[0].handed_over
        if self._in_flight and self._in_flight[0].sample is None:
            yield self.scheduler.sample(self._in_flight[0], self._runs_ahead)

    def _submit(self, message: protocol.Submit) -> Iterator[_Command]:
        request, rule_book = message.request, self.scheduler.rule_book
        if rule_book.lacks(request):
            yield Retry(request.id, request.samples)
            return
        yield from rule_book.add(request)
        request = rule_book.with_kept_rules(request)
        if self._can_run(request):
            self.scheduler.submit(request, message.prefiller, outbound=None)
        else:
            yield [Token(request.id, each, 0, NO_TOKEN, Finish.FAULT) for each in request.samples]

    def _prefill(self, message: protocol.Prefill) -> Iterator[_Command]:
        """If we refuse, the decoder does the prefill itself."""
        request, rule_book = message.request, self.scheduler.rule_book
        if rule_book.lacks(request):
            yield from self._kv_sender.refuse(message, "the request's rules did not arrive")
            return
        yield from rule_book.add(request)
        request = rule_book.with_kept_rules(request)
        if self._can_run(request):
            yield from self._kv_sender.accept(replace(message, request=request))
        else:
            yield from self._kv_sender.refuse(message, "the context worker cannot run the request")

    def _can_run(self, request: Request) -> bool:
        try:
            check_request(request, self.info.peer.max_seq_len, self._vocabulary)
        except ValueError as error:
            log.error("request %s cannot be run: %s", request.id, error)
            return False
        return True

    def _forget_idle_rules(self) -> Iterator[Release]:
        scheduler = self.scheduler
        if scheduler.rule_book:
            sequences = [*scheduler.sequences(), *scheduler.running, *scheduler.waiting]
            sequences += [sequence for step in self._in_flight for sequence in step.sequences]
            yield from scheduler.rule_book.tick({s.request.sampling.rules.key for s in sequences})

    def _cancel(self, cancel: protocol.Cancel) -> Iterator[Post]:
        for sequence in self.scheduler.find(cancel.request):
            sequence.samples = tuple(s for s in sequence.samples if s not in cancel.samples)
            if not sequence.samples:
                if sequence.status is SequenceStatus.RECEIVING:
                    yield from self._kv_receiver.abort(sequence)
                self.scheduler.end(sequence)

    def _drop_orphans(self) -> Iterator[Post | Retry]:
        """A router that was only frozen finds the retries when it wakes."""
        for sequence in self.scheduler.sequences():
            if not sequence.is_finished and self._routers.is_lost(name := sequence.request.id):
                yield Retry(name, sequence.samples)
                yield from self._cancel(protocol.Cancel(name, sequence.samples))

    def _check_deadlines(self, now: float) -> Iterator[_Command]:
        yield from self._kv_receiver.tick(now)
        if self._kv_receiver:
            # Routers that disagree on roles may have two workers wait for each other's blocks.
            yield from self._kv_sender.refuse_blocked()
        for command in self._sender.tick(now):
            if isinstance(command, Notice):
                yield from self._kv_sender.pass_on([command])
            else:  # A stuck write needs a new UCX agent. Receives use it too, so they restart it.
                yield from self._kv_receiver.settle(self.receiver.reopen())
