"""Decides which tokens each step computes, and who gives up memory when there is too little."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from workers.cache.manager import Cache, Lease
from workers.engine.pace import Pace
from workers.engine.sequence import Sequence
from workers.engine.steps import Forward, Sample, Sampled, Scoring, Span
from workers.engine.waiting import Waiting
from workers.protocol import Token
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
    prompt_tokens: int  # all but the one that each sequence adds to any step
    sample: Sample | None = None


class Scheduler:
    """Older sequences come first, and may take memory from younger ones, so the oldest ends."""

    def __init__(self, cache: Cache, settings: WorkerSettings) -> None:
        self.waiting = Waiting()
        self.pace = Pace(settings.max_num_tokens)
        # Those past the last seat have their state, and wait for a place in the batch.
        self.running: list[Sequence] = []
        self.starved = False
        self.preemptions = 0
        self.tokens_computed = 0
        self._cache = cache
        self._max_num_tokens = settings.max_num_tokens
        self.seats = settings.seats
        self._stages = settings.pipeline_parallel
        self._requests: dict[str, list[Sequence]] = {}
        self._numbers = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self._register(sequence)
        sequence.number = next(self._numbers)
        self.waiting.line_of(sequence).append(sequence)

    def find(self, request: str) -> list[Sequence]:
        return self._requests.get(request, []).copy()

    def sequences(self) -> list[Sequence]:
        """All that the router has asked this worker to answer."""
        return [sequence for family in self._requests.values() for sequence in family]

    def end(self, sequence: Sequence) -> None:
        """Drop a sequence. Steps and transfers keep its pages for as long as they need them."""
        if sequence.ended:
            return
        sequence.ended = True
        if sequence.outbound is None:
            self._requests[sequence.request.id].remove(sequence)
            if not self._requests[sequence.request.id]:
                del self._requests[sequence.request.id]
        if sequence.lease is None:
            self.waiting.line_of(sequence).remove(sequence)
            return
        if sequence.inbound is None:
            self.running.remove(sequence)
        self._cache.release(sequence.lease)

    def next_step(self, previous: Step | None, arriving: bool, now: float) -> Step | None:
        """Fill a step. `previous` is the step in flight whose tokens this one can be fed.

        `arriving` says that a stream is on its way here, and would wait for a long step's end.
        """
        drawing = {c.sequence: i for i, c in enumerate(previous.chunks)} if previous else {}
        chunks, spans, budget = [], [], self._max_num_tokens
        bearable: int | None = None
        self.starved = False
        for sequence, behind in self._candidates(now):
            lease, start = sequence.lease, sequence.scheduled
            assert lease is not None
            ahead = start == len(sequence.tokens) and sequence in drawing and sequence.may_run_ahead
            wanted = 1 if ahead else len(sequence.tokens) - start
            if wanted <= 0:
                continue
            if wanted > 1 and not self._is_stream(sequence):
                bearable = self._bearable_tokens(arriving) if bearable is None else bearable
                wanted = max(1, min(wanted, bearable))
                bearable -= wanted
            # A token is set aside for each sequence behind, so a long prompt pauses no stream.
            stop = self._make_room(sequence, lease, start + min(wanted, budget - behind))
            if stop == start:
                self.starved = True
                break
            self._cache.hold(lease)
            sequence.scheduled = stop
            chunks.append(Chunk(sequence, lease, start, stop))
            tokens = [0] if ahead else sequence.tokens[start:stop]
            tables = [table.copy() for table in lease.tables]
            spans.append(
                Span(start, tokens, tables, lease.store.lane, drawing[sequence] if ahead else None)
            )
            budget -= stop - start
            # A pipeline's stages are all busy only if its sequences are spread over as many steps.
            sequences = min(len(self.running) + len(self.waiting), self.seats)
            spread = self._stages > 1 and len(chunks) * self._stages >= sequences
            if spread or not budget:
                break
        if not chunks:
            return None
        fences = [chunk.lease.fence for chunk in chunks if self._cache.is_copying(chunk.lease)]
        prompt_tokens = self._max_num_tokens - budget - len(chunks)
        return Step(chunks, Forward(spans, max(fences, default=0)), prompt_tokens)

    def sample(self, step: Step) -> Sample:
        """What to draw from a step. No token that it was fed may be unknown."""
        step.sample = Sample([], [])
        for span, chunk in enumerate(step.chunks):
            sequence = chunk.sequence
            if sequence.ended:
                continue
            if sequence.scores_prompt:
                targets = sequence.tokens[chunk.start + 1 : chunk.stop + 1]
                alternatives = sequence.request.sampling.logprobs or 0
                step.sample.scorings.append(Scoring(span, targets, alternatives))
            if chunk.stop == len(sequence.tokens):
                step.sample.draws.extend(sequence.draw(span, s) for s in sequence.samples)
        return step.sample

    def settle(
        self, step: Step, result: Sampled, now: float
    ) -> Iterator[tuple[Sequence, list[Token]]]:
        """Yield each sequence that the step advanced, with the tokens drawn for it."""
        assert step.sample is not None
        for scoring, scores in zip(step.sample.scorings, result.prompt_scores, strict=True):
            step.chunks[scoring.span].sequence.prompt_scores += scores
        drawn: list[list[Token]] = [[] for _ in step.chunks]
        for draw, token, score in zip(step.sample.draws, result.tokens, result.scores, strict=True):
            sequence = step.chunks[draw.span].sequence
            drawn[draw.span].append(sequence.describe(draw.sample, token, score, now))
        for chunk, tokens in zip(step.chunks, drawn, strict=True):
            self.tokens_computed += chunk.stop - chunk.start
            if not chunk.sequence.ended:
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
        for token in reversed(going_on[1:]):
            prefix = sequence.prefix.copy()
            prefix.tokens.append(token.token)
            child = Sequence(sequence.request, prefix, (token.sample,))
            self._register(child)
            child.lease = self._cache.fork(sequence.lease, prefix)
            if child.lease is None:
                self.waiting.local.appendleft(child)
            else:
                child.scheduled = child.lease.computed
                self.running.insert(self.running.index(sequence) + 1, child)
        sequence.samples = (going_on[0].sample,)
        sequence.tokens.append(going_on[0].token)

    def _register(self, sequence: Sequence) -> None:
        if sequence.outbound is None:
            self._requests.setdefault(sequence.request.id, []).append(sequence)

    def _is_stream(self, sequence: Sequence) -> bool:
        """Whether a client is waiting between its tokens. One that moved here redoes a block."""
        unread = len(sequence.tokens) - sequence.scheduled
        if sequence.position == 0:
            return unread <= 0 and sequence.outbound is None  # Its first token is on the way.
        return unread <= self._cache.block_tokens

    def _bearable_tokens(self, arriving: bool) -> int:
        streams = sum(map(self._is_stream, self.running))
        prompts = len(self.running) - streams + len(self.waiting.local)
        return self.pace.bearable_tokens(prompts) if streams or arriving else self._max_num_tokens

    def _candidates(self, now: float) -> Iterator[tuple[Sequence, int]]:
        """Running sequences, then newly admitted ones, each with how many are seated behind it."""
        reading = False  # Admit no more while a prompt is unfinished: it may need more memory.
        for index in range(self.seats):
            if index == len(self.running) and (reading or not self._admit(now)):
                return
            sequence = self.running[index]
            assert sequence.lease is not None
            # A step would wait for the copies that bring this prompt back, and stall the others.
            unstarted = sequence.scheduled == sequence.cached_tokens
            if not (unstarted and self._cache.is_copying(sequence.lease)):
                yield sequence, self._seated() - index - 1
            reading |= sequence.scheduled < len(sequence.tokens)

    def _seated(self) -> int:
        return min(len(self.running), self.seats)

    def _admit(self, now: float) -> bool:
        sequence = self.waiting.next_in(self.waiting.local)
        if sequence is None:
            return False
        sequence.lease = self._cache.reserve(sequence.prefix, reuse=not sequence.scores_prompt)
        sequence.refused = sequence.lease is None
        if sequence.lease is None:
            return False
        sequence.scheduled = sequence.cached_tokens = sequence.lease.computed
        sequence.prompt_scores, sequence.admitted_s = [], now
        self.running.append(self.waiting.local.popleft())
        return True

    def _make_room(self, sequence: Sequence, lease: Lease, stop: int) -> int:
        while (
            reached := self._cache.extend(lease, sequence.scheduled, stop)
        ) == sequence.scheduled:
            victim = next(
                s for s in reversed(self.running) if s.lease and s.lease.store is lease.store
            )
            assert victim.lease is not None
            # A step still uses its pages. It gets no further step, so it can go next time.
            if victim is sequence or victim.lease.computed < victim.scheduled:
                break
            names = sequence.request.id, victim.request.id
            log.warning("request %s: the cache is full, so %s will be recomputed later", *names)
            self._cache.release(victim.lease)
            victim.lease = None
            self.running.remove(victim)
            self.waiting.local.appendleft(victim)
            self.preemptions += 1
        return reached
