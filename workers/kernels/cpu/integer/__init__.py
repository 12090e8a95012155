"""A product of quantized weights in integers, for a model in 16 bits on an x86 CPU.

To widen a weight to a float takes a core longer than to fetch it. Here codes stay integers, and
each run of a row's inputs is rounded to bytes, with a scale of its own. A run's sum is exact.
"""

import math
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels.cpu import amx, simd, widen
from workers.kernels.cpu.integer import on_amx
from workers.kernels.cpu.integer.instructions import IS_USABLE, LINE_BYTES
from workers.kernels.cpu.integer.rounding import PAIR_BYTES, round_run
from workers.kernels.cpu.integer.tile import most_rows, multiply_tile
from workers.kernels.cpu.jit import Kernel, kernel
from workers.kernels.cpu.runs import launch_runs
from workers.kernels.cpu.simd import TILE_COLUMNS
from workers.kernels.cpu.threads import fit_threads
from workers.kernels.cpu.work_items import block_height, first_item, new_counters, next_item
from workers.quantization import Code
from workers.quantization.matrices import Quantized
from workers.quantization.online import to_int8

_LONGEST_RUN = on_amx.RUN
_BLOCK_BYTES = 1 << 20  # of the rows, which stay in the second-level cache from panel to panel


def takes(matrix: Quantized) -> bool:
    return IS_USABLE and matrix.dtype != torch.float32


def pack(matrix: Quantized) -> Quantized:
    """FP8 becomes INT8 with a scale for each run, which adds a fifth of FP8's own error."""
    is_fp8 = matrix.code is Code.FP8
    return widen.pack(to_int8(matrix, _LONGEST_RUN) if is_fp8 else matrix, as_integers=True)


def product(x: Tensor, matrix: Quantized, starts: Tensor | None) -> Tensor:
    """The result has all the panels' columns."""
    rows, inputs = x.shape
    panels = matrix.data.shape[-3]
    run = math.gcd(matrix.group, _LONGEST_RUN)
    runs = inputs // run
    # A row is its bytes, and then a pair of numbers for each run, in an odd number of cache lines.
    row_bytes = (-(-(inputs + runs * PAIR_BYTES) // 64) | 1) * 64
    rounded = torch.empty(rows + on_amx.ROWS, row_bytes, dtype=torch.uint8)
    out = torch.empty(rows, panels * TILE_COLUMNS)
    more = rounded.data_ptr(), row_bytes, runs, panels, *widen.describe(matrix), fit_threads()
    launch_runs(
        _product(int(matrix.code), run), x, out, [matrix.data, matrix.scales], starts, *more
    )
    return out


@cache
def _product(code: int, run: int) -> Kernel:
    is_packed = Code(code).bits == 4
    fits_amx = amx.IS_USABLE and run == on_amx.RUN and code != Code.FP4
    tile_rows = most_rows(Code(code))

    @kernel(code, run, parallel=True)
    def multiply(
        rows: int,
        x: int,
        out: int,
        words: int,
        scales: int,
        rounded: int,
        row_bytes: int,
        runs: int,
        panels: int,
        group: int,
        word_bytes: int,
        scale_bytes: int,
        threads: int,
    ) -> None:
        for number in prange(rows * runs):
            start = rounded + np.int64(number) // runs * row_bytes
            place = np.int64(number) % runs
            pair = start + run * runs + PAIR_BYTES * place
            round_run(code, run, x + 4 * run * number, start + run * place, pair)
        stride = 4 * TILE_COLUMNS * panels
        height = block_height(rows, max(32, _BLOCK_BYTES // row_bytes), threads)

        def one_panel(first: int, panel: int) -> None:
            count = min(height, rows - first)
            a = rounded + first * row_bytes
            b = words + panel * word_bytes, scales + panel * scale_bytes, group // run, runs
            c = out + first * stride + 4 * TILE_COLUMNS * panel
            if fits_amx and count > 2 * tile_rows:
                on_amx.multiply(is_packed, (a, row_bytes, count), b, (c, stride), word_bytes)
                return
            # One tile fetches a little ahead. Several share the fetching of the next panel.
            parts = -(-count // tile_rows)
            ahead = b[0] + (simd.SPREAD_BYTES if parts == 1 else word_bytes)
            for part in range(parts):
                row = count * part // parts
                end = count * (part + 1) // parts
                fetch = ahead + word_bytes * part // parts, -(-LINE_BYTES // parts)
                some = (a + row * row_bytes, row_bytes, end - row)
                sums = (c + row * stride, stride)
                multiply_tile(code, run, some, b, sums, fetch)

        sizes = rows, height, panels, threads
        taken = new_counters(sizes)
        for turn in prange(panels):
            first_row, first_panel, end_panel = first_item(np.int64(turn), taken, sizes)
            while first_row < rows:
                for panel in range(first_panel, end_panel):
                    one_panel(first_row, panel)
                first_row, first_panel, end_panel = next_item(np.int64(turn), taken, sizes)

    return multiply
