"""Divides a product among threads. An item is a block of rows and a few panels of the weights.

Whichever thread is free takes the next item. With equal parts, all would wait for the slowest core,
and on a shared host some core is always slow.
"""

import numpy as np

from workers.kernels.cpu import simd
from workers.kernels.cpu.jit import Array, inline

FEW_ROWS = 24  # A product of so few is bound by memory.
_MOST_PANELS = 4
_ITEMS_PER_THREAD = 4  # the least for a block of rows, if there are panels enough


@inline
def panels_per_item(panels: int, threads: int, rows: int) -> int:
    """Memory is quickest if each thread reads straight through one long part of the weights."""
    if rows <= FEW_ROWS:
        return -(-panels // threads)
    return max(1, min(_MOST_PANELS, panels // (_ITEMS_PER_THREAD * threads)))


@inline
def take_item(taken: Array, height: int, panels: int, width: int) -> tuple[int, int, int]:
    """The next item's first row, and the start and end of its panels. `taken` has one counter.

    Once none is left, the row is past the last.
    """
    across = -(-panels // width)
    item = simd.take_number(np.int64(taken.ctypes.data))
    first_panel = item % across * width
    return item // across * height, first_panel, min(panels, first_panel + width)
