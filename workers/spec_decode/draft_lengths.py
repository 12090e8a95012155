"""Chooses each step's draft lengths: those that give the most tokens a second, be they zero.

Each token that could be drafted is a candidate, with its chance of being accepted. The likeliest
candidates are taken for as long as they add more to the step's tokens than to its time.

A stream's next draft needs its last token, which under overlap the host sees a step late. So either
the whole batch gives up overlap, or the streams that draft sit out every other step.
"""

from dataclasses import dataclass

import numpy as np

from workers.scheduler.cost import CostModel
from workers.scheduler.rows import RowTable
from workers.settings import WorkerSettings
from workers.spec_decode.proposer import Chances, Proposer
from workers.spec_decode.step_times import StepKind, StepTimes
from workers.steps import Forward, Ints

_LEAST_GAIN = 1.03  # Drafts disturb overlap, so they must promise at least this many times more.
_FULL = 0.6  # A batch is full once this share of its step's time grows with its tokens.
_PLAIN_EVERY = 64  # steps, so that the cost model stays true and a draft model is scored
_FEW_STREAMS = 0.25  # The batch keeps its overlap if at most this share of it drafts.
# What a large batch gains from drafts changes slowly, and to plan for it costs the host much. So
# after two plans in a row with no draft, it goes unplanned for some steps.
_LARGE_BATCH = 64
_STREAMS_PER_UNPLANNED_STEP = 8
_MOST_UNPLANNED_STEPS = 32

# Until a kind of step has been timed, we hope that it adds only this share of a plain step for a
# token in each stream, and this share for each pass of a draft model.
_HOPED_FOR_A_TOKEN = 0.02
_HOPED_FOR_A_PASS = 0.05
_REMEMBERED_PASSES = 8
# Such tries are paid for from a credit, which is counted in plain steps. Accepted tokens add to it,
# and so does a small allowance from every step.
_FIRST_CREDIT = 1.0
_MOST_CREDIT = 16.0
_ALLOWANCE = 0.01


@dataclass(frozen=True, slots=True)
class DraftPlan:
    lengths: Ints  # for each stream of the step
    keeps_overlap: bool  # If so, the streams that draft sit out the next step.


@dataclass(frozen=True, slots=True)
class _Batch:
    """What a plain step of the batch costs. Times are in such steps."""

    streams: int
    token_share: float  # what one more token adds, by the cost model
    slowest: float  # the longest step that meets the ITL goal


@dataclass(frozen=True, slots=True)
class _Choice:
    gain: float  # in tokens a second, over a plain step
    streams: Ints  # for each candidate that is taken


class DraftLengths:
    def __init__(
        self,
        settings: WorkerSettings,
        table: RowTable,
        proposer: Proposer,
        costs: CostModel,
        replays: bool,
    ) -> None:
        """With `replays`, accepted tokens run again in the next step, for a recurrent state."""
        assert settings.speculation is not None
        self._has_model = settings.speculation.has_model
        self._longest = settings.speculation.max_draft_len
        # A CPU's steps run on the host's own cores, so overlap hides next to nothing there.
        self._overlap_pays = (
            settings.overlap and settings.pipeline_parallel == 1 and settings.device != "cpu"
        )
        self._table = table
        self._proposer = proposer
        self._costs = costs
        self._replays = replays
        self._times = StepTimes()
        self._steps = 0
        self._credit = _FIRST_CREDIT
        self._pass_share = _HOPED_FOR_A_PASS
        self._passes_timed = 0
        self._fruitless_plans = 0
        self._unplanned_steps = 0

    @property
    def is_probing(self) -> bool:
        """Whether the next step must be a plain one."""
        return self._steps % _PLAIN_EVERY == _PLAIN_EVERY - 1

    def plan(self, rows: Ints, spare_tokens: int) -> DraftPlan | None:
        """For the streams that make up a step. None if no draft is worth its time."""
        if self._unplanned_steps:
            self._unplanned_steps -= 1
            return None
        batch = self._batch(rows)
        if batch is None:
            return None
        plan = self._plan(rows, batch, spare_tokens)
        self._fruitless_plans = 0 if plan else self._fruitless_plans + 1
        if self._fruitless_plans >= 2 and batch.streams >= _LARGE_BATCH:
            rest = batch.streams // _STREAMS_PER_UNPLANNED_STEP
            self._unplanned_steps = min(rest, _MOST_UNPLANNED_STEPS)
        return plan

    def observe(self, step: Forward, passes: int, took_s: float) -> bool:
        """Returns whether the step speculated, and so says nothing of a plain one's cost."""
        streams = len(step.rows)
        has_speculated = bool(self._costs.decode_step_s and (step.drafts or passes > 1))
        # A probe goes on until it has had a step that only decodes.
        if has_speculated or not self.is_probing or len(step.tokens) == streams:
            self._steps += 1
        self.earn(_ALLOWANCE)
        if not has_speculated:
            return False

        context = int(step.starts.sum())
        plain_s = self._costs.cost.step_s(streams, context)
        slowdown = took_s / plain_s
        self.earn(1 - min(slowdown, _MOST_CREDIT / 2))
        if passes > 1:
            without_passes = self._costs.cost.step_s(len(step.tokens), context) / plain_s
            self._observe_pass((slowdown - without_passes) / (passes - 1))
        kind = StepKind(streams, len(step.tokens) - streams, passes)
        self._times.observe(kind, slowdown, self._steps)
        return True

    def earn(self, steps: float) -> None:
        """An accepted token for each stream is worth one plain step."""
        self._credit = min(self._credit + steps, _MOST_CREDIT)

    def _observe_pass(self, share: float) -> None:
        self._passes_timed = min(self._passes_timed + 1, _REMEMBERED_PASSES)
        self._pass_share += (min(max(share, 0), 1) - self._pass_share) / self._passes_timed

    def _batch(self, rows: Ints) -> _Batch | None:
        """None if this step is to have no drafts, however good they would be."""
        if self.is_probing or not self._costs.decode_step_s:
            return None
        cost = self._costs.cost
        streams = len(rows)
        context = int(self._table.scheduled[rows].sum())
        plain_s = cost.step_s(streams, context)
        token_s = cost.step_s(streams + 1, context) - plain_s
        token_share = (token_s + cost.pair_s * context / streams) / plain_s
        if streams > 1 and streams * token_share > _FULL:
            return None
        return _Batch(streams, token_share, self._costs.slowest_step_s(plain_s) / plain_s)

    def _plan(self, rows: Ints, batch: _Batch, spare_tokens: int) -> DraftPlan | None:
        chances = self._proposer.chances(rows, self._longest)
        if 1 + chances.sum() / batch.streams <= _LEAST_GAIN:
            return None
        # The step draws one token after the draft, and the answer must have room for that too.
        room = (self._table.max_length - self._table.length)[rows] - 1
        chances[np.arange(self._longest) >= room[:, None]] = 0

        choice = self._choose(chances, batch, spare_tokens)
        lengths = np.bincount(choice.streams, minlength=batch.streams)
        drafting = int(np.count_nonzero(lengths))
        are_few = drafting < batch.streams and drafting <= max(1, _FEW_STREAMS * batch.streams)
        keeps_overlap = self._overlap_pays and are_few
        if keeps_overlap:
            # To sit out a step costs a stream one token, so its draft must promise more than that.
            is_taken = np.arange(self._longest) < lengths[:, None]
            lengths[(chances * is_taken).sum(axis=1) <= 1] = 0
        return DraftPlan(lengths, keeps_overlap) if lengths.any() else None

    def _choose(self, chances: Chances, batch: _Batch, spare_tokens: int) -> _Choice:
        depths, streams = chances.T.nonzero()
        candidates = chances[streams, depths]
        orders = [np.argsort(-candidates, kind="stable")]
        if self._has_model:
            # Each further depth costs a draft model a pass, so even lengths may beat the likeliest.
            orders.append(np.lexsort((-candidates, depths)))
        choices = []
        for order in orders:
            order = order[:spare_tokens]
            gain, taken = self._best_count(candidates[order], depths[order], batch)
            choices.append(_Choice(gain, streams[order[:taken]]))
        return max(choices, key=lambda choice: choice.gain)

    def _best_count(self, chances: Chances, depths: Ints, batch: _Batch) -> tuple[float, int]:
        """The most that some leading candidates gain over a plain step, and how many those are."""
        accepted_by = chances.cumsum()
        passes_by = np.maximum.accumulate(depths) + 1 if self._has_model else np.zeros_like(depths)
        hoped_for_a_token = max(batch.token_share / 2, _HOPED_FOR_A_TOKEN / batch.streams)
        best_gain = _LEAST_GAIN
        best_count = 0
        slowdown = 1.0
        last = StepKind(batch.streams, 0, 1)  # A draft model's first pass runs in any step.
        for count in _counts_to_try(passes_by):
            accepted = accepted_by.item(count - 1)
            passes = passes_by.item(count - 1)
            replayed = round(accepted) if self._replays else 0
            kind = StepKind(batch.streams, count + replayed, passes)
            timed = self._times.slowdown(kind, self._steps)
            if timed is None:
                slowdown += hoped_for_a_token * (count - last.extra_tokens)
                slowdown += self._pass_share * max(0, passes - last.passes)
            else:
                slowdown = timed
            last = StepKind(batch.streams, count, passes)
            gain = (1 + accepted / batch.streams) / slowdown
            may_try = timed is not None or self._credit > 0
            if may_try and slowdown <= batch.slowest and gain > best_gain:
                best_gain = gain
                best_count = count
        return best_gain, best_count


def _counts_to_try(passes_by: Ints) -> list[int]:
    """The largest count of candidates for each `StepKind`, since it gains most in that time."""
    total = len(passes_by)
    counts = {total} if total else set()
    count = 1
    while count < total:
        counts.add(count)
        count += 1 << max(0, (count + 1).bit_length() - 3)
    if total and passes_by[-1] > 1:
        counts.update((np.diff(passes_by).nonzero()[0] + 1).tolist())
    return sorted(counts)
