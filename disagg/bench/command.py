"""Turns the flags into runs, and the results into output."""

from functools import partial

import msgspec
import uvloop

from disagg.bench import compare, table, trace
from disagg.bench.endpoint import Endpoint, Shape
from disagg.bench.figures import Result
from disagg.bench.options import WORKLOADS, Options
from disagg.bench.stream import Limits
from disagg.bench.workloads import FIXED, GOODPUT_MIX, Workload, at_once, on_schedule, poisson
from disagg.client import Refused


def run(options: Options) -> None:
    limits = Limits.from_flags(options.first_token_s, options.gap_ms, options.tpot_ms)
    replays = _replays(options, limits)
    servers = [_find(text, options) for text in options.servers]
    if len({server.label for server in servers}) < len(servers):
        raise Refused("two servers have one label. Name each, as in LABEL=URL.")
    results = uvloop.run(_measure(servers, options, limits, replays))
    print("\n".join(table.lines(results, limits)), flush=True)
    try:
        _save(servers, options, limits, results)
    except OSError as error:
        raise Refused(f"cannot write {error.filename}: {error.strerror}") from None
    if failed := sum(result.figures.failed for result in results):
        raise Refused(f"{failed} of the requests in the table failed.")


def _find(text: str, options: Options) -> Endpoint:
    label, url = text.split("=", 1) if "=" in text.partition("://")[0] else (None, text)
    return Endpoint.find(url, label, options.api_key, options.model, options.timeout_s)


def _replays(options: Options, limits: Limits) -> dict[str, Workload]:
    if not options.trace:
        return {}
    if options.input_tokens or options.output_tokens or options.concurrency:
        raise Refused("a trace has its own lengths and times. It takes --requests and --rates.")
    arrivals = trace.read(options.trace)[: options.requests]
    paced = {f"trace, {rate:g}/s": trace.at_rate(arrivals, rate) for rate in options.rates or ()}
    schedules = (paced or {"trace": arrivals}).items()
    return {name: partial(on_schedule, arrivals=each, limits=limits) for name, each in schedules}


async def _measure(
    servers: list[Endpoint], options: Options, limits: Limits, replays: dict[str, Workload]
) -> list[Result]:
    shape = Shape(options.input_tokens or 128, options.output_tokens or 128)
    shaped = options.input_tokens or options.output_tokens
    paced = options.requests or options.rates or options.concurrency
    names = options.workloads or (() if shaped or paced or replays else WORKLOADS)
    workloads = {name: FIXED[name] for name in names if name in FIXED}
    if replays or paced or (shaped and "goodput" not in names):
        workloads |= replays or _custom(shape, options, limits)
    for server in servers:
        await compare.warm_up(server)
    results = []
    for name, workload in workloads.items():
        results += await compare.alternate(servers, name, workload, options.rounds, limits)
    if "goodput" in names:
        mix = [shape] if shaped else GOODPUT_MIX
        trials = compare.Trials(mix, options.trial_s, options.trials, options.seed)
        results += await compare.goodput(servers, trials, limits)
    return results


def _custom(shape: Shape, options: Options, limits: Limits) -> dict[str, Workload]:
    name = f"{shape.prompt_tokens} in, {shape.answer_tokens} out"
    count = options.requests or max(16, options.concurrency or 0)
    if not options.rates:
        concurrency = min(count, options.concurrency or count)
        workload = partial(at_once, shape=shape, count=count, concurrency=concurrency)
        return {f"{name}, {concurrency} at once": workload}
    workloads: dict[str, Workload] = {}
    for rate in options.rates:
        arrivals = poisson([shape], count, count / rate, options.seed)
        workloads[f"{name}, {rate:g}/s"] = partial(on_schedule, arrivals=arrivals, limits=limits)
    return workloads


def _save(servers: list[Endpoint], options: Options, limits: Limits, results: list[Result]) -> None:
    if options.json:
        named = [{"label": s.label, "url": s.url, "model": s.model} for s in servers]
        report = {"servers": named, "limits": limits, "seed": options.seed, "results": results}
        options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if options.chart:
        from disagg.bench import chart  # It is slow to import.

        chart.draw(results, options.chart)
