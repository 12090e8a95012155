"""Turns pages into the byte ranges that a transport copies."""

from collections.abc import Sequence

import numpy as np

from transceiver.layout import Integers, Layout


def plan(
    source: Layout, target: Layout, group: int, sources: Sequence[int], targets: Sequence[int]
) -> Integers:
    """Rows of (source offset, target offset, bytes) that copy each source page to its target."""
    sizes = np.full(len(sources), source.page_bytes[group])
    return np.stack([source.offsets(group, sources), target.offsets(group, targets), sizes], 1)
