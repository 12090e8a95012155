"""Turns pages into the byte ranges that one rank copies to another, whatever their layouts."""

import functools
from collections.abc import Sequence

import numpy as np

from transceiver.layout import Integers, Layout


def plan(
    source: Layout, target: Layout, group: int, sources: Sequence[int], targets: Sequence[int]
) -> Integers:
    """Rows of (source offset, target offset, bytes): this rank's part of each target page."""
    runs = _runs(source, target, group)
    pieces = np.empty((len(sources), len(runs), 3), np.int64)
    pieces[..., 0] = source.offsets(group, sources)[:, None] + runs[:, 0]
    pieces[..., 1] = target.offsets(group, targets)[:, None] + runs[:, 1]
    pieces[..., 2] = runs[:, 2]
    return pieces.reshape(-1, 3)


@functools.lru_cache(maxsize=1024)
def _runs(source: Layout, target: Layout, index: int) -> Integers:
    """The same rows within one page, with neighbours joined."""
    group = source.groups[index]
    runs: list[list[int]] = []
    for layer in sorted({*source.shard.layers(group)} & {*target.shard.layers(group)}):
        for number, part in enumerate(group.parts):
            ours, theirs = source.shard.heads(part.heads), target.shard.heads(part.heads)
            first, end = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
            # Of the ranks that hold the same head, one sends it, and they take turns by target.
            copies = max(1, source.shard.count // part.heads)
            if first >= end or source.shard.index % copies != target.shard.index % copies:
                continue
            start = (
                source.within_page(index, layer, number) + (first - ours.start) * part.head_bytes
            )
            to = target.within_page(index, layer, number) + (first - theirs.start) * part.head_bytes
            size = (end - first) * part.head_bytes
            if runs and (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]) == (start, to):
                runs[-1][2] += size
            else:
                runs.append([start, to, size])
    return np.array(runs, np.int64).reshape(-1, 3)
