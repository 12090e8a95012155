"""A product of bfloat16 weights in 16-bit integers, or *shorts*, for CPUs that have only AVX2.

One instruction there multiplies 16 shorts, or 8 floats. Both factors are rounded in runs, and each
run has a scale of its own. That errs far less than rounding the inputs to bfloat16, as a GPU does.
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from llvmlite import binding
from numba import prange
from torch import Tensor

from workers.kernels.cpu import simd
from workers.kernels.cpu.jit import even_part, inline, kernel
from workers.kernels.cpu.runs import launch_runs
from workers.kernels.cpu.shorts.rounding import (
    EXPONENT_SHIFT,
    INPUTS_BYTES,
    RUN,
    round_inputs,
    round_weights,
)
from workers.kernels.cpu.shorts.tile import WEIGHTS_BYTES, multiply_tile
from workers.kernels.cpu.simd import TILE_COLUMNS, TILE_ROWS
from workers.kernels.cpu.threads import fit_threads
from workers.kernels.cpu.work_items import (
    FEW_ROWS,
    block_height,
    first_item,
    new_counters,
    next_item,
)
from workers.quantization.matrices import Matrix, pad_rows

# These have one multiplier for integers and two for floats, so they would gain nothing.
_ONE_MULTIPLIER = "haswell", "broadwell", "znver1", "znver2"
_CPU_NAME = numba.config.CPU_NAME or binding.get_host_cpu_name()
_HAS_ONLY_AVX2 = "+avx2" in simd.FEATURES and "+avx512f" not in simd.FEATURES
IS_USABLE = _HAS_ONLY_AVX2 and _CPU_NAME not in _ONE_MULTIPLIER

# So many runs of a panel stay in the first-level cache, and so many rows of them in the second.
_BLOCK_RUNS = 12
_BLOCK_ROWS = 264

_Three = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class Shorts(Matrix):
    """The data is [panel, input pair, column, 2]."""

    exponents: Tensor  # [panel, run, column], as a float32 holds them


def takes(matrix: Matrix) -> bool:
    return IS_USABLE and matrix.data.dtype == torch.bfloat16 and matrix.data.shape[1] % RUN == 0


def pack(matrix: Matrix) -> Shorts:
    weight = pad_rows(matrix.data, TILE_COLUMNS).contiguous()
    panels = len(weight) // TILE_COLUMNS
    inputs = weight.shape[1]
    data = torch.empty(panels, inputs // 2, TILE_COLUMNS, 2, dtype=torch.int16)
    exponents = torch.empty(panels, inputs // RUN, TILE_COLUMNS, dtype=torch.uint8)
    _pack(weight.data_ptr(), data.data_ptr(), exponents.data_ptr(), panels, inputs // RUN)
    return Shorts(data=data, outputs=matrix.outputs, bias=matrix.bias, exponents=exponents)


def rows_of(matrix: Shorts, numbers: Tensor) -> Tensor:
    panels = numbers // TILE_COLUMNS
    columns = numbers % TILE_COLUMNS
    scales = (matrix.exponents[panels, :, columns].int() << EXPONENT_SHIFT).view(torch.float32)
    runs = matrix.data[panels, :, columns].view(*scales.shape, RUN)
    return (runs * scales[..., None]).flatten(1)


def product(x: Tensor, matrix: Shorts, starts: Tensor | None) -> Tensor:
    """The result has all the panels' columns."""
    panels, runs, _ = matrix.exponents.shape[-3:]
    assert x.shape[1] == runs * RUN
    row_bytes = (-(-runs * INPUTS_BYTES // 64) | 1) * 64  # an odd number of cache lines
    rounded = torch.empty(len(x), row_bytes, dtype=torch.uint8)
    out = torch.empty(len(x), panels * TILE_COLUMNS)
    more = rounded.data_ptr(), row_bytes, runs, panels, fit_threads()
    launch_runs(_multiply, x, out, [matrix.data, matrix.exponents], starts, *more)
    return out


@kernel()
def _pack(weight: int, data: int, exponents: int, panels: int, runs: int) -> None:
    for panel in range(panels):
        for run in range(runs):
            place = panel * runs + run
            for column in range(TILE_COLUMNS):
                source = weight + 2 * RUN * ((panel * TILE_COLUMNS + column) * runs + run)
                target = data + place * WEIGHTS_BYTES + 4 * column
                round_weights(source, target, exponents + place * TILE_COLUMNS + column)


@kernel(parallel=True)
def _multiply(
    rows: int,
    x: int,
    out: int,
    weights: int,
    exponents: int,
    rounded: int,
    row_bytes: int,
    runs: int,
    panels: int,
    threads: int,
) -> None:
    if rows <= TILE_ROWS:  # To wake the other threads would take longer.
        for row in range(rows):
            _round_row(x + 4 * RUN * runs * row, rounded + row_bytes * row, runs)
    else:
        for number in prange(rows):
            row = int(np.int64(number))
            _round_row(x + 4 * RUN * runs * row, rounded + row_bytes * row, runs)
    stride = 4 * TILE_COLUMNS * panels
    height = block_height(rows, _BLOCK_ROWS, threads)
    block_runs = even_part(runs, _BLOCK_RUNS)
    sizes = rows, height, panels, threads
    taken = new_counters(sizes)
    for turn in prange(panels):
        first_row, first_panel, end_panel = first_item(np.int64(turn), taken, sizes)
        while first_row < rows:
            for run in range(0, runs, block_runs):
                start = rounded + first_row * row_bytes + run * INPUTS_BYTES
                a = start, row_bytes, min(height, rows - first_row)
                for panel in range(first_panel, end_panel):
                    place = panel * runs + run
                    first = weights + place * WEIGHTS_BYTES
                    b = first, exponents + place * TILE_COLUMNS, min(block_runs, runs - run)
                    c = out + first_row * stride + 4 * TILE_COLUMNS * panel, stride
                    _multiply_block(a, b, c, run > 0, runs * WEIGHTS_BYTES)
            first_row, first_panel, end_panel = next_item(np.int64(turn), taken, sizes)


@inline
def _round_row(source: int, target: int, runs: int) -> None:
    for run in range(runs):
        round_inputs(source + 4 * RUN * run, target + INPUTS_BYTES * run)


@inline
def _multiply_block(a: _Three, b: _Three, c: tuple[int, int], add: bool, panel_bytes: int) -> None:
    """As `multiply_tile`, for any number of rows. The tiles share the fetching of what is next.

    A few rows are bound by memory, and fetch a little ahead. More fetch from the next panel.
    """
    first, row_bytes, rows = a
    is_few = rows <= FEW_ROWS
    ahead = simd.SPREAD_BYTES if is_few else panel_bytes
    tiles = -(-rows // TILE_ROWS)
    pace = -(-WEIGHTS_BYTES // tiles)
    for tile in range(tiles):
        row = rows * tile // tiles
        end = rows * (tile + 1) // tiles
        some = first + row * row_bytes, row_bytes, end - row
        sums = c[0] + row * c[1], c[1]
        fetch = b[0] + tile * pace * b[2]
        multiply_tile(some, b, sums, add, (fetch + ahead, pace), is_few)
