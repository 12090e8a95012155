"""The results as a picture: a panel for each figure, and a colour for each server."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from disagg.bench.figures import Result

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
STYLE: Any = {"font.size": 9, "text.parse_math": False, "svg.fonttype": "none"}


class _Bar(NamedTuple):
    result: Result
    value: float


def draw(results: Sequence[Result], path: Path) -> None:
    servers = list(dict.fromkeys(result.server for result in results))
    colours = dict(zip(servers, itertools.cycle(COLOURS)))
    panels = {title: bars for title, bars in _panels(results).items() if bars}
    rows = max(len(_workloads(bars)) for bars in panels.values())
    width_inches = 2.9 * len(panels)
    height_inches = 1 + rows * (0.15 + 0.22 * len(servers))
    with matplotlib.rc_context(STYLE):
        figure = Figure((width_inches, height_inches), layout="constrained")
        for number, (title, bars) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), number, ylim=(rows - 0.5, -0.5))
            axes.set_title(title, loc="left", fontsize=10)
            _draw_panel(axes, bars, colours)
        patches = [Patch(color=colour) for colour in colours.values()]
        figure.legend(patches, servers, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _panels(results: Sequence[Result]) -> dict[str, list[_Bar]]:
    """Each panel's bars, by its title."""
    goodputs: list[_Bar] = []
    throughputs: list[_Bar] = []
    ttfts: list[_Bar] = []
    itls: list[_Bar] = []
    for result in results:
        if result.goodput:
            # Each server's goodput is at a rate of its own, so its other figures do not compare.
            goodputs.append(_Bar(result, result.goodput.requests_per_s))
            continue
        figures = result.figures
        throughputs.append(_Bar(result, figures.tokens_per_s))
        if figures.first_token:
            ttfts.append(_Bar(result, figures.first_token.median_ms))
        if figures.gap:
            itls.append(_Bar(result, figures.gap.longest_ms))
    return {
        "Goodput, requests/s\nhigher is better": goodputs,
        "Throughput, tokens/s\nhigher is better": throughputs,
        "Median TTFT, ms\nlower is better": ttfts,
        "Longest ITL, ms\nlower is better": itls,
    }


def _draw_panel(axes: Axes, bars: list[_Bar], colours: dict[str, str]) -> None:
    """Each workload has a row of height 1, which the servers' bars share."""
    workloads = _workloads(bars)
    servers = list(colours)
    thickness = 0.8 / len(servers)
    middle = (len(servers) - 1) / 2
    for bar in bars:
        row = workloads.index(bar.result.workload)
        offset = (servers.index(bar.result.server) - middle) * thickness
        colour = colours[bar.result.server]
        drawn = axes.barh(row + offset, bar.value, height=0.9 * thickness, color=colour)
        axes.bar_label(drawn, [_label(bar)], padding=3)
    longest = max(bar.value for bar in bars)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xlim(0, 1.25 * longest if longest else 1)  # The longest bar's label needs room.
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_bounds(-0.45, len(workloads) - 0.55)


def _workloads(bars: list[_Bar]) -> list[str]:
    return list(dict.fromkeys(bar.result.workload for bar in bars))


def _label(bar: _Bar) -> str:
    text = f"{bar.value:,.0f}" if bar.value >= 100 else f"{bar.value:.3g}"
    failed = bar.result.figures.failed
    return f"{text} ({failed} failed)" if failed else text
