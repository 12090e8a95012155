"""Sizes of tiles, and how to cut into tiles runs of rows that only the device knows."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED_MULTIPROCESSORS = 2  # The interpreter runs one program at a time.


def padded(size: int) -> int:
    """The length of a tile's side that holds `size`. A matrix product needs at least 16."""
    return max(16, triton.next_power_of_2(size))


def in_bytes(pages: Tensor) -> Tensor:
    """Kernels take FP8 as bytes, since Triton lacks the type on older GPUs."""
    return pages.view(torch.uint8) if pages.itemsize == 1 else pages


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """How many tiles `find_tile` numbers. A run has at most one that is empty."""
    return rows // tile_rows + runs


@triton.jit
def find_run(starts: tl.tensor, runs: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Which run a row is in. `starts` has each run's first row."""
    return _bisect(starts, runs, row, 1, 0)


@triton.jit
def find_tile(starts: tl.tensor, runs: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's run, its first row, and the end of its run."""
    run = _bisect(starts, runs, tile, ROWS, 1)
    start = tl.load(starts + run)
    return run, start + (tile - start // ROWS - run) * ROWS, tl.load(starts + run + 1)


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
