"""Attention to chosen tokens, where they lie.

The KV cache is viewed as blocks of one token. Each row is then a sequence of its own, whose block
table lists its chosen tokens, and ordinary decode attention reads just those.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cuda import attention
from workers.kernels.cuda.tiles import find_run

_ROWS_AT_ONCE = 1024  # More spans than this would need a work list's kernel of their own.
_LISTED_AT_ONCE = 512


def attend_chosen(
    queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    chosen: Tensor,
    invariant: bool = False,
) -> Tensor:
    tokens = _by_token(pages)
    results = []
    for first in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        own = _own_spans(spans, first, chosen[rows])
        _list_tokens[len(own.positions), triton.cdiv(chosen.shape[1], _LISTED_AT_ONCE)](
            chosen,
            own.block_tables,
            spans.starts,
            spans.block_tables,
            spans=len(spans.block_tables),
            first_row=first,
            table_width=spans.block_tables.stride(0),
            page_steps=pages.values.stride(0) // tokens.values.stride(0),
            TOKEN_STEPS=pages.values.stride(2) // tokens.values.stride(0),
            BLOCK=pages.values.shape[2],
            COUNT=chosen.shape[1],
            AT_ONCE=_LISTED_AT_ONCE,
        )
        results.append(attention.attend(queries[rows], tokens, own, scale, None, None, invariant))
    return torch.cat(results) if results[1:] else results[0]


def _by_token(pages: Pages) -> Pages:
    """The first axis steps over every place where a token may start."""
    latents = pages.values
    blocks, _, block_tokens, dim = latents.shape
    step = math.gcd(latents.stride(0), dim)
    last_start = (blocks - 1) * latents.stride(0) + (block_tokens - 1) * dim
    tokens = latents.as_strided((last_start // step + 1, 1, 1, dim), (step, dim, dim, 1))
    return Pages(tokens.mT, tokens, pages.key_only)


def _own_spans(spans: Spans, first_row: int, chosen: Tensor) -> Spans:
    """A span for each row. A step's layers share them, and each writes the tables anew."""
    rows, count = chosen.shape
    key = _own_spans, first_row, count
    if key not in spans.derived:
        every = torch.arange(rows + 1, dtype=torch.int32, device=chosen.device)
        spans.derived[key] = Spans(
            starts=every.minimum((spans.starts[-1] - first_row).clamp(min=0)),
            positions=spans.positions[first_row : first_row + rows].clamp(max=count - 1),
            block_tables=torch.empty_like(chosen, dtype=torch.int64),
            drafted=chosen.new_zeros(rows),
        )
    own: Spans = spans.derived[key]
    return own


@triton.jit(do_not_specialize=["spans", "first_row", "table_width", "page_steps"])
def _list_tokens(
    chosen: tl.tensor,
    own_tables: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    spans: tl.tensor,
    first_row: tl.tensor,
    table_width: tl.tensor,
    page_steps: tl.tensor,
    TOKEN_STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    if row >= tl.load(starts + spans):
        return
    table = tables + find_run(starts, spans, row).to(tl.int64) * table_width
    place = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    position = tl.load(chosen + row.to(tl.int64) * COUNT + place, place < COUNT, 0)
    page = tl.load(table + position // BLOCK).to(tl.int64)
    token = page * page_steps + position % BLOCK * TOKEN_STEPS
    tl.store(own_tables + tl.program_id(0) * COUNT + place, token, place < COUNT)
