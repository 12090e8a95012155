"""Matrix products over packed weights.

A weight is cut into panels of TILE_COLUMNS outputs, each contiguous, so that decoding reads
memory straight through: [panel, input, column], or [panel, input pair, column, 2].
"""

from functools import cache

import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from workers.kernels import Matrix
from workers.kernels.cpu import amx, simd
from workers.kernels.cpu.amx import matmul as on_amx
from workers.kernels.cpu.jit import Array, Kernel, even_part, kernel
from workers.kernels.cpu.simd import (
    BFLOAT16,
    FLOAT32,
    TILE_COLUMNS,
    address,
    multiply,
    registers,
    store,
    widen,
)
from workers.kernels.cpu.tape import launch

# A few rows are bound by memory, and take each panel in short runs while a later run is fetched.
_FEW_ROWS, _SHORT_RUN = 24, 64
# More are bound by arithmetic. A block of them stays in the second-level cache for all the panels.
_BLOCK_ROWS, _BLOCK_DEPTH = 264, 768
_ROOM = _BLOCK_DEPTH * TILE_COLUMNS

_Rows = tuple[int, int]


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float32


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    outputs, inputs = weight.shape
    paired = simd.HAS_PAIR_DOT and weight.dtype == torch.bfloat16 and inputs % 2 == 0
    columns = amx.SIDE if paired and amx.IS_USABLE and inputs % amx.SIDE == 0 else TILE_COLUMNS
    if spare := -outputs % columns:
        weight = F.pad(weight, (0, 0, 0, spare))
    if columns != TILE_COLUMNS:
        return Matrix(on_amx.pack(weight), outputs, bias)
    run = 2 if paired else 1
    panels = weight.view(-1, columns, inputs // run, run).transpose(1, 2)
    return Matrix(panels.contiguous(), outputs, bias)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    if (columns := matrix.data.shape[2]) != TILE_COLUMNS:
        return on_amx.rows_of(matrix, tokens).flatten(1).float()
    return matrix.data[tokens // columns, :, tokens % columns].flatten(1).float()


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    assert x.is_contiguous()
    columns = matrix.data.shape[2]
    out = _vector_product(x, matrix.data) if columns == TILE_COLUMNS else on_amx.product(x, matrix)
    if matrix.outputs % columns:
        out = out[:, : matrix.outputs].contiguous()
    return out if matrix.bias is None else out.add_(matrix.bias)


def _vector_product(x: Tensor, data: Tensor) -> Tensor:
    panels, depth, _, run = data.shape
    assert x.shape[1] == depth * run
    format_ = simd.PAIRS if run == 2 else simd.FORMATS[data.dtype]
    x = to_bfloat16(x) if run == 2 else x
    out = torch.empty(len(x), panels * TILE_COLUMNS)
    launch(_product(format_), x.data_ptr(), data.data_ptr(), out.data_ptr(), len(x), depth, panels)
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
    line, is_narrow = TILE_COLUMNS * simd.ELEMENT_BYTES[format_], simd.ELEMENT_BYTES[format_] == 2
    wide_format = FLOAT32 if is_narrow else format_

    @kernel(format_)
    def one_panel(a: _Rows, b: int, c: _Rows, shape: _Rows, add: bool, following: int) -> None:
        """As `multiply`. The same part of the next panel lies at `following`."""
        rows, depth = shape
        if rows <= _FEW_ROWS:
            for k in range(0, depth, _SHORT_RUN):
                at, run, x = b + k * line, min(_SHORT_RUN, depth - k), (a[0] + 4 * k, a[1])
                fetch = at + simd.SPREAD_BYTES, run * line
                multiply(format_, TILE_COLUMNS, x, at, c, (rows, run), add or k > 0, fetch, 4, True)
            return
        if is_narrow:  # To widen the weights in every tile would take a quarter of the time.
            wide = address(registers(_ROOM))
            for k in range(depth):
                widen(format_, b + k * line, wide + 4 * k * TILE_COLUMNS)
            b = wide
        multiply(
            wide_format, TILE_COLUMNS, a, b, c, shape, add, (following, depth * line), 1, False
        )

    @kernel(format_, parallel=True)
    def product(x: int, weights: int, out: int, rows: int, depth: int, panels: int) -> None:
        stride, height = 4 * TILE_COLUMNS * panels, even_part(rows, _BLOCK_ROWS)
        run = depth if rows <= _FEW_ROWS else even_part(depth, _BLOCK_DEPTH)
        for row in range(0, rows, height):
            for k in range(0, depth, run):
                for panel in prange(panels):
                    a, b = (
                        (x + 4 * (row * depth + k), 4 * depth),
                        weights + (panel * depth + k) * line,
                    )
                    c = out + row * stride + 4 * TILE_COLUMNS * panel, stride
                    shape = min(height, rows - row), min(run, depth - k)
                    one_panel(a, b, c, shape, k > 0, b + depth * line)

    return product
