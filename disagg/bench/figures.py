"""Reduces streams to the figures that are reported."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from disagg.bench.splits import Splits
from disagg.bench.stages import Breakdown
from disagg.bench.stream import Limits, Stream, throughput


@dataclass(frozen=True)
class Spread:
    median_ms: float
    p99_ms: float
    longest_ms: float


@dataclass(frozen=True)
class Figures:
    requests: int
    failed: int
    in_time: int
    prompt_tokens: int
    answer_tokens: int
    first_token: Spread | None  # TTFT
    gap: Spread | None  # inter-token latency (ITL)
    tokens_per_s: float
    stream_tokens_per_s: float | None  # of the median stream, after its first token
    tpot: Spread | None  # each request's time per output token


@dataclass(frozen=True)
class Trial:
    requests_per_s: float
    passed: bool
    figures: Figures


@dataclass(frozen=True)
class Goodput:
    requests_per_s: float  # the highest rate that passed, or 0
    fails_at_per_s: float | None
    trials: list[Trial]


@dataclass(frozen=True)
class Result:
    workload: str
    server: str
    figures: Figures
    rounds: list[Figures]
    stages: Breakdown | None
    splits: Splits | None  # of the requests in `figures`
    goodput: Goodput | None = None


def reduce(rounds: Sequence[Sequence[Stream]], limits: Limits) -> Figures:
    """Throughput is the median round's. Everything else is over all the rounds' requests."""
    streams = [stream for each in rounds for stream in each]
    spans = [(s.tokens, sum(s.itls_s)) for s in streams if s.tokens]
    paces = [(tokens - 1) / span_s for tokens, span_s in spans if span_s]
    return Figures(
        len(streams),
        sum(bool(s.error) for s in streams),
        sum(s.meets(limits) for s in streams),
        sum(s.prompt_tokens for s in streams),
        sum(s.tokens for s in streams),
        _spread([s.ttft_s for s in streams if s.arrivals_s]),
        _spread([itl_s for s in streams for itl_s in s.itls_s]),
        statistics.median(map(throughput, rounds)),
        statistics.median(paces) if paces else None,
        _spread([s.tpot_s for s in streams if s.tokens > 1]),
    )


def _spread(times_s: list[float]) -> Spread | None:
    if not times_s:
        return None
    times_ms = sorted(1e3 * time_s for time_s in times_s)
    p99_ms = times_ms[math.ceil(0.99 * len(times_ms)) - 1]
    return Spread(statistics.median(times_ms), p99_ms, times_ms[-1])
