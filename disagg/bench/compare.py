"""Runs the servers in alternation, so that a machine's changing speed affects all of them alike."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from disagg.bench import stages
from disagg.bench.endpoint import Endpoint, Shape
from disagg.bench.figures import Goodput, Result, Trial, reduce
from disagg.bench.search import FEWEST, Search, spare
from disagg.bench.splits import Splits, count_splits
from disagg.bench.stream import Limits, Stream
from disagg.bench.workloads import Workload, on_schedule, poisson

log = logging.getLogger(__name__)

_WARM_UP = Shape(32, 8)
# A server's threads may spin for a while after its turn, on cores that the next one needs.
SETTLE_S = 2.0


@dataclass(frozen=True)
class Trials:
    mix: Sequence[Shape]
    duration_s: float
    most: int
    seed: int


async def warm_up(server: Endpoint) -> None:
    """Also proves that the server gives the lengths asked for, or warns that it does not."""
    log.info("%s: warming up %s", server.label, server.model)
    stream = await server.stream(server.prompt(_WARM_UP.prompt_tokens), _WARM_UP.answer_tokens)
    if Shape(stream.prompt_tokens, stream.tokens) != _WARM_UP:
        log.warning(
            "%s: lengths are not exact. Asked for %d tokens in and %d out, it counts %d and %d.",
            *(server.label, _WARM_UP.prompt_tokens, _WARM_UP.answer_tokens),
            *(stream.prompt_tokens, stream.tokens),
        )
    # A server may compile or allocate at its first batch, and at its first long prompt.
    await asyncio.gather(*map(server.attempt, [_WARM_UP] * 8 + [Shape(1024, 2)]))


async def alternate(
    servers: Sequence[Endpoint], name: str, workload: Workload, rounds: int, limits: Limits
) -> list[Result]:
    runs: list[list[list[Stream]]] = [[] for _ in servers]
    traced: list[list[tuple[Stream, stages.Record]]] = [[] for _ in servers]
    for round_ in range(rounds):
        for index in _alternating(len(servers), round_):
            server = servers[index]
            await asyncio.sleep(SETTLE_S)
            streams = await workload(server)
            runs[index].append(streams)
            traced[index] += stages.fetch(server, streams)
            rate = reduce([streams], limits).tokens_per_s
            _log_outcome(server, f"{name} {round_ + 1}/{rounds}", f"{rate:.1f} tokens/s", streams)
    results = []
    for server, its_runs, its_traced in zip(servers, runs, traced, strict=True):
        figures, by_round = reduce(its_runs, limits), [reduce([run], limits) for run in its_runs]
        breakdown = stages.explain(its_traced, limits)
        splits = count_splits((record for _, record in its_traced), figures.requests)
        results.append(Result(name, server.label, figures, by_round, breakdown, splits))
    return results


async def goodput(servers: Sequence[Endpoint], trials: Trials, limits: Limits) -> list[Result]:
    searches = [_GoodputSearch(server, trials, limits) for server in servers]
    for round_ in range(trials.most):
        for index in _alternating(len(servers), round_):
            await searches[index].step()
    return [search.result() for search in searches]


class _GoodputSearch:
    def __init__(self, server: Endpoint, trials: Trials, limits: Limits) -> None:
        self._server, self._trials, self._limits = server, trials, limits
        self._search = Search(start=round(trials.duration_s))
        self._done: dict[int, Trial] = {}
        self._stages: dict[int, stages.Breakdown | None] = {}
        self._splits: dict[int, Splits | None] = {}

    async def step(self) -> None:
        if (count := self._search.next()) is None:
            return
        server, trials, limits = self._server, self._trials, self._limits
        await asyncio.sleep(SETTLE_S)
        # Round up to whole repeats of the mix, or some rates would get an easier mix than others.
        sent = count + -count % len(trials.mix)
        arrivals = poisson(trials.mix, sent, trials.duration_s * sent / count, trials.seed)
        # The lowest rate runs to its end, so that a goodput of 0 comes with whole figures.
        allowed_misses = None if count == FEWEST else spare(sent)
        streams = await on_schedule(server, arrivals, limits, allowed_misses)
        figures = reduce([streams], limits)
        passed = sent - figures.in_time <= spare(sent)
        self._search.note(count, passed)
        self._done[count] = Trial(count / trials.duration_s, passed, figures)
        verdict = f"passes, {figures.in_time} of {sent} in time" if passed else "fails"
        _log_outcome(server, f"goodput at {count / trials.duration_s:.3g}/s", verdict, streams)
        # Wait for the server to drop the abandoned requests before the next trial.
        await server.attempt(_WARM_UP)
        traced = stages.fetch(server, streams)
        self._stages[count] = stages.explain(traced, limits)
        self._splits[count] = count_splits((record for _, record in traced), len(streams))

    def result(self) -> Result:
        passed, failed = self._search.passed, self._search.failed
        rate = passed / self._trials.duration_s
        fails_at = self._done[failed].requests_per_s if failed else None
        shown = passed or min(self._done)
        figures = self._done[shown].figures
        splits = self._splits[shown]
        breakdown = self._stages[failed or passed]
        goodput = Goodput(rate, fails_at, list(self._done.values()))
        return Result("goodput", self._server.label, figures, [], breakdown, splits, goodput)


def _alternating(count: int, round_: int) -> range:
    return range(count)[:: -1 if round_ % 2 else 1]


def _log_outcome(server: Endpoint, what: str, outcome: str, streams: Sequence[Stream]) -> None:
    log.info("%s: %s: %s", server.label, what, outcome)
    if short := sum(0 < s.tokens < s.asked_tokens for s in streams):
        log.warning("%s: %d answers were shorter than asked", server.label, short)
    for error, count in Counter(s.error for s in streams if s.error).most_common(3):
        log.warning("%s: %d of %d failed: %s", server.label, count, len(streams), error)
