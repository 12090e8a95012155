"""A matrix product on AMX.

Weights lie as [input pair of a step, panel and step, column, 2], so each of a tile's 16 lines comes
from its own run of memory. A core reads 16 runs at once about 1.4 times as fast as it reads one.
"""

import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from workers.kernels.cpu.amx import SIDE
from workers.kernels.cpu.amx.tiles import (
    LINE,
    configure,
    lines_of,
    multiply,
    prefetch,
    put_row,
    release,
)
from workers.kernels.cpu.jit import even_part, kernel
from workers.kernels.cpu.runs import launch_runs
from workers.quantization.matrices import Matrix

_BLOCK_BYTES = 1 << 20  # of the rows, which stay in the second-level cache for all the panels
_CHUNK_STEPS = 18  # of a panel, which stay in the first-level cache for all the rows
_STEP = 2 * LINE  # in each run
_AHEAD = 4 * _STEP
_SPARE_STEPS = 3  # Runs that lay a power of two apart would evict each other from the caches.


def pack(weight: Tensor) -> Tensor:
    """Both sides of `weight` are multiples of SIDE."""
    tiles = weight.view(len(weight) // SIDE, SIDE, -1, SIDE // 2, 2).permute(3, 0, 2, 1, 4)
    return F.pad(tiles.flatten(1, 2), (0, 0, 0, 0, 0, _SPARE_STEPS)).contiguous()


def rows_of(matrix: Matrix, numbers: Tensor) -> Tensor:
    tiles = matrix.data[:, :-_SPARE_STEPS].unflatten(1, (-(-matrix.outputs // SIDE), -1))
    return tiles.permute(1, 3, 2, 0, 4)[numbers // SIDE, numbers % SIDE]


def product(x: Tensor, matrix: Matrix, starts: Tensor | None) -> Tensor:
    """The result has all the panels' columns."""
    (rows, inputs) = x.shape
    panels = -(-matrix.outputs // SIDE)
    assert matrix.data.shape[-3] == panels * inputs // SIDE + _SPARE_STEPS
    # Tiles may reach past the last row. Those rows are never set, and change no other.
    room = rows if rows <= 16 else rows + 2 * -(-rows // 32)
    tiled = torch.empty(room * inputs, dtype=torch.bfloat16)
    out = torch.empty(room, panels * SIDE)
    launch_runs(_product, x, out, [matrix.data], starts, tiled.data_ptr(), inputs // SIDE, panels)
    return out if rows == room else out[:rows]


@kernel(parallel=True)
def _product(
    rows: int, x: int, out: int, weights: int, tiled: int, steps: int, panels: int
) -> None:
    tiles = 1 if rows <= 16 else 2 * -(-rows // 32)
    height = max(1, -(-rows // tiles))
    for row in prange(rows):
        put_row(x + 2 * LINE * steps * row, lines_of(tiled, row, height, steps), steps)
    stride = 4 * SIDE * panels
    tile_bytes = steps * height * LINE
    pairs = -(-tiles // 2)
    depth = even_part(steps, max(8, _BLOCK_BYTES // (tiles * height * LINE)))
    chunk = depth if pairs == 1 else even_part(depth, _CHUNK_STEPS)
    apart = (panels * steps + _SPARE_STEPS) * _STEP
    lines = -(-SIDE // pairs)
    for begin in range(0, steps, depth):
        end = min(steps, begin + depth)
        for panel in prange(panels):
            configure(height)
            for first in range(begin, end, chunk):
                b = weights + (panel * steps + first) * _STEP
                count = min(chunk, end - first)
                # One pass fetches just ahead. Several share the fetching of the next chunk.
                following = count if first + count < end else steps + begin - first
                ahead = b + (_AHEAD if pairs == 1 else following * _STEP)
                for pair in range(pairs):
                    a = tiled + 2 * pair * tile_bytes + first * height * LINE
                    c = out + 2 * pair * height * stride + 4 * SIDE * panel, stride
                    fetch = ahead, apart, pair * count * lines, lines
                    a_tiles = (a, tile_bytes * (tiles > 1))
                    b_tiles = (b, apart, _STEP)
                    if first == begin and pairs > 1:  # A tile's store waits for each line in turn.
                        for at in range(c[0], c[0] + 2 * height * stride, stride):
                            prefetch(at), prefetch(at + LINE)
                    multiply(a_tiles, height, b_tiles, c, count, first > 0, fetch)
            release()
