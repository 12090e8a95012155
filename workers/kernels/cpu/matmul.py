"""Matrix products over packed weights.

A weight is cut into panels of TILE_COLUMNS outputs, each contiguous, so that decoding reads
memory straight through: [panel, input, column], or [panel, input pair, column, 2].
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels.cpu import amx, integer, shorts, simd, widen
from workers.kernels.cpu.amx import matmul as on_amx
from workers.kernels.cpu.jit import Array, Kernel, even_part, kernel
from workers.kernels.cpu.runs import Runs, launch_runs
from workers.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT32,
    TILE_COLUMNS,
    address,
    multiply,
    registers,
    store,
)
from workers.kernels.cpu.tape import launch
from workers.kernels.cpu.threads import fit_threads
from workers.kernels.cpu.work_items import (
    FEW_ROWS,
    block_height,
    first_item,
    new_counters,
    next_item,
)
from workers.quantization import matrices
from workers.quantization.matrices import Matrix, Quantized

# A few rows are bound by memory, and take each panel in short runs while a later run is fetched.
_SHORT_RUN = 64
# More are bound by arithmetic. A block of them stays in the second-level cache for several panels.
_BLOCK_ROWS = 264
_BLOCK_DEPTH = 768
_ROOM = _BLOCK_DEPTH * TILE_COLUMNS
# Packing takes this much of each row at a time, so that what it writes stays in the cache.
_TURNED_BYTES = 256

_Rows = tuple[int, int]


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float32


def pack(matrix: Matrix) -> Matrix:
    if isinstance(matrix, Quantized):
        if integer.takes(matrix):
            return integer.pack(matrix)
        return widen.pack(matrix, matrix.code.is_integer)
    if shorts.takes(matrix):
        return shorts.pack(matrix)
    inputs = matrix.data.shape[1]
    paired = matrix.data.dtype == torch.bfloat16 and inputs % 2 == 0
    if paired and amx.IS_USABLE and inputs % amx.SIDE == 0:
        return replace(matrix, data=on_amx.pack(matrices.pad_rows(matrix.data, amx.SIDE)))
    weight = matrices.pad_rows(matrix.data, TILE_COLUMNS).contiguous()
    run = 2 if paired else 1
    panels = len(weight) // TILE_COLUMNS
    depth = inputs // run
    data = weight.new_empty(panels, depth, TILE_COLUMNS, run)
    _turning(run * weight.itemsize)(weight.data_ptr(), data.data_ptr(), panels, depth)
    return replace(matrix, data=data)


@cache
def _turning(size: int) -> Kernel:
    """Makes rows into panels. Torch's transposing copy takes several times as long."""
    at_once = _TURNED_BYTES // size

    @kernel(size)
    def turn(rows: int, target: int, panels: int, depth: int) -> None:
        for panel in range(panels):
            for k in range(0, depth, at_once):
                count = min(at_once, depth - k)
                for column in range(TILE_COLUMNS):
                    source = rows + size * ((panel * TILE_COLUMNS + column) * depth + k)
                    place = target + size * ((panel * depth + k) * TILE_COLUMNS + column)
                    simd.scatter(size, source, place, size * TILE_COLUMNS, count)

    return turn


def repack(matrix: Matrix) -> Matrix:
    return matrix


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Quantized):
        return matrices.widen(widen.unpack_rows(matrix, tokens))
    if isinstance(matrix, shorts.Shorts):
        return shorts.rows_of(matrix, tokens)
    if (columns := matrix.data.shape[2]) != TILE_COLUMNS:
        return on_amx.rows_of(matrix, tokens).flatten(1).float()
    return matrix.data[tokens // columns, :, tokens % columns].flatten(1).float()


def linear(x: Tensor, matrix: Matrix, runs: Runs | None = None) -> Tensor:
    """With `runs`, the matrix is a stack. Rows that are in no run give any result."""

    def of_rows(tensor: Tensor) -> Tensor:
        return tensor if runs is None else tensor.index_select(0, runs.numbers)

    assert x.is_contiguous()
    starts = runs.starts if runs else None
    if isinstance(matrix, Quantized):
        x = x if matrix.order is None else x.gather(1, of_rows(matrix.order).expand(len(x), -1))
        out = (integer.product if integer.takes(matrix) else _widening_product)(x, matrix, starts)
    elif isinstance(matrix, shorts.Shorts):
        out = shorts.product(x, matrix, starts)
    else:
        on_vectors = matrix.data.shape[-2] == TILE_COLUMNS
        out = (_vector_product if on_vectors else on_amx.product)(x, matrix, starts)
    if matrix.outputs < out.shape[1]:
        out = out[:, : matrix.outputs].contiguous()
    if isinstance(matrix, Quantized) and matrix.gains is not None:
        out.mul_(of_rows(matrix.gains))
    return out if matrix.bias is None else out.add_(of_rows(matrix.bias))


def _vector_product(x: Tensor, matrix: Matrix, starts: Tensor | None) -> Tensor:
    panels, depth, _, run = matrix.data.shape[-4:]
    assert x.shape[1] == depth * run
    format_ = simd.PAIRS if run == 2 else simd.FORMATS[matrix.data.dtype]
    x = to_bfloat16(x) if run == 2 and simd.HAS_PAIR_DOT else x
    out = torch.empty(len(x), panels * TILE_COLUMNS)
    launch_runs(_product(format_), x, out, [matrix.data], starts, depth, panels, fit_threads())
    return out


def _widening_product(x: Tensor, matrix: Quantized, starts: Tensor | None) -> Tensor:
    panels = matrix.data.shape[-3]
    out = torch.empty(len(x), panels * TILE_COLUMNS)
    more = x.shape[1], panels, int(matrix.code), *widen.describe(matrix)
    launch_runs(_widen_and_multiply, x, out, [matrix.data, matrix.scales], starts, *more)
    return out


def to_bfloat16(x: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    launch(_round, x.numpy().ravel(), out.data_ptr())
    return out


@kernel(parallel=True)
def _round(x: Array, out: int) -> None:
    for i in prange(len(x)):
        store(BFLOAT16, out, i, x[i])


@cache
def _product(format_: int) -> Kernel:
    line = TILE_COLUMNS * simd.ELEMENT_BYTES[format_]
    vectors = simd.vectors_of(format_)
    step = 4 * vectors  # the bytes of a row for each line of a panel
    is_narrow = simd.ELEMENT_BYTES[format_] < step
    wide_format = FLOAT32 if is_narrow else format_

    @kernel(format_, parallel=True)
    def product(
        rows: int, x: int, out: int, weights: int, depth: int, panels: int, threads: int
    ) -> None:
        def one_panel(a: _Rows, b: int, c: _Rows, shape: _Rows, add: bool, following: int) -> None:
            """As `multiply`. The same part of the next panel lies at `following`."""
            rows, depth = shape
            if rows <= FEW_ROWS:
                for k in range(0, depth, _SHORT_RUN):
                    at = b + k * line
                    run = min(_SHORT_RUN, depth - k)
                    x = (a[0] + step * k, a[1])
                    fetch = at + simd.SPREAD_BYTES, run * line
                    multiply(
                        format_, TILE_COLUMNS, x, at, c, (rows, run), add or k > 0, fetch, 4, True
                    )
                return
            if is_narrow:  # To widen the weights in every tile would take a quarter of the time.
                wide = address(registers(_ROOM))
                for k in range(depth):
                    simd.widen(format_, TILE_COLUMNS, b + k * line, wide + step * k * TILE_COLUMNS)
                b = wide
            fetch = following, depth * line
            multiply(
                wide_format, TILE_COLUMNS, a, b, c, (rows, depth * vectors), add, fetch, 1, False
            )

        stride = 4 * TILE_COLUMNS * panels
        height = block_height(rows, _BLOCK_ROWS, threads)
        run = depth if rows <= FEW_ROWS else even_part(depth, _BLOCK_DEPTH // vectors)
        sizes = rows, height, panels, threads
        taken = new_counters(sizes)
        for turn in prange(panels):
            row, first, end = first_item(np.int64(turn), taken, sizes)
            while row < rows:
                for k in range(0, depth, run):
                    for panel in range(first, end):
                        a = (x + step * (row * depth + k), step * depth)
                        b = weights + (panel * depth + k) * line
                        c = out + row * stride + 4 * TILE_COLUMNS * panel, stride
                        shape = min(height, rows - row), min(run, depth - k)
                        one_panel(a, b, c, shape, k > 0, b + depth * line)
                row, first, end = next_item(np.int64(turn), taken, sizes)

    return product


@kernel(parallel=True)
def _widen_and_multiply(
    rows: int,
    x: int,
    out: int,
    words: int,
    scales: int,
    depth: int,
    panels: int,
    code: int,
    group: int,
    word_bytes: int,
    scale_bytes: int,
) -> None:
    """Quantized weights are widened a run at a time, for all the rows of a block."""
    stride = 4 * TILE_COLUMNS * panels
    height = even_part(rows, _BLOCK_ROWS)
    run, block = (widen.STEP, depth) if rows <= FEW_ROWS else (_BLOCK_DEPTH, _BLOCK_DEPTH)
    ahead = simd.SPREAD_BYTES if block >= depth else word_bytes
    for row in range(0, rows, height):
        for begin in range(0, depth, block):
            for panel in prange(panels):
                wide = address(registers(_ROOM))
                at = np.int64(panel)
                matrix = code, group, words + at * word_bytes, scales + at * scale_bytes
                c = out + row * stride + 4 * TILE_COLUMNS * at, stride
                for k in range(begin, min(depth, begin + block), run):
                    a = x + 4 * (row * depth + k), 4 * depth
                    shape = min(height, rows - row), min(run, depth - k)
                    for done in range(0, shape[1], widen.STEP):
                        target = wide + 4 * TILE_COLUMNS * done
                        widen.step(matrix, (k + done) // widen.STEP, ahead, target)
                    multiply(FLOAT32, TILE_COLUMNS, a, wide, c, shape, k > 0, (0, 0), 0, False)
