"""The scheduler: continuous batching, chunked prefill, and preemption when KV blocks run out."""

import bisect
import logging
from collections.abc import Iterator

from msgspec.structs import replace

from workers.cache.manager import KVCacheManager, Lease
from workers.cache.prefix import Prefix
from workers.engine.cost import CostModel
from workers.engine.rule_book import RuleBook
from workers.engine.sequence import Sequence, SequenceStatus, Step
from workers.engine.speculator import Speculator
from workers.engine.steps import Forward, PromptTargets, Sample, Sampled
from workers.engine.waiting import WaitingQueue
from workers.protocol import NO_TOKEN, PASSING_US, Peer, Request, Token
from workers.settings import LONGEST_DRAFT, WorkerSettings

log = logging.getLogger(__name__)


_FINISHED = SequenceStatus.FINISHED
# Once a light tenant's prompt has passed another's, so many steps stay short for its next one.
# The light tenant's own prompt is not cut.
_CONTENDED_STEPS, _CONTENDED_SHARE = 1000, 8  # An eighth of the tokens still fills the device.


class Scheduler:
    """Older sequences may preempt younger ones, so the oldest always finishes."""

    def __init__(self, cache: KVCacheManager, settings: WorkerSettings) -> None:
        self.waiting = WaitingQueue()
        self.costs = CostModel(settings.itl_goal_s, settings.pipeline_parallel)
        self.running: list[Sequence] = []  # those with a batch slot, oldest first
        self.rule_book = RuleBook()
        self.starved = False  # whether a running sequence could not get blocks for its next step
        self.preemptions = self._contended_steps = 0
        self.tokens_computed = 0
        self._cache = cache
        self._max_num_tokens = settings.max_num_tokens
        self.batch_slots = settings.batch_slots
        self._stages = settings.pipeline_parallel
        self._free_rows = list(reversed(range(self.batch_slots)))
        self._requests: dict[str, list[Sequence]] = {}
        self._just_reserved: set[Sequence] = set()  # for the step that is being scheduled
        self.speculator = settings.speculation and Speculator(
            settings.speculation, cache, self.costs, settings.max_num_tokens
        )
        replayed = LONGEST_DRAFT + 1 if self.speculator and self.speculator.replays else 0
        self._longest_decode = max(cache.block_tokens, replayed)

    def submit(self, request: Request, prefiller: Peer | None, outbound: str | None) -> Sequence:
        prefix = Prefix(request.tokens.copy(), self._cache.block_tokens, request.salt)
        sequence = Sequence(request, prefix, request.samples, prefiller, outbound)
        if request.has_rivals and not sequence.position and self._passes_a_prompt(request):
            sequence.has_passed, self._contended_steps = True, _CONTENDED_STEPS
        self._add(sequence)
        return sequence

    def _passes_a_prompt(self, request: Request) -> bool:
        """Both queues are in order, so only the latest prompt of each can matter."""
        running = next((s for s in reversed(self.running) if not s.position), None)
        latest = filter(None, (running, self.waiting.latest_prompt()))
        return any(request.order + PASSING_US < s.request.order for s in latest)

    def _add(self, sequence: Sequence) -> None:
        if sequence.outbound is None:
            self._requests.setdefault(sequence.request.id, []).append(sequence)
        self.waiting.add(sequence)

    def move(self, sequence: Sequence, status: SequenceStatus) -> None:
        """Change its status, and with it the queue that it is in."""
        if sequence.status is SequenceStatus.RUNNING:
            self.running.remove(sequence)
            # The runner applies changes in order, so steps in flight still see the old row.
            if sequence.row is not None:
                self._free_rows.append(sequence.row)
            sequence.row = None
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

    def schedule(self, arriving: bool, now: float) -> Step | None:
        """`arriving` says that a request will decode once its KV cache comes: keep steps short."""
        self._admit(arriving, now)
        step, self.starved = Step([], [], Forward([], [], [], [], [], []), []), False
        forward, hold = step.forward, self._cache.hold
        for sequence, count in self._share_tokens(arriving).items():
            lease, start = sequence.lease, sequence.scheduled
            if lease is None:
                continue  # An older sequence has just preempted it.
            is_ready = start + count <= lease.room and sequence.row is not None
            if not (is_ready or (count := self._prepare(sequence, lease, count, step))):
                self.starved = True
                break
            hold(lease)
            sequence.scheduled = start + count
            step.sequences.append(sequence)
            step.leases.append(lease)
            forward.rows.append(sequence.row or 0)
            forward.starts.append(start)
            forward.counts.append(count)
            if sequence.handed_over and sequence.scheduled == len(sequence.tokens):
                step.handed_over.append(sequence.handed_over)
                sequence.handed_over = None
            if sequence.pending is None:
                forward.tokens.extend(sequence.tokens[start : start + count])
            else:
                forward.tokens.append(-1 - sequence.pending)
        self._just_reserved.clear()
        self._contended_steps = max(0, self._contended_steps - bool(step.sequences))
        if self.speculator and step.sequences:
            self.speculator.add_drafts(step)
        if self._cache.copies.is_busy:
            fences = [lease.fence for lease in step.leases if self._cache.is_copying(lease)]
            step.forward = replace(forward, fence=max(fences, default=0))
        return step if step.sequences else None

    def sample(self, step: Step, may_run_ahead: bool) -> Sample:
        """What to sample from a step. All the tokens that fed it must be known by now."""
        step.sample = sample = Sample([], [], [], [], step.lookahead, step.following)
        may_run_ahead &= step.runs_ahead
        for span, (sequence, start, count) in enumerate(_spans(step)):
            tokens, request = sequence.tokens, sequence.request
            if sequence.status is _FINISHED:
                continue
            if request.sampling.prompt_logprobs and sequence.position == 0:
                targets, top = tokens[start + 1 : start + count + 1], request.sampling.logprobs or 0
                sample.prompt_targets.append(PromptTargets(span, targets, top))
            if start + count == len(tokens):
                stays = sequence.outbound is None and len(sequence.samples) == 1
                if may_run_ahead and stays and len(tokens) + 1 < sequence.max_length:
                    sequence.pending = len(sample.spans)
                for number in sequence.samples:
                    sample.spans.append(span)
                    sample.samples.append(number)
                    sample.last_tokens.append(tokens[-1])
        return sample

    def settle(
        self, step: Step, result: Sampled, now: float
    ) -> tuple[list[Token], dict[Sequence, list[Token]]]:
        """Returns the tokens to report, and each outbound sequence of the step with its own."""
        assert step.sample is not None
        sample, commit, release = step.sample, self._cache.commit, self._cache.release
        self.tokens_computed += len(step.forward.tokens)
        for prompt, packed in zip(sample.prompt_targets, result.prompt_logprobs, strict=True):
            step.sequences[prompt.span].prompt_logprobs.append(packed)
        outbound: dict[Sequence, list[Token]] = {}
        for (sequence, start, count), lease in zip(_spans(step), step.leases, strict=True):
            if sequence.status is not _FINISHED:
                commit(lease, start + count)
                if sequence.outbound is not None:
                    outbound[sequence] = []
            release(lease)
        reported, to_advance = list[Token](), dict[Sequence, list[Token]]()
        if self.speculator and step.forward.drafts:
            result = self.speculator.accept(step, result, reported)
        logprobs_of = result.logprobs.get
        for index, (span, number, token) in enumerate(
            zip(sample.spans, sample.samples, result.tokens, strict=True)
        ):
            sequence = step.sequences[span]
            if sequence.status is _FINISHED:
                continue
            sequence.pending, request, length = None, sequence.request, len(sequence.tokens)
            ends = token in request.sampling.rules.stop_tokens or length + 1 >= sequence.max_length
            position = length - request.prompt_tokens
            if position and not ends and token != NO_TOKEN and sequence.outbound is None:
                reported.append(
                    Token(request.id, number, position, token, None, logprobs_of(index))
                )
                sequence.tokens.append(token)
            else:
                failure = result.failures.get(index)
                reported.append(sequence.describe(number, token, logprobs_of(index), failure, now))
                group = to_advance if sequence.outbound is None else outbound
                group.setdefault(sequence, []).append(reported[-1])
        for sequence, tokens in to_advance.items():
            self.advance(sequence, tokens)
        for span, draft in result.drafts.items():
            if (sequence := step.sequences[span]) in outbound:
                outbound[sequence] = [replace(each, draft=draft[0]) for each in outbound[sequence]]
            elif self.speculator and not sequence.is_finished:
                self.speculator.offer(sequence, draft)
        return reported, outbound

    def observe(self, step: Step, took_s: float) -> None:
        passes = max(step.lookahead.values(), default=0)
        if not (self.speculator and self.speculator.lengths.observe(step.forward, passes, took_s)):
            self.costs.observe(step.forward, took_s)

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
        by_sample = {token.sample: token for token in tokens}
        for each in self.find(sequence.request.id):
            each.handed_over = by_sample[each.samples[0]]
        sequence.prefiller = None
        if not sequence.is_finished:
            self.move(sequence, SequenceStatus.READY)
            if self.speculator and tokens[0].draft != NO_TOKEN:
                self.speculator.offer(sequence, [tokens[0].draft])

    def _is_decoding(self, sequence: Sequence) -> bool:
        """A migrated stream recomputes its last partial block, and still counts as decoding."""
        if sequence.position == 0:
            return sequence.unscheduled <= 0 and sequence.outbound is None
        return sequence.unscheduled <= self._longest_decode

    def _prefill_budget(self, prefills: list[Sequence], arriving: bool) -> int:
        """How many prefill tokens a step may take, and still meet the streams' ITL goal."""
        streams = len(self.running) - len(prefills)
        if not (streams or arriving):
            usual = -(-self._max_num_tokens // (_CONTENDED_SHARE if self._contended_steps else 1))
            return max(usual, sum(each.unscheduled for each in prefills if each.has_passed))
        positions = [sequence.scheduled for sequence in prefills]
        context = sum([sequence.scheduled for sequence in self.running]) - sum(positions)
        position = max(positions, default=0)
        return self.costs.prefill_tokens(max(1, streams), context, position)

    def _prefills(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self.running
            if sequence.scheduled < sequence.request.prompt_tokens
            or len(sequence.tokens) - sequence.scheduled > 1
            or sequence.outbound is not None
            if not self._is_decoding(sequence)
        ]

    def _admit(self, arriving: bool, now: float) -> None:
        """Give out batch slots in order. A stream may take a prefill's slot, which pauses it."""
        is_full = len(self.running) == self.batch_slots
        if not self.waiting or (is_full and not next(iter(self.waiting)).position):
            return
        prefills = self._prefills()
        budget = self._prefill_budget(prefills, arriving)
        for sequence in self.waiting.for_batch(self.rule_book.uncompiled()):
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
            self._just_reserved.add(sequence)
        return sequence.lease is not None

    def _share_tokens(self, arriving: bool) -> dict[Sequence, int]:
        """Divide the token budget: one token each, then more for streams, then for prefills."""
        shares: dict[Sequence, int] = {}
        longer, is_copying = [], self._cache.copies.is_busy
        # Decodes are divided into a micro-batch for each pipeline stage, so that no stage idles.
        streams = -(-min(len(self.running) + len(self.waiting), self.batch_slots) // self._stages)
        for sequence in self.running:
            wanted = len(sequence.tokens) - sequence.scheduled + (sequence.pending is not None)
            if wanted <= 0 or (is_copying and self._awaits_its_prefix(sequence)):
                continue
            if wanted > 1:
                longer.append(sequence)
            elif (streams := streams - 1) < 0:
                continue
            shares[sequence] = 1
        spare = self._max_num_tokens - len(shares)
        budget = self._prefill_budget(self._prefills(), arriving) if longer else 0
        for sequence in sorted(longer, key=lambda s: (not self._is_decoding(s), s.priority)):
            share = min(sequence.unscheduled, 1 + spare)
            if not self._is_decoding(sequence):
                share = max(1, min(share, budget))
                budget -= share
            shares[sequence] = share
            spare -= share - 1
        return shares

    def _awaits_its_prefix(self, sequence: Sequence) -> bool:
        """While its cached prefix is still being copied in, it would stall the whole step."""
        assert sequence.lease is not None
        return sequence.scheduled == sequence.cached_tokens and self._cache.is_copying(
            sequence.lease
        )

    def _prepare(self, sequence: Sequence, lease: Lease, count: int, step: Step) -> int:
        """Give it a row, and blocks for so many tokens. Returns how many it has room for."""
        start, lengths = sequence.scheduled, list(map(len, lease.block_tables))
        if not (count := self._make_room(sequence, lease, start + count) - start):
            return 0
        if sequence.row is None:
            sequence.row = self._free_rows.pop()
            step.forward.new_rows.append(sequence.new_row())
            if not sequence.position:
                step.prefilling.append(sequence.request.id)
            return count
        step.note_new_blocks(sequence, lengths)
        return count

    def _make_room(self, sequence: Sequence, lease: Lease, stop: int) -> int:
        start = sequence.scheduled
        while (reached := self._cache.extend(lease, start, stop)) == start:
            holders = reversed([*self.running, *self.waiting])
            victim = next(s for s in holders if s.lease and s.lease.store is lease.store)
            assert victim.lease is not None
            # A victim with a step in flight gets no further step, and is preempted next time.
            if victim is sequence or victim.lease.computed < victim.scheduled:
                break
            self._cache.release(victim.lease)
            victim.lease = None
            self.move(victim, SequenceStatus.WAITING)
            if victim in self._just_reserved:  # It loses no work: there was no room for it.
                victim.become(SequenceStatus.BLOCKED)
            else:
                names = sequence.request.id, victim.request.id
                log.warning("request %s: the KV cache is full, so %s is preempted", *names)
                self.preemptions += 1
        return reached


def _spans(step: Step) -> Iterator[tuple[Sequence, int, int]]:
    """Each span's sequence, start and count, less any draft."""
    counts = step.forward.counts
    if drafts := step.forward.drafts:
        counts = [count - len(drafts.get(span, ())) for span, count in enumerate(counts)]
    return zip(step.sequences, step.forward.starts, counts, strict=True)
