"""Attention to chosen tokens. They are gathered into blocks, which ordinary attention then reads.

The copy is cheap beside the attention, in which every head multiplies by each token twice.
"""

import numpy as np
import torch
from numba import prange, types
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cpu.attention import attend
from workers.kernels.cpu.jit import Array, kernel
from workers.kernels.cpu.tape import launch

_WORKSPACE_BYTES = 24 << 20  # for the tokens of as many rows as fit, or of one
_memcpy = types.ExternalFunction("memcpy", types.intp(*[types.intp] * 3))


def attend_chosen(
    queries: Tensor, pages: Pages, spans: Spans, scale: float, chosen: Tensor
) -> Tensor:
    row_bytes = chosen.shape[1] * queries.shape[2] * pages.values.itemsize
    at_once = max(1, _WORKSPACE_BYTES // row_bytes)
    results = []
    for first in range(0, len(queries), at_once):
        rows = slice(first, first + at_once)
        gathered, own = _gather(pages, spans, chosen[rows], first)
        results.append(attend(queries[rows], gathered, own, scale, None))
    return torch.cat(results) if results[1:] else results[0]


def _gather(pages: Pages, spans: Spans, chosen: Tensor, first_row: int) -> tuple[Pages, Spans]:
    """Each row becomes a sequence of its chosen tokens alone, and is the last of them."""
    rows, count = chosen.shape
    latents = pages.values
    _, _, block_tokens, dim = latents.shape
    blocks = -(-count // block_tokens)
    workspace = latents.new_empty(rows * blocks, 1, block_tokens, dim)
    own = Spans(
        starts=chosen.new_empty(rows + 1),
        positions=chosen.new_empty(rows),
        block_tables=chosen.new_empty(rows, blocks),
        drafted=chosen.new_empty(rows),  # Attention does not read it.
    )
    arrays = [chosen, spans.starts, spans.positions, spans.block_tables]
    arrays += [own.starts, own.positions, own.block_tables]
    addresses = latents.data_ptr(), workspace.data_ptr()
    sizes = latents.stride(0) * latents.itemsize, dim * latents.itemsize, block_tokens
    launch(_copy_tokens, *(each.numpy() for each in arrays), first_row, *addresses, *sizes)
    return Pages(workspace.mT, workspace, pages.key_only), own


@kernel(parallel=True)
def _copy_tokens(
    chosen: Array,
    starts: Array,
    positions: Array,
    tables: Array,
    own_starts: Array,
    own_positions: Array,
    own_tables: Array,
    first_row: int,
    latents: int,
    workspace: int,
    page_bytes: int,
    token_bytes: int,
    block_tokens: int,
) -> None:
    rows, blocks = own_tables.shape
    real_rows = min(rows, max(0, starts[-1] - first_row))
    own_starts[0] = 0
    for row in range(rows):
        own_starts[row + 1] = min(row + 1, real_rows)
        own_positions[row] = min(positions[first_row + row], chosen.shape[1] - 1)
        for block in range(blocks):
            own_tables[row, block] = row * blocks + block
    span = 0
    for row in range(real_rows):
        while starts[span + 1] <= first_row + row:
            span += 1
        table = tables[span]
        gathered = workspace + row * blocks * block_tokens * token_bytes
        for place in prange(own_positions[row] + 1):
            block, token = divmod(chosen[row, place], block_tokens)
            at = latents + table[block] * page_bytes + token * token_bytes
            _memcpy(gathered + np.int64(place) * token_bytes, at, token_bytes)
