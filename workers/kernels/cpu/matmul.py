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
from workers.kernels.cpu import simd
from workers.kernels.cpu.jit import Array, Kernel, kernel
from workers.kernels.cpu.simd import BFLOAT16, TILE_COLUMNS, multiply, store
from workers.kernels.cpu.tape import launch

# A panel's slice and the rows that it meets stay in the second-level cache.
_ROWS_AT_ONCE = 192
_DEPTH_AT_ONCE = 1024
_PREFETCH_BYTES = 4096


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    outputs, inputs = weight.shape
    paired = simd.HAS_PAIR_DOT and weight.dtype == torch.bfloat16 and inputs % 2 == 0
    if spare := -outputs % TILE_COLUMNS:
        weight = F.pad(weight, (0, 0, 0, spare))
    run = 2 if paired else 1
    panels = weight.view(-1, TILE_COLUMNS, inputs // run, run).transpose(1, 2)
    return Matrix(panels.contiguous(), outputs, bias)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    return matrix.data[tokens // TILE_COLUMNS, :, tokens % TILE_COLUMNS].flatten(1).float()


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    data = matrix.data
    panels, depth, _, run = data.shape
    rows, inputs = x.shape
    assert inputs == depth * run and x.is_contiguous()
    format_ = simd.PAIRS if run == 2 else simd.FORMATS[data.dtype]
    x = to_bfloat16(x) if run == 2 else x
    out = torch.empty(rows, panels * TILE_COLUMNS)
    launch(_product(format_), x.data_ptr(), data.data_ptr(), out.data_ptr(), rows, depth, panels)
    if matrix.outputs % TILE_COLUMNS:
        out = out[:, : matrix.outputs].contiguous()
    return out if matrix.bias is None else out.add_(matrix.bias)


def to_bfloat16(x: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    launch(_round, x.numpy().ravel(), out.data_ptr())
    return out


@kernel()
def _round(x: Array, out: int) -> None:
    for i in range(len(x)):
        store(BFLOAT16, out, i, x[i])


@cache
def _product(format_: int) -> Kernel:
    line_bytes = TILE_COLUMNS * simd.ELEMENT_BYTES[format_]

    @kernel(format_, parallel=True)
    def product(x: int, weights: int, out: int, rows: int, depth: int, panels: int) -> None:
        x_stride, out_stride = 4 * depth, 4 * TILE_COLUMNS * panels
        for row in range(0, rows, _ROWS_AT_ONCE):
            for panel in prange(panels):
                for k in range(0, depth, _DEPTH_AT_ONCE):
                    multiply(
                        format_,
                        TILE_COLUMNS,
                        (x + row * x_stride + 4 * k, x_stride),
                        weights + (panel * depth + k) * line_bytes,
                        (out + row * out_stride + 4 * TILE_COLUMNS * panel, out_stride),
                        (min(_ROWS_AT_ONCE, rows - row), min(_DEPTH_AT_ONCE, depth - k)),
                        k > 0,
                        _PREFETCH_BYTES,
                    )

    return product
