"""The scheduler: continuous batching, chunked prefill, and preemption when KV blocks run out."""

import bisect
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from workers.cache.manager import KVCacheManager, Lease
from workers.cache.prefix import Prefix
from workers.engine.pacer import PrefillPacer
from workers.engine.sequence import Sequence, SequenceStatus
from workers.engine.steps import Forward, PromptTargets, Sample, Sampled, Span
from workers.engine.waiting import WaitingQueue
from workers.protocol import Peer, Request, Token
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A sequence's share of a step. The step holds the lease until it settles."""

    sequence: Sequence
    lease: Lease
    start: int
    stop: int


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]
    forward: Forward
    prompt_tokens: int  # its prefill tokens: all but one of each chunk
    sample: Sample | None = None

    def first_chunks(self) -> list[str]:
        """The requests whose prefill begins in this step."""
        begun = (c.sequence for c in self.chunks if c.start == c.sequence.cached_tokens)
        return [sequence.request.id for sequence in begun if not sequence.position]


class Scheduler:
    """Older sequences may preempt younger ones, so the oldest always finishes."""

    def __init__(self, cache: KVCacheManager, settings: WorkerSettings) -> None:
        self.waiting = WaitingQueue()
        self.pacer = PrefillPacer(settings.max_num_tokens)
        self.running: list[Sequence] = []  # those with a batch slot, oldest first
        self.compiling: dict[int, str] = {}  # the requests whose grammars are not ready, by job
        self.starved = False  # whether a running sequence could not get blocks for its next step
        self.preemptions = 0
        self.tokens_computed = 0
        self._cache = cache
        self._max_num_tokens = settings.max_num_tokens
        self.batch_slots = settings.batch_slots
        self._stages = settings.pipeline_parallel
        self._requests: dict[str, list[Sequence]] = {}

    def submit(self, request: Request, prefiller: Peer | None, outbound: str | None) -> Sequence:
        prefix = Prefix(request.tokens.copy(), self._cache.block_tokens)
        self._add(sequence := Sequence(request, prefix, request.samples, prefiller, outbound))
        return sequence

    def _add(self, sequence: Sequence) -> None:
        if sequence.outbound is None:
            self._requests.setdefault(sequence.request.id, []).append(sequence)
        self.waiting.add(sequence)

    def move(self, sequence: Sequence, status: SequenceStatus) -> None:
        """Change its status, and with it the queue that it is in."""
        if sequence.status is SequenceStatus.RUNNING:
            self.running.remove(sequence)
        elif sequence.status is not SequenceStatus.RECEIVING:
            self.waiting.remove(sequence)
        sequence.become(status)
        if status is SequenceStatus.RUNNING:
            bisect.insort(self.running, sequence, key=lambda each: each.request.order)
        elif status in (SequenceStatus.WAITING, SequenceStatus.READY):
            self.waiting.add(sequence)

    def find(self, request: str) -> list[Sequence]:
        return self._requests.get(request, []).copy()

    def sequences(self) -> list[Sequence]:
        """All that the router has asked this worker to decode."""
        return [sequence for family in self._requests.values() for sequence in family]

    def end(self, sequence: Sequence) -> None:
        """Drop a sequence. Steps and transfers keep its pages for as long as they need them."""
        if sequence.is_finished:
            return
        self.move(sequence, SequenceStatus.FINISHED)
        if sequence.outbound is None:
            self._requests[sequence.request.id].remove(sequence)
            if not self._requests[sequence.request.id]:
                del self._requests[sequence.request.id]
        if sequence.lease is not None:
            self._cache.release(sequence.lease)

    def next_step(self, previous: Step | None, arriving: bool, now: float) -> Step | None:
        """Schedule a batch. `previous` is the step in flight whose sampled tokens can feed it.

        `arriving` says that a KV transfer is bringing a stream, which a long step would delay.
        """
        pending = {c.sequence: i for i, c in enumerate(previous.chunks)} if previous else {}
        self._admit(arriving, now)
        shares = self._share_tokens(pending, arriving)
        chunks, spans = [], []
        self.starved = False
        for sequence in self.running:  # Preemption removes only sequences later in this list.
            if sequence not in shares:
                continue
            lease, start = sequence.lease, sequence.scheduled
            assert lease is not None
            stop = self._make_room(sequence, lease, start + shares[sequence])
            if stop == start:
                self.starved = True
                break
            self._cache.hold(lease)
            sequence.scheduled = stop
            chunks.append(Chunk(sequence, lease, start, stop))
            tokens, tables = sequence.tokens[start:stop], [t.copy() for t in lease.block_tables]
            carried_from = None if tokens else pending[sequence]
            spans.append(Span(start, tokens or [0], tables, lease.store.dp_rank, carried_from))
        if not chunks:
            return None
        fences = [chunk.lease.fence for chunk in chunks if self._cache.is_copying(chunk.lease)]
        prompt_tokens = sum(chunk.stop - chunk.start - 1 for chunk in chunks)
        return Step(chunks, Forward(spans, max(fences, default=0)), prompt_tokens)

    def sample(self, step: Step) -> Sample:
        """What to sample from a step. All the tokens that fed it must be known by now."""
        step.sample = Sample([], [])
        for span, chunk in enumerate(step.chunks):
            sequence = chunk.sequence
            if sequence.is_finished:
                continue
            if sequence.needs_prompt_logprobs:
                targets = sequence.tokens[chunk.start + 1 : chunk.stop + 1]
                alternatives = sequence.request.sampling.logprobs or 0
                step.sample.prompt_targets.append(PromptTargets(span, targets, alternatives))
            if chunk.stop == len(sequence.tokens):
                step.sample.draws.extend(sequence.draw(span, s) for s in sequence.samples)
        return step.sample

    def settle(
        self, step: Step, result: Sampled, now: float
    ) -> Iterator[tuple[Sequence, list[Token]]]:
        """Yield each sequence that the step advanced, with the tokens sampled for it."""
        assert step.sample is not None
        draws, prompts = step.sample.draws, step.sample.prompt_targets
        for prompt, packed in zip(prompts, result.prompt_logprobs, strict=True):
            step.chunks[prompt.span].sequence.prompt_logprobs.append(packed)
        sampled: list[list[Token]] = [[] for _ in step.chunks]
        for draw, token, logprobs in zip(draws, result.tokens, result.logprobs, strict=True):
            sequence = step.chunks[draw.span].sequence
            sampled[draw.span].append(sequence.describe(draw.sample, token, logprobs, now))
        for chunk, tokens in zip(step.chunks, sampled, strict=True):
            self.tokens_computed += chunk.stop - chunk.start
            if not chunk.sequence.is_finished:
                self._cache.commit(chunk.lease, chunk.stop)
                yield chunk.sequence, tokens
            self._cache.release(chunk.lease)

    def advance(self, sequence: Sequence, tokens: list[Token]) -> None:
        """Append each sample's token. Samples after the first go on as sequences of their own."""
        going_on = [t for t in tokens if t.finish is None and t.sample in sequence.samples]
        if not going_on:
            self.end(sequence)
            return
        assert sequence.lease is not None
        for token in going_on[1:]:
            prefix = sequence.prefix.copy()
            prefix.tokens.append(token.token)
            child = Sequence(sequence.request, prefix, (token.sample,))
            child.lease = self._cache.fork(sequence.lease, prefix)
            if child.lease:
                child.scheduled = child.lease.computed
                child.become(SequenceStatus.READY)
            self._add(child)
        sequence.samples = (going_on[0].sample,)
        sequence.tokens.append(going_on[0].token)
        sequence.prompt_logprobs = []

    def resume(self, sequence: Sequence, tokens: list[Token]) -> None:
        """A KV transfer has brought its KV cache, and the first token of each sample."""
        assert sequence.lease is not None
        self._cache.commit(sequence.lease, len(sequence.tokens))
        sequence.scheduled = len(sequence.tokens)
        self.advance(sequence, tokens)
        sequence.prefiller = None
        if not sequence.is_finished:
            self.move(sequence, SequenceStatus.READY)

    def _is_decoding(self, sequence: Sequence) -> bool:
        """A migrated stream recomputes its last partial block, and still counts as decoding."""
        if sequence.position == 0:
            return sequence.unscheduled <= 0 and sequence.outbound is None
        return sequence.unscheduled <= self._cache.block_tokens

    def _prefill_budget(self, arriving: bool) -> int:
        decoding = sum(map(self._is_decoding, self.running))
        if not (decoding or arriving):
            return self._max_num_tokens
        waiting = sum(s.prefiller is None and s.lease is None for s in self.waiting)
        return self.pacer.chunk_tokens(len(self.running) - decoding + waiting)

    def _admit(self, arriving: bool, now: float) -> None:
        """Give out batch slots in order. A stream may take a prefill's slot, which pauses it."""
        if not self.waiting:
            return
        budget = self._prefill_budget(arriving)
        prefills = [s for s in self.running if not self._is_decoding(s)]
        for sequence in self.waiting.for_batch(set(self.compiling.values())):
            paused = None
            if len(self.running) == self.batch_slots:
                prompts = [s for s in prefills if not s.position and s.unscheduled]
                if not (sequence.position and prompts):
                    return
                paused = max(prompts, key=lambda prompt: prompt.priority)
            if sequence.lease is None:
                # Reserve no blocks while earlier prefills use the whole token budget: by its
                # turn, the sequence may find more in the prefix cache.
                ahead = sum(s.unscheduled for s in prefills if s.priority <= sequence.priority)
                is_early = ahead >= max(1, min(budget, self._max_num_tokens - len(self.running)))
                if is_early and not (sequence.position and self._cache.holds(sequence.prefix)):
                    if sequence.position:
                        continue
                    return
                if not self._reserve(sequence, now):
                    continue
            if paused:
                prefills.remove(paused)
                self.move(paused, SequenceStatus.READY)
            self.move(sequence, SequenceStatus.RUNNING)
            if not self._is_decoding(sequence):
                prefills.append(sequence)

    def _reserve(self, sequence: Sequence, now: float) -> bool:
        reuse = not sequence.needs_prompt_logprobs
        sequence.lease = self._cache.reserve(sequence.prefix, reuse)
        sequence.become(SequenceStatus.READY if sequence.lease else SequenceStatus.BLOCKED)
        if sequence.lease is not None:
            sequence.scheduled = sequence.cached_tokens = sequence.lease.computed
            sequence.prompt_logprobs, sequence.admitted_s = [], now
        return sequence.lease is not None

    def _share_tokens(self, pending: dict[Sequence, int], arriving: bool) -> dict[Sequence, int]:
        """Divide the token budget: one token each, then more for streams, then for prefills."""
        shares: dict[Sequence, int] = {}
        longer = []
        # A pipeline's stages are all busy only if its streams are spread over as many steps.
        streams = -(-min(len(self.running) + len(self.waiting), self.batch_slots) // self._stages)
        for sequence in self.running:
            assert sequence.lease is not None
            wanted = sequence.unscheduled
            if wanted == 0 and sequence in pending and sequence.may_run_ahead:
                wanted = 1
            # While its cached prefix is still being copied in, it would stall the whole step.
            unstarted = sequence.scheduled == sequence.cached_tokens
            if wanted <= 0 or (unstarted and self._cache.is_copying(sequence.lease)):
                continue
            if wanted > 1:
                longer.append(sequence)
            elif (streams := streams - 1) < 0:
                continue
            shares[sequence] = 1
        spare = self._max_num_tokens - len(shares)
        budget = self._prefill_budget(arriving) if longer else 0
        for sequence in sorted(longer, key=lambda s: (not self._is_decoding(s), s.priority)):
            share = min(sequence.unscheduled, 1 + spare)
            if not self._is_decoding(sequence):
                share = max(1, min(share, budget))
                budget -= share
            shares[sequence] = share
            spare -= share - 1
        return shares

    def _make_room(self, sequence: Sequence, lease: Lease, stop: int) -> int:
        start = sequence.scheduled
        while (reached := self._cache.extend(lease, start, stop)) == start:
            holders = reversed([*self.running, *self.waiting])
            victim = next(s for s in holders if s.lease and s.lease.store is lease.store)
            assert victim.lease is not None
            # A victim with a step in flight gets no further step, and is preempted next time.
            if victim is sequence or victim.lease.computed < victim.scheduled:
                break
            names = sequence.request.id, victim.request.id
            log.warning("request %s: the KV cache is full, so %s is preempted", *names)
            self._cache.release(victim.lease)
            victim.lease = None
            self.move(victim, SequenceStatus.WAITING)
            self.preemptions += 1
        return reached
