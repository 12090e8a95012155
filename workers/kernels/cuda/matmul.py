"""Matrix products: cuBLAS for dense ones, and one launch for all of a layer's experts."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Matrix
from workers.kernels.cuda.elementwise import activate
from workers.kernels.cuda.tiles import find_tile, most_tiles, tuned
from workers.models.architecture import Activation

_COLUMNS = 64
_DEPTH_BYTES = 128
# Rows, columns, warps and stages. All have at least 64 rows, so all use the same instruction.
_SHORT_TILES = (64, 64, 4, 4), (64, 32, 4, 6), (64, 128, 4, 4)
_TALL_TILES = (128, 128, 8, 3), (128, 256, 8, 3), (64, 128, 4, 4)


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    return weights


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    return Matrix(weight, len(weight), None if bias is None else bias.to(weight.dtype))


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    return F.embedding(tokens, matrix.data)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x.to(matrix.data.dtype), matrix.data, matrix.bias)


def invariant_linear(x: Tensor, matrix: Matrix) -> Tensor:
    """cuBLAS picks its order of summing by the number of rows. This sums along K in one order."""
    weight, rows = matrix.data, len(x)
    out, depth = weight.new_empty(rows, len(weight)), _DEPTH_BYTES // weight.itemsize
    is_tall = rows > 64 and weight.dtype != torch.float32
    kernel = tuned(_multiply, "ROWS COLUMNS", _TALL_TILES if is_tall else _SHORT_TILES)
    kernel[lambda t: (triton.cdiv(rows, t["ROWS"]) * triton.cdiv(len(weight), t["COLUMNS"]),)](
        x.to(weight.dtype), weight, out, rows, *weight.shape, depth
    )
    return out if matrix.bias is None else out.add_(matrix.bias)


def mix_experts(
    x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix, invariant: bool = False
) -> Tensor:
    """Sorts the (row, expert) pairs by expert, so that each expert has a run of them."""
    experts, each = len(up.data), chosen.shape[1]
    # Pairs whose experts are on other ranks sort last, and so are in no run.
    numbers, pairs = torch.where(chosen < 0, experts, chosen).flatten().sort()
    every = torch.arange(experts + 1, device=x.device)
    starts = torch.searchsorted(numbers, every, out_int32=True)
    rows = 16 if len(pairs) <= 16 * experts and not invariant else 64

    def multiply(x: Tensor, matrices: Matrix, each: int) -> Tensor:
        """Row p of the result is row p // each of `x`, times the matrix of pair p's expert."""
        _, outputs, inputs = matrices.data.shape
        out = x.new_zeros(len(pairs), outputs)
        _multiply_runs[most_tiles(len(pairs), experts, rows), triton.cdiv(outputs, _COLUMNS)](
            *(x, matrices.data, out, pairs, starts),
            *(experts, outputs, inputs, each, rows, _COLUMNS, _DEPTH_BYTES // x.itemsize),
        )
        return out

    inner = activate(multiply(x.to(up.data.dtype), up, each), Activation.GATED_SILU)
    terms, out, width = multiply(inner, down, 1), torch.empty_like(x), x.shape[1]
    _add_terms[len(x), triton.cdiv(width, 1024)](terms, weights, out, each, width, 1024)
    return out


@triton.jit
def _add_terms(
    terms: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    EACH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for term in tl.static_range(EACH):
        pair = row * EACH + term
        total += tl.load(terms + pair * WIDTH + column, column < WIDTH) * tl.load(weights + pair)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, inside: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`left` is a column of pointers to rows of inputs, and `right` a row of them to weights."""
    total = tl.zeros([left.shape[0], right.shape[1]], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        k = done + tl.arange(0, DEPTH)
        a = tl.load(left + k[None, :], (k < INPUTS)[None, :], 0.0)
        b = tl.load(right + k[:, None], (k < INPUTS)[:, None] & inside, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Neighbouring programs take the same weights for up to 8 tiles of rows, which L2 then holds.
    band_tiles = 8 * tl.cdiv(OUTPUTS, COLUMNS)
    band, tile = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(8, tl.cdiv(rows, ROWS) - 8 * band)
    row = ((8 * band + tile % height) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (tile // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    left = x + tl.minimum(row, rows - 1) * INPUTS
    total = _product(left, weight + column * INPUTS, column < OUTPUTS, INPUTS, DEPTH)
    tl.store(out + row * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))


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
    total = _product(left, right, column < OUTPUTS, INPUTS, DEPTH)
    tl.store(out + pair * OUTPUTS + column, total, (place < end) & (column < OUTPUTS))
