"""Turns pages into the byte ranges that one rank copies to another, whatever their layouts."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from transceiver.layout import MOST_BANDS, Integers, Layout

_NOTHING = np.empty((0, 3), np.int64)
_MOST_ROUTES = 1024
_ALL_BANDS = range(MOST_BANDS)


@dataclass(frozen=True, slots=True)
class _Route:
    """All that does not depend on the pages. Each array has a row for each column of a plan."""

    layouts: tuple[Layout, Layout]  # held, so that their ids are not used again
    runs: Integers
    extent_bytes: Integers
    page_bytes: Integers


# Keyed by the layouts' ids: hashing a layout would take most of the time of a call to `plan`.
_routes: dict[tuple[int, int, int, range], _Route] = {}


def plan(
    source: Layout,
    target: Layout,
    group: int,
    sources: Sequence[int],
    targets: Sequence[int],
    bands: range = _ALL_BANDS,
) -> Integers:
    """Rows of (source offset, target offset, bytes): this rank's part of each target page."""
    route = _route(source, target, group, bands)
    if not route.runs.size:
        return _NOTHING
    # This is `Layout.offsets`, for both ends at once. The third row comes to 0, so that adding
    # the runs leaves their sizes there.
    pages = np.array((sources, targets, targets), np.int64)
    if (per_extent := source.pages_per_extent[group]) == 1:
        starts = pages * route.extent_bytes
    else:
        starts = pages // per_extent * route.extent_bytes + pages % per_extent * route.page_bytes
    return (starts[:, :, None] + route.runs).reshape(3, -1).T


def _route(source: Layout, target: Layout, group: int, bands: range) -> _Route:
    key = id(source), id(target), group, bands
    if route := _routes.get(key):
        return route
    if len(_routes) >= _MOST_ROUTES:
        _routes.clear()
    route = _Route(
        layouts=(source, target),
        runs=_runs(source, target, group, bands).T[:, None].copy(),
        extent_bytes=np.array([[source.extent_bytes], [target.extent_bytes], [0]]),
        page_bytes=np.array([[source.page_bytes[group]], [target.page_bytes[group]], [0]]),
    )
    _routes[key] = route
    return route


@functools.lru_cache(maxsize=_MOST_ROUTES)
def _runs(source: Layout, target: Layout, index: int, bands: range) -> Integers:
    """The same rows within one page, with neighbours joined."""
    runs: list[list[int]] = []
    for start, to, size in sorted(_pieces(source, target, index, bands)):
        if runs and (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]) == (start, to):
            runs[-1][2] += size
        else:
            runs.append([start, to, size])
    return np.array(runs, np.int64).reshape(-1, 3)


def _pieces(
    source: Layout, target: Layout, index: int, bands: range
) -> Iterator[tuple[int, int, int]]:
    group = source.groups[index]
    in_both = {*source.shard.layers(group)} & {*target.shard.layers(group)}
    layers = [layer for layer in in_both if source.band_of(layer) in bands]
    for number, part in enumerate(group.parts):
        ours = source.shard.heads(part.heads)
        theirs = target.shard.heads(part.heads)
        heads = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        # Of the ranks that hold the same head, one sends it, and they take turns by target.
        copies = max(1, source.shard.count // part.heads)
        if not heads or source.shard.index % copies != target.shard.index % copies:
            continue
        together = 1 if group.is_by_head else len(heads)
        for layer in layers:
            here = source.place(index, layer, number)
            there = target.place(index, layer, number)
            for head in heads[::together]:
                start = here.start + (head - ours.start) * here.head_stride
                to = there.start + (head - theirs.start) * there.head_stride
                yield start, to, together * part.head_bytes
