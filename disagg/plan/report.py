"""A plan as text, as JSON and as a picture."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from disagg.bench.chart import COLOURS, STYLE
from disagg.bench.stream import Limits
from disagg.client import aligned
from disagg.plan.trials import IN_TIME, Verdict, short
from workers.protocol import Role

_WITHIN_ERROR = 0.08  # The search for a rate is no finer.


def facts(verdict: Verdict, rate: float | None) -> dict[str, object]:
    specs, shown = verdict.layout.specs, verdict.shown
    return {
        **{str(role): spec.count for role, spec in specs.items()},
        **{f"{role}_tp": spec.settings.tensor_parallel for role, spec in specs.items()},
        **{f"{role}_pp": spec.settings.pipeline_parallel for role, spec in specs.items()},
        "goodput_rps": min(verdict.capacity_rps, rate or math.inf),
        "capacity_rps": verdict.capacity_rps,
        "output_tokens_per_s": shown.output_tokens_per_s,
        "ttft_ms": shown.ttft_ms,
        "itl_ms": shown.itl_ms,
        "tpot_ms": shown.tpot_ms,
        "bottleneck": verdict.bottleneck,
        "trials": verdict.trials,
    }


def table(verdicts: list[Verdict], limits: Limits, rate: float | None) -> list[str]:
    times = "TTFT, ms", "ITL, ms", "TPOT, ms"
    rows = [["Layout", "Goodput, requests/s", "Tokens/s", *times, "Bottleneck"]]
    for each in verdicts:
        shown = each.shown
        figures = shown.output_tokens_per_s, shown.ttft_ms, shown.itl_ms, shown.tpot_ms
        rows.append([each.layout.name, *map(short, (each.capacity_rps, *figures)), each.bottleneck])
    at = f"{short(rate)} requests/s" if rate else "that rate"
    return [
        *aligned(rows),
        "",
        f"Goodput is the highest rate at which {IN_TIME:.0%} of requests have {limits}.",
        f"The rest is at {at}, and times are medians.",
    ]


def advice(verdicts: list[Verdict], rate: float | None, counts_gpus: bool) -> list[str]:
    """`verdicts` has the best first."""
    best, lines = verdicts[0], []
    if not best.capacity_rps:
        alone = min((each.trials[0] for each in verdicts), key=lambda trial: trial.itl_ms)
        return [
            f"No layout meets the goals at any rate. Even when nearly idle, TTFT is "
            f"{short(alone.ttft_ms)} ms and ITL {short(alone.itl_ms)} ms in the median."
        ]
    split, whole = (
        [each.capacity_rps for each in verdicts if bool(each.layout.count(Role.CONTEXT)) is kind]
        for kind in (True, False)
    )
    if not split:
        lines.append("Splitting does not pay: there is no room for a worker of each role.")
    elif not whole[0]:
        lines.append("Splitting pays: no aggregated layout meets the goals.")
    elif (gain := split[0] / whole[0] - 1) > _WITHIN_ERROR:
        lines.append(f"Splitting pays: it has {gain:.0%} more goodput than aggregated workers.")
    else:
        size = f"{abs(gain):.0%} {'more' if gain > 0 else 'less'} goodput than aggregated workers"
        doubt = ", which is within a plan's error" * (gain > -_WITHIN_ERROR)
        lines.append(f"Splitting does not pay: at best it has {size}{doubt}.")
    if rate:
        load = rate / best.capacity_rps
        ranks = max(spec.settings.ranks for spec in best.layout.specs.values())
        needed = ranks * math.ceil(load * best.layout.ranks / ranks)
        verb = "takes" if load <= 1 else "is too much, and TTFT may grow without end: it takes"
        lines.append(
            f"A rate of {short(rate)} {verb} {load:.0%} of the best layout's goodput."
            + f" That is about {needed} of these GPUs: plan again with --gpus {needed}."
            * (counts_gpus and needed != best.layout.ranks)
        )
    return lines


def draw(verdicts: list[Verdict], limits: Limits, title: str, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 4), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", wrap=True, fontsize=10)
        panels = [("TTFT", "ttft_ms", limits.first_token_s), ("ITL", "itl_ms", limits.gap_s)]
        if limits.tpot_s < limits.gap_s:
            panels[1] = "TPOT", "tpot_ms", limits.tpot_s
        for axes, (label, key, goal_s) in zip(figure.subplots(1, 2), panels, strict=True):
            for each, colour in zip(verdicts, COLOURS, strict=False):
                points = [(t.output_tokens_per_s, getattr(t, key)) for t in each.trials]
                axes.plot(*zip(*points, strict=True), "o-", color=colour, label=each.layout.name)
            axes.axhline(
                1e3 * goal_s, color="black", linestyle=":", label="The goal, for the longest"
            )
            axes.set(xlabel="Output tokens/s", ylabel=f"Median {label}, ms", xlim=0, ylim=0)
            axes.spines[["top", "right"]].set_visible(False)
        legend = axes.get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None})
