"""The cost model of a step, fitted as the worker runs, and the prefill that an ITL goal allows.

A *mixed* step is one with prefill in it. Times are averaged by the kind of step, so that many
decode steps displace no prefill's time, and `cost_fit.py` fits the model to those means.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workers.pacing import DEFAULT_GOAL, LEAST_CHUNK_TOKENS, Pacing, spare_s
from workers.scheduler.cost_fit import TimedKind, fit
from workers.step_cost import StepCost
from workers.steps import Forward

_FIRST_CHUNK_TOKENS = 32
_FIRST_CHUNK_TOKENS_WITH_A_GOAL = 4  # One step that is too long would make every stream late.
_SHALLOW_TOKENS = 1024
_REMEMBERED_STEPS = 8  # of each kind
_FIT_EVERY = 32  # decode steps
_HALF_LIFE_STEPS = 64  # of a kind's weight in the fit
_LEAST_WEIGHT = 0.05


def work_in(step: Forward) -> tuple[int, int, float]:
    """Its tokens, context and pairs, as `StepCost.step_s` takes them."""
    pairs = 0.0
    if len(step.tokens) > len(step.rows):
        for span in (step.counts > 1).nonzero()[0].tolist():
            count = step.counts.item(span)
            pairs += count * (step.starts.item(span) + count / 2)
    return len(step.tokens), int(np.add.reduce(step.starts)), pairs


class _Kind(NamedTuple):
    is_mixed: bool
    size: int  # the bits in its number of tokens
    # Early and late chunks stay apart, or the fit could not tell a token's time from a pair's.
    depth: int


@dataclass(slots=True)
class _Mean:
    """Of the recent steps of one kind."""

    tokens: float
    context: float
    pairs: float
    took_s: float
    steps: int = 0
    last_step: int = 0

    def add(self, tokens: int, context: int, pairs: float, took_s: float) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, _REMEMBERED_STEPS)
        self.tokens += (tokens - self.tokens) * weight
        self.context += (context - self.context) * weight
        self.pairs += (pairs - self.pairs) * weight
        self.took_s += (took_s - self.took_s) * weight


class CostModel:
    def __init__(self, itl_goal_s: float | None, stages: int = 1, chosen_share: float = 0) -> None:
        """`chosen_share` is of the model's experts, if it has any, by one token."""
        self._chosen_share = chosen_share
        self.cost = StepCost()
        # These two are zero until such work has been timed.
        self.decode_step_s = 0.0
        self.prefill_token_s = 0.0
        # A pipeline has a step in flight for each stage, and a stream's gap spans all of them.
        self._step_goal_s = itl_goal_s and itl_goal_s / stages
        self._stages = stages
        self._first_chunk_tokens = (
            _FIRST_CHUNK_TOKENS_WITH_A_GOAL if itl_goal_s else _FIRST_CHUNK_TOKENS
        )
        self._means: dict[_Kind, _Mean] = {}
        self._steps = 0
        self._largest_mixed_step = 0
        self._last_decode: tuple[int, int] | None = None  # its tokens and context

    @property
    def itl_goal_s(self) -> float:
        return self._stages * (self._step_goal_s or DEFAULT_GOAL * self.decode_step_s)

    def observe(self, step: Forward, took_s: float) -> None:
        # An engine that was late hears of two steps at once, and the second seems to take no time.
        if took_s <= 0:
            return
        decodes_s = [mean.took_s for kind, mean in self._means.items() if not kind.is_mixed]
        took_s = max(took_s, min(decodes_s, default=0) / 2)

        tokens, context, pairs = work_in(step)
        is_mixed = tokens > len(step.rows)
        depth = (int(pairs) // tokens // _SHALLOW_TOKENS).bit_length()
        kind = _Kind(is_mixed, tokens.bit_length(), depth)
        mean = self._means.setdefault(kind, _Mean(tokens, context, pairs, took_s))
        # One step that was held up, as when the process was paused, moves the mean little.
        usual_s = max(mean.took_s, self.cost.step_s(tokens, context, pairs))
        mean.add(tokens, context, pairs, min(took_s, 3 * usual_s))
        self._steps += 1
        mean.last_step = self._steps

        if is_mixed:
            self._largest_mixed_step = max(self._largest_mixed_step, tokens)
        else:
            self._last_decode = tokens, context
        if is_mixed or mean.steps <= 2 or self._steps % _FIT_EVERY == 0:
            self._fit()

    def prefill_tokens(self, streams: int, context: int, start: int) -> int:
        """How many tokens from `start` may join a step of streams that have so much context."""
        if not self.prefill_token_s:
            return self._first_chunk_tokens
        if not self.decode_step_s:
            # A step with one token for each sequence is timed as a decode. Under a steady load of
            # prompts, no other step would ever be.
            return 1
        cost = self.cost
        pacing = Pacing(
            decode_s=cost.step_s(streams, context),
            itl_goal_s=self._step_goal_s,
            mixed_s=cost.mixed_s,
            unread_experts_s=cost.unread_experts_s(streams),
            chosen_share=cost.chosen_share,
            token_s=cost.token_s + cost.pair_s * start,
        )
        chunk_s = pacing.chunk_s
        tokens = self._tokens_in(chunk_s, start)
        if self._step_goal_s:
            chunk_s = max(chunk_s / 2, chunk_s - self._overrun_s(streams + tokens))
            tokens = self._tokens_in(chunk_s, start)
        # The fit says little of steps that are far larger than any that it has seen.
        most = 4 * max(self._largest_mixed_step, self._first_chunk_tokens)
        return max(LEAST_CHUNK_TOKENS, min(int(tokens), most))

    def slowest_step_s(self, decode_s: float) -> float:
        """How long prefill or drafts may make a step whose decoding alone would take so long."""
        return decode_s + spare_s(decode_s, self._step_goal_s)

    def _mixed_means(self) -> list[_Mean]:
        return [mean for kind, mean in self._means.items() if kind.is_mixed]

    def _tokens_in(self, chunk_s: float, start: int) -> float:
        """A chunk also attends to itself, so its time is quadratic in its tokens."""
        cost = self.cost
        linear_s = cost.token_s + cost.pair_s * start
        return 2 * chunk_s / (linear_s + math.sqrt(linear_s**2 + 2 * cost.pair_s * chunk_s))

    def _overrun_s(self, tokens: float) -> float:
        """The most by which mixed steps of about this size took longer than the fit says.

        A step's time is not linear in its tokens, and the fit favours the sizes seen last.
        """
        overrun_s = 0.0
        for mean in self._mixed_means():
            if tokens / 2 <= mean.tokens <= 2 * tokens:
                fitted_s = self.cost.step_s(mean.tokens, mean.context, mean.pairs)
                overrun_s = max(overrun_s, mean.took_s - fitted_s)
        return overrun_s

    def _fit(self) -> None:
        timed = []
        for kind, mean in self._means.items():
            age = self._steps - mean.last_step
            weight = max(_LEAST_WEIGHT, 0.5 ** (age / _HALF_LIFE_STEPS))
            work = mean.tokens, mean.context, mean.pairs
            timed.append(TimedKind(*work, kind.is_mixed, mean.took_s, weight))
        self.cost = fit(timed, self._chosen_share)
        if self._last_decode:
            self.decode_step_s = self.cost.step_s(*self._last_decode)
        if mixed := self._mixed_means():
            largest = max(mixed, key=lambda mean: (mean.tokens, mean.context))
            pairs_per_token = largest.pairs / largest.tokens
            self.prefill_token_s = self.cost.token_s + self.cost.pair_s * pairs_per_token
