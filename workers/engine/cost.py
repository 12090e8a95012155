"""The cost model of a step, fitted as the worker runs, and the prefill that an ITL goal allows."""

import math
from dataclasses import dataclass

import numpy as np

from workers.engine.steps import Forward
from workers.step_cost import DEFAULT_GOAL, StepCost, spare_s

_FIRST_CHUNK_TOKENS = 32
_SHALLOW_TOKENS = 1024
_MEMORY_STEPS = 8  # of each size
_FIT_EVERY = 32  # decode steps
_FIXED, _TOKEN, _CONTEXT, _PAIR, _MIXED = range(5)  # the parts, in the order of `StepCost`


def work_in(step: Forward) -> tuple[int, int, float]:
    """Its tokens, context and pairs, as `StepCost.step_s` takes them."""
    is_mixed = len(step.tokens) > len(step.rows)
    spans = zip(step.starts, step.counts, strict=True) if is_mixed else ()
    pairs = sum(count * (start + count / 2) for start, count in spans if count > 1)
    return len(step.tokens), sum(step.starts), pairs


@dataclass(slots=True)
class _Mean:
    """Of recent steps of about one size: their tokens, context, pairs and time."""

    values: list[float]
    steps: int = 0
    last_step: int = 0


class CostModel:
    """Times are averaged by step size, so that many decode steps displace no prefill's time."""

    def __init__(self, itl_goal_s: float | None, stages: int = 1) -> None:
        self.cost = StepCost()
        self.decode_step_s = self.prefill_token_s = 0.0  # zero until such work has been timed
        # A pipeline has a step in flight for each stage, and a stream's gap spans all of them.
        self._step_goal_s = itl_goal_s and itl_goal_s / stages
        self._stages = stages
        self._means: dict[tuple[bool, int, int], _Mean] = {}
        self._steps = self._largest_prefill = 0
        self._decode_load: tuple[float, float] | None = None

    @property
    def itl_goal_s(self) -> float:
        return self._stages * (self._step_goal_s or DEFAULT_GOAL * self.decode_step_s)

    def observe(self, step: Forward, took_s: float) -> None:
        # An engine that was late hears of two steps at once, and the second seems to take no time.
        if took_s <= 0:
            return
        decodes_s = [mean.values[-1] for key, mean in self._means.items() if not key[0]]
        took_s = max(took_s, min(decodes_s, default=0) / 2)
        tokens, context, pairs = work_in(step)
        is_mixed, values = tokens > len(step.rows), [tokens, context, pairs, took_s]
        # Early and late chunks stay apart, or the fit could not tell a token's time from a pair's.
        depth = (int(pairs) // tokens // _SHALLOW_TOKENS).bit_length()
        mean = self._means.setdefault((is_mixed, tokens.bit_length(), depth), _Mean(values))
        # One step that was held up, as when the process was paused, moves the mean little.
        values[-1] = min(took_s, 3 * max(mean.values[-1], self.cost.step_s(tokens, context, pairs)))
        self._steps += 1
        mean.steps, mean.last_step = mean.steps + 1, self._steps
        weight = 1 / min(mean.steps, _MEMORY_STEPS)
        mean.values = [
            old + (new - old) * weight for old, new in zip(mean.values, values, strict=True)
        ]
        if is_mixed:
            self._largest_prefill = max(self._largest_prefill, tokens)
        else:
            self._decode_load = tokens, context
        if is_mixed or mean.steps <= 2 or not self._steps % _FIT_EVERY:
            self._fit()

    def prefill_tokens(self, streams: int, context: int, position: int) -> int:
        """How many tokens from `position` may join a step of streams that have so much context."""
        cost = self.cost
        if not self.prefill_token_s:
            return _FIRST_CHUNK_TOKENS
        if not self.decode_step_s:
            # A step with one token for each sequence is timed as a decode. Under a steady load of
            # prompts, no other step would ever be.
            return 1
        decode_s = cost.step_s(streams, context)
        chunk_s = spare_s(decode_s, self._step_goal_s, cost.mixed_s)
        tokens = self._tokens_in(chunk_s, position)
        if self._step_goal_s:
            chunk_s = max(chunk_s / 2, chunk_s - self._overrun_s(streams + tokens))
            tokens = self._tokens_in(chunk_s, position)
        # The fit says little of steps that are far larger than any that it has seen.
        return max(2, min(int(tokens), 4 * max(self._largest_prefill, _FIRST_CHUNK_TOKENS)))

    def _tokens_in(self, chunk_s: float, position: int) -> float:
        """A chunk also attends to itself, so its time is quadratic in its tokens."""
        cost = self.cost
        linear_s = cost.token_s + cost.pair_s * position
        return 2 * chunk_s / (linear_s + math.sqrt(linear_s**2 + 2 * cost.pair_s * chunk_s))

    def _overrun_s(self, tokens: float) -> float:
        """The most by which steps with prefill of about this size took longer than the fit says.

        A step's time is not linear in its tokens, and the fit favours the sizes seen last.
        """
        overruns_s = [0.0]
        for (is_mixed, _, _), mean in self._means.items():
            size, context, pairs, took_s = mean.values
            if is_mixed and tokens / 2 <= size <= 2 * tokens:
                overruns_s.append(took_s - self.cost.step_s(size, context, pairs))
        return max(overruns_s)

    def slowest_step_s(self, decode_s: float) -> float:
        """How long prefill or drafts may make a step whose decoding alone would take so long."""
        return decode_s + spare_s(decode_s, self._step_goal_s)

    def _fit(self) -> None:
        """Least squares of the relative error, with no negative part. Recent sizes weigh most."""
        means = self._means.values()
        *columns, times_s = np.array([[1, *mean.values] for mean in means]).T
        columns.append(np.array([key[0] for key in self._means], dtype=float))
        ages = np.array([self._steps - mean.last_step for mean in means])
        weights = np.maximum(0.05, 0.5 ** (ages / 64)) / np.maximum(times_s, 1e-9)
        # Fit at most one part for each size of step. From one prefill alone, fit the tokens' part.
        if self._decode_load:
            order = [_FIXED, _TOKEN, _PAIR, _MIXED, _CONTEXT]
        elif len(means) > 1:
            order = [_FIXED, _TOKEN, _PAIR, _CONTEXT]
        else:
            order = [_TOKEN]
        kept = [part for part in order if columns[part].any()][: len(means)]
        while True:
            scaled = np.array([columns[part] * weights for part in kept]).T
            norms = np.linalg.norm(scaled, axis=0)
            fit = np.linalg.lstsq(scaled / norms, times_s * weights, rcond=1e-3)[0] / norms
            if fit.min() >= 0:
                break
            # If the fixed part is negative, attention's parts may have taken its time.
            negative = max(np.flatnonzero(fit < 0))
            del kept[negative if negative or len(kept) <= 2 else -1]
        parts = dict(zip(kept, fit.tolist(), strict=True))
        # No token is free, so no step's time is zero.
        parts[_TOKEN] = max(parts.get(_TOKEN, 0.0), 1e-9)
        self.cost = cost = StepCost(*(parts.get(part, 0.0) for part in range(5)))
        if self._decode_load:
            self.decode_step_s = cost.step_s(*self._decode_load)
        if prefills := [mean.values for key, mean in self._means.items() if key[0]]:
            tokens, _, pairs, _ = max(prefills)
            self.prefill_token_s = cost.token_s + cost.pair_s * pairs / tokens
