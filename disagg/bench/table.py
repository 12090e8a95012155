"""The results as text."""

import dataclasses
from collections.abc import Iterator, Sequence

from disagg import client
from disagg.bench.figures import Goodput, Result, Spread
from disagg.bench.splits import Splits
from disagg.bench.stages import Breakdown
from disagg.bench.stream import Limits
from router.observability.explanations import EXPLANATIONS

_HEAD = [
    ["", "", "TTFT, ms", "ITL, ms", "TPOT, ms", "TOKENS/S", "", "", "", "GOODPUT,"],
    ["WORKLOAD", "SERVER", *["median/p99/max"] * 3, "all", "each", "IN TIME", "FAILED", "req/s"],
]


def lines(results: Sequence[Result], limits: Limits) -> Iterator[str]:
    rows = [*_HEAD, *map(_row, results)]
    if any(result.splits for result in results):
        column = ["", "SPLIT", *(_share_split(result.splits) for result in results)]
        rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
    yield from client.aligned(rows)
    yield ""
    yield f"In time: {limits}."
    for result in results:
        if result.goodput:
            yield f"goodput, {result.server}: {_bounds(result.goodput)}."
    for result in results:
        if result.stages:
            yield f"{result.workload}, {result.server}: {_bottleneck(result.stages)}."
        if result.splits:
            for sentence in _why_not_split(result.splits):
                yield f"{result.workload}, {result.server}: {sentence}."


def _row(result: Result) -> list[str]:
    figures, each = result.figures, result.figures.stream_tokens_per_s
    return [
        result.workload,
        result.server,
        _times(figures.first_token),
        _times(figures.gap),
        _times(figures.tpot),
        f"{figures.tokens_per_s:.1f}",
        f"{each:.1f}" if each else "-",
        f"{figures.in_time}/{figures.requests}",
        str(figures.failed),
        f"{result.goodput.requests_per_s:.3g}" if result.goodput else "-",
    ]


def _times(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return " / ".join(f"{ms:.{int(ms < 100)}f}" for ms in dataclasses.astuple(spread))


def _share_split(splits: Splits | None) -> str:
    return f"{splits.split}/{splits.known}" if splits else "-"


def _why_not_split(splits: Splits) -> Iterator[str]:
    for reason, requests in splits.not_split.items():
        # A server of another version may have a reason that this one has no words for.
        because = f" because {EXPLANATIONS[reason]}" if reason in EXPLANATIONS else ""
        yield f"{requests} not split{because} ({reason})"
    if splits.unknown:
        yield f"SPLIT leaves out {splits.unknown} that the server gave no reason for"


def _bounds(goodput: Goodput) -> str:
    rate, fails_at = goodput.requests_per_s, goodput.fails_at_per_s
    if fails_at is None:
        return f"no rate failed, so it is at least {rate:.3g}/s. Allow more --trials"
    if not rate:
        return f"no rate passed. The row shows the lowest that was tried, {fails_at:.3g}/s"
    return f"{rate:.3g}/s passed, and {fails_at:.3g}/s failed"


def _bottleneck(stages: Breakdown) -> str:
    means = ", ".join(f"{stage} {1e3 * mean_s:.0f}" for stage, mean_s in stages.mean_s.items())
    why = f"it made {stages.misses} late" if stages.misses else "it took the most time"
    return f"the bottleneck is {stages.bottleneck}: {why} (mean ms: {means})"
