"""The scheduler: continuous batching, chunked prefill, and preemption when KV blocks run out.

A step passes through `schedule`, `sample` and `settle`. Each part has a file:

- `requests.py` knows where every sequence is: in the row table, or in the waiting queue.
- `admission.py` gives waiting sequences their batch slots.
- `budget.py` divides a step's tokens among the running ones.
- `blocks.py` gives them the KV blocks for those tokens.
- `images.py` gives them their images' features.
- `adapters.py` gives them their LoRA adapters.
- `outputs.py` says which tokens to draw, and gives them to their sequences.

It knows nothing of drafts. `workers/spec_decode/speculator.py` adds those, in a subclass.
"""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from workers.images.cache import NO_IMAGES, FeaturePool
from workers.kv.manager import KVCacheManager
from workers.protocol import Peer, Request
from workers.scheduler.adapters import AdapterSupply
from workers.scheduler.admission import Admission
from workers.scheduler.blocks import BlockSupply
from workers.scheduler.budget import TokenBudget
from workers.scheduler.cost import CostModel
from workers.scheduler.images import ImageSupply
from workers.scheduler.outputs import Outputs, StepOutput
from workers.scheduler.requests import Requests
from workers.scheduler.rows import NOT_PENDING, VACANT, RowTable
from workers.scheduler.rule_book import RuleBook
from workers.scheduler.sequence import Sequence
from workers.scheduler.step import Step
from workers.settings import WorkerSettings
from workers.steps import NOTHING, Forward, Ints, Sample, Sampled, pending_token


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        settings: WorkerSettings,
        costs: CostModel | None = None,
        pool: FeaturePool = NO_IMAGES,
    ) -> None:
        self.costs = costs or CostModel(settings.itl_goal_s, settings.pipeline_parallel)
        self.table = RowTable(settings.batch_slots, self._longest_catch_up(cache))
        self.requests = Requests(cache, self.table)
        self.running = self.table.running
        self.waiting = self.requests.waiting
        self.rule_book = RuleBook()
        self.blocks = BlockSupply(self.requests, cache)
        self.is_starved = False  # whether a running sequence got no blocks for its next step
        self.tokens_computed = 0
        self._cache = cache
        self._budget = TokenBudget(self.requests, cache, self.costs, settings)
        self.images = ImageSupply(pool, self.table, cache, self.costs, settings.device)
        self.adapters = AdapterSupply(self.requests, settings)
        self.admission = Admission(self.requests, cache, self._budget, self.images, self.adapters)
        self._outputs = Outputs(self.requests, cache)
        # In a pipeline, a token is sampled on the last stage and needed on the first.
        self._can_run_ahead = settings.pipeline_parallel == 1
        self._has_draft_head = bool(settings.speculation and settings.speculation.is_head)

    @property
    def draft_counts(self) -> tuple[int, int]:
        """How many drafted tokens its steps have checked, and how many they have accepted."""
        return 0, 0

    @property
    def must_wait(self) -> bool:
        """Whether the step in flight must settle before another is scheduled."""
        in_flight = self.requests.in_flight
        return self._can_run_ahead and bool(in_flight) and not in_flight[-1].runs_ahead

    def submit(
        self, request: Request, prefiller: Peer | None = None, outbound: str | None = None
    ) -> Sequence:
        sequence = self.requests.add(request, prefiller, outbound)
        self._budget.note_arrival(sequence)
        self.images.add(sequence)
        self.adapters.want(request.adapter)
        return sequence

    def next_to_receive(self, receiving: Iterable[Sequence]) -> Sequence | None:
        """The split request that may get its blocks now, beside those that are `receiving`."""
        if self.is_starved or not self.waiting.has_split_requests:
            return None
        pausable = self.table.pausable_prompts()
        sequence = self.waiting.next_to_receive(
            self.running, pausable, list(receiving), self.table.size
        )
        return None if sequence and self.adapters.holds_back(sequence) else sequence

    def schedule(self, expects_stream: bool, now: float) -> Step | None:
        """With `expects_stream`, a KV transfer will soon bring a stream, so steps stay short."""
        self.is_starved = False
        just_reserved = self.admission.admit(self.rule_book.uncompiled(), expects_stream, now)
        if not self.running:
            return None
        forward = Forward(NOTHING, NOTHING, NOTHING, NOTHING)  # It collects new rows and blocks.
        rows, counts = self._budget.divide(expects_stream)
        if self.images.claims:
            rows, counts = self.images.keep_runs_whole(rows, counts)
        rows, counts = self._fit_to_blocks(rows, counts, just_reserved, forward)
        if not len(rows):
            return None
        step = self._make_step(rows, counts, forward)
        if self._cache.copies.is_busy:
            step.forward = replace(step.forward, fence=self._fence(rows))
        self._budget.note_step()
        self.requests.in_flight.append(step)
        return step

    def sample(self, step: Step) -> Sample:
        """What to sample from a step. All the tokens that fed it must be known by now."""
        step.sample = self._outputs.plan_draws(step, self._can_run_ahead and step.runs_ahead)
        return step.sample

    def settle(self, result: Sampled, took_s: float, now: float) -> StepOutput:
        """The oldest step in flight has ended, with this result."""
        step = self.requests.in_flight.popleft()
        self.tokens_computed += len(step.forward.tokens)
        for lease in step.orphaned:
            self._cache.release(lease)
        for features in step.features:
            self.images.features.release(features)
        self._observe(step, took_s)
        return self._take_result(step, result, now)

    def _longest_catch_up(self, cache: KVCacheManager) -> int:
        """A stream that has migrated here recomputes its last partial block."""
        return cache.block_tokens

    def _observe(self, step: Step, took_s: float) -> None:
        self.costs.observe(step.forward, took_s)

    def _take_result(self, step: Step, result: Sampled, now: float) -> StepOutput:
        return self._outputs.settle(step, result, now)

    def _fit_to_blocks(
        self, rows: Ints, counts: Ints, just_reserved: list[Sequence], forward: Forward
    ) -> tuple[Ints, Ints]:
        """Get blocks for the rows that lack room. Returns the rows and the counts that fit."""
        table = self.table
        lacks_room = table.scheduled[rows] + counts > table.room[rows]
        short_spans = lacks_room.nonzero()[0].tolist()
        if not short_spans:
            return rows, counts
        running_before = len(self.running)
        for span in short_spans:
            sequence = table.sequence[rows.item(span)]
            if sequence is None or not counts[span]:
                continue  # An older sequence has just preempted it, or is about to.
            count = self._make_room(sequence, counts.item(span), just_reserved, forward)
            counts[span] = count
            if not count:
                # The victim gets no step either, so that it can be preempted. The others go on.
                counts[rows == self.blocks.victim_for(sequence).row] = 0
                self.is_starved = True
        if not self.is_starved and len(self.running) == running_before:
            return rows, counts
        fits = (counts > 0) & (table.occupant[rows] != VACANT)
        return rows[fits], counts[fits]

    def _make_room(
        self, sequence: Sequence, count: int, just_reserved: list[Sequence], forward: Forward
    ) -> int:
        """Returns how many of so many further tokens it has blocks for."""
        start = self.table.scheduled_of(sequence)
        while True:
            reached = self.blocks.grow(sequence, start + count, forward)
            if reached > start or not self.blocks.preempt_for(sequence, just_reserved):
                return reached - start

    def _make_step(self, rows: Ints, counts: Ints, forward: Forward) -> Step:
        table = self.table
        sequences: list[Sequence] = table.sequence[rows].tolist()
        starts = table.scheduled[rows]
        stops = starts + counts

        # Most spans are the last token of a stream, which may still be pending on the device.
        pending = table.pending[rows]
        is_pending = pending != NOT_PENDING
        tokens = np.where(is_pending, pending_token(pending), table.last_token[rows])
        is_usual = table.is_stream[rows] & (starts + 1 >= table.length[rows])
        only_decodes = True
        reads_only_ends = not self._has_draft_head
        if unusual_spans := (~is_usual).nonzero()[0].tolist():
            tokens = tokens.repeat(counts)
            ends = counts.cumsum()
            for span in unusual_spans:
                sequence = sequences[span]
                stop = stops.item(span)
                if known := sequence.tokens[starts.item(span) : stop]:
                    tokens[ends[span] - counts[span] : ends[span]] = known
                goes_on_here = sequence.outbound is None and stop >= len(sequence.tokens)
                only_decodes &= goes_on_here and not table.is_prefilling(sequence)
                reads_only_ends &= not sequence.needs_prompt_logprobs

        table.scheduled[rows] = stops
        step = Step(
            forward=Forward(
                rows=rows,
                starts=starts,
                counts=counts,
                tokens=tokens,
                new_rows=forward.new_rows,
                new_blocks=forward.new_blocks,
                reads_only_ends=reads_only_ends,
            ),
            sequences=sequences,
            rows=rows,
            occupants=table.occupant[rows],
            stops=stops,
            prefilling=[n.request for n in forward.new_rows if n.known_tokens == n.prompt_tokens],
            handed_over=table.take_handed_over(),
            only_decodes=only_decodes,
            has_pending_tokens=bool(np.count_nonzero(is_pending)),
        )
        if self.images.claims:
            self.images.add_to(step)
        self.adapters.add_to(step)
        return step

    def _fence(self, rows: Ints) -> int:
        """The copy that a step of these rows must wait for, or 0."""
        fence = int(self.table.fence[rows].max())
        return fence if fence > self._cache.copies.finished else 0
