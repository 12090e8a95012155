"""The tiles that a product may use, by its weights' form and its number of rows.

The first of each list fits any GPU.
"""

import bisect

import torch

from workers.kernels.cuda.libraries.humming import Repacked
from workers.kernels.cuda.product_kernel import ProductTile
from workers.quantization.matrices import Matrix, Quantized

# A product's back end is chosen for each of these numbers of rows. It serves up to that many.
ROW_BUCKETS = (16, 32, 64, 128, 256, 512, 2048)
_SMALLEST_TUNED = 1 << 16  # weights
PLAIN = ProductTile(rows=16, outputs=64, depth=32, warps=4, stages=3)  # for all that is not tuned


def bucket(rows: int) -> int:
    return ROW_BUCKETS[bisect.bisect_left(ROW_BUCKETS, rows, hi=len(ROW_BUCKETS) - 1)]


def input_dtype(matrix: Matrix) -> torch.dtype:
    return matrix.dtype if isinstance(matrix, Quantized | Repacked) else matrix.data.dtype


def describe(matrix: Matrix, inputs: int) -> str:
    """All of a matrix that decides which back end suits it."""
    form = str(input_dtype(matrix)).removeprefix("torch.")
    if isinstance(matrix, Quantized):
        factor = "FP8" if matrix.fp8_inputs else form
        form = f"{matrix.code.name} in groups of {matrix.group} by {factor}, giving {form}"
    return f"{matrix.outputs}x{inputs} in {form}{'' if matrix.bias is None else ', with a bias'}"


def is_plain(matrix: Matrix, inputs: int) -> bool:
    """Whether tuning is not worth its time. float32 uses no tensor cores."""
    return input_dtype(matrix) == torch.float32 or matrix.outputs * inputs < _SMALLEST_TUNED


def tiles(matrix: Matrix, rows: int) -> list[ProductTile]:
    """For a bucket of rows."""
    if not isinstance(matrix, Quantized):
        return _float_tiles(rows)
    return _fp8_tiles(matrix, rows) if matrix.fp8_inputs else _widening_tiles(rows)


def unsplit_tiles(matrix: Matrix, rows: int) -> list[ProductTile]:
    """These all sum in one order, since tiles of 64 outputs or more all use one instruction."""
    return [tile for tile in tiles(matrix, rows) if tile.outputs >= 64 and tile.splits == 1]


# Below, a tile is its rows, outputs, depth, warps, stages and splits.


def _float_tiles(rows: int) -> list[ProductTile]:
    if rows <= 64:
        return [ProductTile(rows, 64, 128, 4, 3), ProductTile(rows, 64, 128, 4, 5)]
    return [ProductTile(128, 128, 64, 4, 3), ProductTile(256, 128, 64, 8, 3)]


def _fp8_tiles(matrix: Quantized, rows: int) -> list[ProductTile]:
    if rows <= 64:
        return [ProductTile(rows, 64, 256, 4, 4), ProductTile(rows, 64, 256, 4, 4, 2)]
    # With several groups in a row, a program keeps two sets of sums, and has room for fewer rows.
    most_rows = 64 if matrix.scales.shape[-1] > 1 else 128
    return [ProductTile(64, 64, 128, 4, 4), ProductTile(most_rows, 128, 128, 8, 4)]


def _widening_tiles(rows: int) -> list[ProductTile]:
    if rows <= 64:
        return [ProductTile(rows, 64, 128, 4, 3), ProductTile(rows, 64, 128, 4, 3, 4)]
    return [ProductTile(64, 64, 64, 4, 3), ProductTile(128, 128, 64, 8, 3)]
