"""Matrix products: cuBLAS for dense ones, and one launch for all of a layer's experts."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Matrix
from workers.kernels.cuda.elementwise import activate
from workers.kernels.cuda.tiles import find_tile, most_tiles
from workers.models.architecture import Activation

_COLUMNS = 64
_DEPTH_BYTES = 128


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    return Matrix(weight, len(weight), None if bias is None else bias.to(weight.dtype))


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    return F.embedding(tokens, matrix.data)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x.to(matrix.data.dtype), matrix.data, matrix.bias)


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix) -> Tensor:
    """Sorts the (row, expert) pairs by expert, so that each expert has a run of them."""
    experts, each = len(up.data), chosen.shape[1]
    # Pairs whose experts are on other ranks sort last, and so are in no run.
    numbers, pairs = torch.where(chosen < 0, experts, chosen).flatten().sort()
    every = torch.arange(experts + 1, device=x.device)
    starts = torch.searchsorted(numbers, every, out_int32=True)
    inner = _multiply(x.to(up.data.dtype), up, pairs, starts, each)
    outputs = _multiply(activate(inner, Activation.GATED_SILU), down, pairs, starts, 1)
    return (outputs.unflatten(0, chosen.shape) * weights[:, :, None]).sum(1).to(x.dtype)


def _multiply(x: Tensor, matrices: Matrix, pairs: Tensor, starts: Tensor, each: int) -> Tensor:
    """Row p of the result is row p // each of `x`, times the matrix of pair p's expert."""
    experts, outputs, inputs = matrices.data.shape
    out = x.new_zeros(len(pairs), outputs)
    rows = 16 if len(pairs) <= 16 * experts else 64
    _multiply_runs[most_tiles(len(pairs), experts, rows), triton.cdiv(outputs, _COLUMNS)](
        *(x, matrices.data, out, pairs, starts),
        *(experts, outputs, inputs, each, rows, _COLUMNS, _DEPTH_BYTES // x.itemsize),
    )
    return out


@triton.jit
def _multiply_runs(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, first, end = find_tile(starts, EXPERTS, tl.program_id(0), ROWS)
    if first >= end:
        return
    place = first + tl.arange(0, ROWS)[:, None]
    pair = tl.load(pairs + place, place < end, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left = x + pair // EACH * INPUTS
    right = matrices + (expert.to(tl.int64) * OUTPUTS + column) * INPUTS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        k = done + tl.arange(0, DEPTH)
        a = tl.load(left + k[None, :], (k < INPUTS)[None, :], 0.0)
        b = tl.load(right + k[:, None], (k < INPUTS)[:, None] & (column < OUTPUTS), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out + pair * OUTPUTS + column, total, (place < end) & (column < OUTPUTS))
