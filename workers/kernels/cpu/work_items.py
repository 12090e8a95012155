"""Divides a product among threads. An item is a block of rows and a few panels of the weights.

With many rows, whichever thread is free takes the next item. With equal parts, all would wait for
the slowest core, and on a shared host some core is always slow. A few rows are bound by memory,
which is quickest if each thread reads straight through its own equal part of the panels.

A kernel loops with `prange` over the panels. In each turn it does the `first_item`, and then each
`next_item`, until the item's row is past the last.
"""

from workers.kernels.cpu import simd
from workers.kernels.cpu.jit import Array, array_address, inline

FEW_ROWS = 24
_MOST_PANELS = 4
_ITEMS_PER_THREAD = 4  # the least for a block of rows, if there are panels enough

Sizes = tuple[int, int, int, int]  # the rows, a block's rows, the panels, and the most threads
Item = tuple[int, int, int]  # its first row, its first panel, and the end of its panels


@inline
def first_item(panel: int, taken: Array, sizes: Sizes) -> Item:
    """`taken` has one counter, which all threads share."""
    if sizes[0] <= FEW_ROWS:
        return 0, panel, panel + 1
    return next_item(taken, sizes)


@inline
def next_item(taken: Array, sizes: Sizes) -> Item:
    rows, height, panels, threads = sizes
    if rows <= FEW_ROWS:
        return rows, 0, 0
    width = max(1, min(_MOST_PANELS, panels // (_ITEMS_PER_THREAD * threads)))
    across = -(-panels // width)
    item = simd.take_number(array_address(taken))
    first_panel = item % across * width
    return item // across * height, first_panel, min(panels, first_panel + width)
