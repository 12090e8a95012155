"""Finds a layout's goodput: the highest rate at which 90% of requests meet the goals."""

import bisect
import logging
import math
import statistics
from dataclasses import dataclass, replace

import numpy as np

from disagg.bench.endpoint import Shape
from disagg.bench.stream import Limits
from disagg.plan.layouts import Layout, cell
from disagg.plan.simulation import Answer, Simulation, Spec
from disagg.plan.workload import Workload
from workers.protocol import Role

log = logging.getLogger(__name__)

IN_TIME = 0.9
_LIFETIMES = 3  # of a request, in a trial. The first only fills the batches.
_FEWEST = 240  # requests in a trial
_MOST_TRIALS = 12
_IDLE = 0.003  # of the bound: a rate at which requests hardly meet
_KEPT_UP = 0.88  # of the offered rate. Below it, only the trial's end saved it from its queue.


@dataclass(frozen=True)
class Trial:
    """Its rates are the whole layout's, and its times are medians."""

    offered_rps: float
    served_rps: float  # It is less if the queue grew.
    in_time: float  # the share of requests
    output_tokens_per_s: float
    ttft_ms: float
    itl_ms: float
    tpot_ms: float
    bottleneck: str

    @property
    def passes(self) -> bool:
        return self.in_time >= IN_TIME and self.served_rps >= _KEPT_UP * self.offered_rps


@dataclass(frozen=True)
class Verdict:
    layout: Layout
    capacity_rps: float  # the highest rate that passed, or 0
    shown: Trial  # at the rate asked for, or else at that one
    bottleneck: str
    trials: list[Trial]


@dataclass(frozen=True)
class Judge:
    workload: Workload
    limits: Limits
    rate: float | None
    is_curve: bool = False  # whether to add trials at low rates
    workers: int = 4  # that are simulated, if a layout has more
    precision: float = 1.08  # between a rate that passes and one that fails
    tokens: float = 60_000  # about how many a trial generates

    def __call__(self, layout: Layout) -> Verdict:
        trials, rate = list[Trial](), 0.85 * layout.bound.rate
        low, high = 0.0, math.inf
        while len(trials) < _MOST_TRIALS and high > self.precision * low:
            trials.append(trial := self.trial(layout, rate))
            low, high = (rate, high) if trial.passes else (low, rate)
            leap = 1.15**2 ** (len(trials) - 1)
            if low and high < math.inf:
                rate = math.sqrt(low * high)
            elif rate < _IDLE * layout.bound.rate and not low:
                break
            else:
                rate = low * min(leap, 3) if low else high / min(leap, 10)
        trials += [self.trial(layout, low * share) for share in (0.2, 0.5) if self.is_curve and low]
        trials.sort(key=lambda trial: trial.offered_rps)
        passed = [trial for trial in trials if trial.passes]
        best = max(passed, key=lambda trial: trial.served_rps, default=trials[0])
        failed = next((trial for trial in trials if not trial.passes), trials[-1])
        shown = self.trial(layout, self.rate) if self.rate else best
        return Verdict(layout, best.served_rps * bool(passed), shown, failed.bottleneck, trials)

    def trial(self, layout: Layout, rate: float) -> Trial:
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # A trial past the limit is expected to preempt.
        try:
            trial = self._simulate(layout, rate)
        finally:
            logging.disable(disabled)
        outcome = "passes" if trial.passes else "fails"
        log.info("%s: %s at %s requests/s", layout.name, outcome, short(rate))
        return trial

    def _simulate(self, layout: Layout, rate: float) -> Trial:
        is_shared = layout.specs[Role.GENERATION].costs.is_shared
        specs, cells = cell(layout, layout.ranks if is_shared else self.workers)
        prompt, _, answer = self.workload.means
        count = min(rate, 1.5 * layout.bound.rate) / cells * _LIFETIMES * layout.bound.lifetime_s
        wanted = max(math.sqrt(count * answer / self.tokens), _FEWEST * answer / self.tokens)
        stride = max(1, int(min(wanted + 0.5, layout.bound.streams / 12, answer / 24)))
        specs = {role: _strided(spec, stride, prompt, answer) for role, spec in specs.items()}
        count = max(
            _FEWEST, count / stride, min(count, self.tokens / (answer / stride + prompt / 12))
        )
        whole = self.workload.arrivals(rate / cells, int(count), round(cells))
        arrivals = [
            each._replace(
                shape=Shape(each.shape.prompt_tokens, -(-each.shape.answer_tokens // stride))
            )
            for each in whole
        ]
        simulation = Simulation(specs, layout.router)
        answers = simulation.run(arrivals)[len(arrivals) // _LIFETIMES :]
        ttfts_s = np.array([each.times_s[0] - each.arrival.at_s for each in answers])
        itls_s = [np.diff(each.times_s) for each in answers]
        # Once the last request has come, the batches only empty.
        steady = [bisect.bisect(each.times_s, arrivals[-1].at_s) for each in answers]
        seen_s = np.concatenate([each[: max(1, n)] for each, n in zip(itls_s, steady, strict=True)])
        lengths = [each.shape.answer_tokens for each in whole[-len(answers) :]]
        tpots_s = np.array(list(map(_tpot_s, itls_s, lengths)))
        began = ttfts_s <= self.limits.first_token_s
        kept_pace = np.array([each.max(initial=0) <= self.limits.gap_s for each in itls_s])
        kept_pace &= tpots_s <= self.limits.tpot_s
        # The first ITL has any KV transfer in it. Of the others, only one in `stride` was seen.
        smooth = np.mean([each[1:].max(initial=0) <= self.limits.gap_s for each in itls_s])
        unseen_smooth = smooth ** (stride - 1)
        late = 1 - np.mean(began)
        rough = 1 - np.mean(kept_pace) * unseen_smooth
        served = rate * _kept_up(answers)
        slots = layout.specs[Role.GENERATION].settings.batch_slots
        (lacking, ticks), *_ = *simulation.shortages.most_common(1), ("", 0)
        if ticks <= simulation.ticks / 8:
            lacking = "prefill" if late >= rough else "decode"
        elif specs[Role.GENERATION].quota_tokens < (prompt + answer) * slots:
            lacking = lacking.replace("batch slots", "KV cache")
        return Trial(
            rate,
            served,
            float(np.mean(began & kept_pace) * unseen_smooth),
            served * answer,
            1e3 * float(np.median(ttfts_s)),
            1e3 * float(np.median(seen_s)) if len(seen_s) else 0.0,
            1e3 * float(np.median(tpots_s)),
            lacking,
        )


def _strided(spec: Spec, stride: int, prompt: float, answer: float) -> Spec:
    """Each stream will stand for `stride` of them, for as many times shorter.

    Prompts, their rate and a step's work stay as they are, with far fewer tokens to simulate.
    """
    if stride == 1:
        return spec
    most = min(spec.settings.batch_slots, spec.quota_tokens / (prompt + answer))
    slots = math.ceil(most / stride / spec.settings.dp_size)
    settings = replace(spec.settings, max_batch_size=slots)
    return replace(spec, settings=settings, stride=stride, unseen=(answer - answer / stride) / 2)


def _tpot_s(itls_s: np.ndarray, tokens: int) -> float:
    """Of an answer of so many tokens. A KV transfer is in its first ITL alone."""
    if len(itls_s) < 2:
        return float(itls_s.sum())
    return float(itls_s[0] + (tokens - 2) * itls_s[1:].mean()) / (tokens - 1)


def _kept_up(answers: list[Answer]) -> float:
    """The share of the offered rate at which first tokens came."""
    third = len(answers) // 3
    ends = answers[:third], answers[-third:]
    came_s = [statistics.fmean(answer.arrival.at_s for answer in end) for end in ends]
    began_s = [statistics.fmean(answer.times_s[0] for answer in end) for end in ends]
    offered_s = came_s[1] - came_s[0]
    return offered_s / max(offered_s, began_s[1] - began_s[0]) if offered_s else 1.0


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
