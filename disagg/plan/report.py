"""A plan as text and as JSON."""

import math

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
        **{f"{role}_max_batch_size": spec.settings.max_batch_size for role, spec in specs.items()},
        **{f"{role}_max_num_tokens": spec.settings.max_num_tokens for role, spec in specs.items()},
        "itl_goal_ms": _itl_goal_ms(verdict),
        "always_splits": verdict.layout.always_splits,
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
    rows = [
        ["", "Batch", "Tokens", "ITL goal,", "Goodput,", "", "TTFT,", "ITL,", "TPOT,", ""],
        ["Layout", "size", "a step", "ms", "requests/s", "Tokens/s", *["ms"] * 3, "Bottleneck"],
        *map(_row, verdicts),
    ]
    at = f"{short(rate)} requests/s" if rate else "that rate"
    return [
        *aligned(rows),
        "",
        f"Goodput is the highest rate at which {IN_TIME:.0%} of requests have {limits}.",
        f"The rest is at {at}, and times are medians.",
    ]


def _itl_goal_ms(verdict: Verdict) -> float | None:
    goal_s = verdict.layout.specs[Role.GENERATION].settings.itl_goal_s
    return goal_s and round(1e3 * goal_s, 3)


def _row(verdict: Verdict) -> list[str]:
    layout = verdict.layout
    shown = verdict.shown
    roles = [spec.settings for spec in layout.specs.values() if spec.count]
    goal_ms = _itl_goal_ms(verdict)
    figures = shown.output_tokens_per_s, shown.ttft_ms, shown.itl_ms, shown.tpot_ms
    return [
        layout.name,
        " + ".join(str(settings.max_batch_size) for settings in roles),
        " + ".join(str(settings.max_num_tokens) for settings in roles),
        f"{goal_ms:g}" if goal_ms else "-",
        *map(short, (verdict.capacity_rps, *figures)),
        verdict.bottleneck,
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
