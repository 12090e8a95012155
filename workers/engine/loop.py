"""The one engine loop. Events and the time go in, commands come out, and nothing blocks.

A role is only what a worker is asked to do: the same loop reads prompts for peers, decodes
what peers have read, and does both itself.
"""

import itertools
from collections import deque

from transceiver.layout import Layout
from transceiver.messages import Opened, Reopen, Write, Written
from transceiver.receiver import Receiver
from transceiver.sender import Sender
from workers.cache.copies import Copied, Copy
from workers.cache.manager import Cache
from workers.cache.prefix import Prefix
from workers.cache.sizing import Sizes
from workers.engine.inbound import Inbound
from workers.engine.outbound import Outbound
from workers.engine.scheduler import Scheduler, Step
from workers.engine.sequence import Sequence
from workers.engine.steps import Compile, Compiled, Forward, Sample, Sampled
from workers.parallel.tally import Pong, Tally
from workers.protocol import (
    PING_S,
    CallOff,
    Cancel,
    Handoff,
    PeerGone,
    PeerSilent,
    Ping,
    Post,
    Prefill,
    Report,
    Retry,
    Status,
    Submit,
    Token,
    ToWorker,
    WorkerInfo,
)
from workers.settings import TransferMode

RankEvent = Sampled | Copied | Compiled | Written | Opened
Event = ToWorker | RankEvent | Pong
Work = Forward | Sample | Copy | Compile | Write | Reopen
Command = Work | Ping | Post | Report

# A large model can take minutes over a step on a CPU. After this long, it has hung.
_LONGEST_STEP_S = 600


class Engine:
    def __init__(self, info: WorkerInfo, layout: Layout, sizes: Sizes) -> None:
        self.info, settings = info, info.settings
        self.cache = Cache(layout, sizes, settings)
        self._overlaps_transfers = settings.transfer_mode is TransferMode.ASYNC
        self.scheduler = scheduler = Scheduler(self.cache, settings)
        self._sender = Sender(layout, self._overlaps_transfers, settings.transfer_timeout_s)
        # Signs of life come only with pings, so the receiver allows for a few of those.
        self.receiver = Receiver(settings.transfer_timeout_s + 4 * PING_S)
        self._outbound = Outbound(self._sender, scheduler, self.cache, info.fingerprint)
        self._inbound = Inbound(self.receiver, scheduler, self.cache, info.fingerprint, info.peer)
        self._tally = Tally(settings.ranks, settings.lanes)
        self._depth = settings.pipeline_parallel + settings.overlap
        # In a pipeline, a token is drawn on the last stage and needed on the first.
        self._runs_ahead = settings.pipeline_parallel == 1
        self._on_cpu = settings.device == "cpu"
        self._in_flight: deque[Step] = deque()
        self._compiling: dict[int, Sequence] = {}
        self._numbers = itertools.count()
        self._commands: list[Command] = []
        self._tokens: list[Token] = []
        self._retries: list[Retry] = []
        self._reported: Status | None = None
        self._pong = False
        self._unreached: list[str] = []
        self._step_began_s = 0.0  # when the oldest step in flight got the device

    def turn(self, events: list[Event], now: float) -> list[Command]:
        for event in events:
            self._receive(event, now)
            self._settle_transfers(now)
        self._launch_steps(now)
        self._commands += self._inbound.grant(self._tally.endpoints, now)
        self._commands += self.cache.copies.flush()
        self._report(now)
        commands, self._commands = self._commands, []
        return commands

    def status(self) -> Status:
        blocks_total, blocks_in_use = self.cache.count(recurrent=False)
        return Status(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            blocks_total=blocks_total,
            blocks_in_use=blocks_in_use,
            free_tokens=self.cache.free_tokens(),
            slots_in_use=self.cache.count(recurrent=True)[1],
            transfers_in_flight=len(self._outbound) + len(self._inbound),
            transfers_failed=self._inbound.failures,
            bytes_sent=self._sender.sent_bytes,
            bytes_received=self.receiver.received_bytes,
            tokens_computed=self.scheduler.tokens_computed,
            preemptions=self.scheduler.preemptions,
            decode_step_s=self.scheduler.pace.decode_step_s,
            prefill_token_s=self.scheduler.pace.prefill_token_s,
        )

    def _receive(self, event: Event, now: float) -> None:
        match event:
            case Sampled():
                self._settle_step(event, now)
            case Submit(request, context):
                prefix = Prefix(request.tokens.copy(), self.cache.block_tokens)
                sequence = Sequence(request, prefix, request.samples, context)
                self.scheduler.add(sequence)
                self._compile(sequence)
            case Cancel():
                self._cancel(event)
            case Prefill():
                self._compile(self._outbound.accept(event))
            case Compiled(number) if self._tally.compiled(event):
                sequence = self._compiling.pop(number)
                for each in (sequence, *self.scheduler.find(sequence.request.id)):
                    each.compiling = False
            case CallOff():
                self._commands += self._outbound.call_off(event)
            case Written() if whole := self._tally.written(event):
                self._outbound.written(whole, now)
            case Handoff():
                self._inbound.hear(event, now)
            case Copied() if self._tally.copied(event):
                self.cache.copies.finish(event)
            case Opened() if self._tally.opened(event):
                self.receiver.opened()
            case Ping():
                self._commands += [event, *self._inbound.tick(now)]
                if self._sender.tick(now):
                    self.receiver.reopen()
            case Pong() if self._tally.ponged(event):
                self._pong = not self._in_flight or now < self._step_began_s + _LONGEST_STEP_S
            case PeerSilent(peer) | PeerGone(peer):
                self._outbound.lose(peer)
                self._retries += self._inbound.lose(peer)
                self.receiver.suspect(peer.incarnation)
                if isinstance(event, PeerGone):
                    self.receiver.lose(peer.incarnation)

    def _compile(self, sequence: Sequence) -> None:
        """It stays out of the batch until its grammar is ready, so that no step waits for that."""
        if grammar := sequence.request.sampling.grammar:
            sequence.compiling, number = True, next(self._numbers)
            self._compiling[number] = sequence
            self._commands.append(Compile(number, grammar))

    def _launch_steps(self, now: float) -> None:
        if self.receiver.landing and not self._overlaps_transfers:
            return
        arriving = bool(self._inbound) or any(s.context for s in self.scheduler.waiting)
        # A queued step delays a stream that arrives, and on a CPU it hides little of our own work.
        patient = self._on_cpu and self._runs_ahead and arriving
        while len(self._in_flight) < (1 if patient else self._depth):
            previous = self._in_flight[-1] if self._in_flight and self._runs_ahead else None
            step = self.scheduler.next_step(previous, arriving, now)
            self._commands += self.cache.copies.flush()
            if step is None:
                return
            if not self._in_flight:
                self._step_began_s = now
            self._commands.append(step.forward)
            self._in_flight.append(step)
            # What is drawn may depend on the token before, so that one has to settle first.
            if all(span.carried_from is None for span in step.forward.spans):
                self._commands.append(self.scheduler.sample(step))

    def _settle_step(self, result: Sampled, now: float) -> None:
        step = self._in_flight.popleft()
        self.scheduler.pace.observe(step.prompt_tokens, now - self._step_began_s)
        self._step_began_s = now
        for sequence, tokens in self.scheduler.settle(step, result, now):
            self._tokens += tokens
            if sequence.outbound is not None:
                self._outbound.progress(sequence, tokens, now)
            elif tokens:
                self.scheduler.advance(sequence, tokens)
        if self._in_flight and self._in_flight[0].sample is None:
            self._commands.append(self.scheduler.sample(self._in_flight[0]))

    def _settle_transfers(self, now: float) -> None:
        self._commands += self._outbound.poll(now)
        self._commands += self._inbound.settle(self._tokens, self._retries)
        self._commands += self.receiver.commands
        self.receiver.commands.clear()

    def _cancel(self, cancel: Cancel) -> None:
        for sequence in self.scheduler.find(cancel.request):
            sequence.samples = tuple(s for s in sequence.samples if s not in cancel.samples)
            if not sequence.samples:
                self.scheduler.end(sequence)
                if sequence.inbound is not None:
                    self._commands += self._inbound.call_off(sequence.inbound)

    def _report(self, now: float) -> None:
        status, cached = self.status(), self.cache.news()
        prefilling, self.scheduler.prefilling = self.scheduler.prefilling, []
        has_news = self._tokens or self._retries or self._pong or cached or prefilling
        if has_news or status != self._reported:
            me = self.info.peer.incarnation
            if self._pong or self._unreached:
                self._unreached = self.receiver.unreached(now)
            news = (self._tokens, self._retries, self._pong, cached, self._unreached, prefilling)
            report = Report(me, status, *news)
            self._commands.append(report)
            self._tokens, self._retries, self._pong, self._reported = [], [], False, status
