"""Cuts runs of rows into tiles, when only the device knows how long the runs are."""

import triton
import triton.language as tl


def padded(size: int) -> int:
    """The length of a tile's side that holds `size`. A matrix product needs at least 16."""
    return max(16, triton.next_power_of_2(size))


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """How many tiles `find_tile` numbers. A run has at most one that is empty."""
    return rows if tile_rows == 1 else rows // tile_rows + runs


@triton.jit
def find_run(starts: tl.tensor, runs: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Which run a row is in. `starts` has each run's first row."""
    return _bisect(starts, runs, row, 1, 0)


@triton.jit
def find_tile(starts: tl.tensor, runs: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's run, its first row, and the end of its run. Tiles of one row need runs of one."""
    if ROWS == 1:
        run = tile
        first = tile
    else:
        run = _bisect(starts, runs, tile, ROWS, 1)
        start = tl.load(starts + run)
        first = start + (tile - start // ROWS - run) * ROWS
    return run, first, tl.load(starts + run + 1)


@triton.jit
def _bisect(
    starts: tl.tensor, runs: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, SPARE: tl.constexpr
) -> tl.tensor:
    low = tile * 0
    high = low + runs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // ROWS + middle * SPARE <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low
