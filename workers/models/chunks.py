"""Chunked attention, in which a token sees only the earlier tokens of its own chunk.

Chunks begin at the multiples of their length. So each is like a sequence of its own, whose
positions count from zero and whose block table is a part of the whole one. A step's spans are cut
where chunks begin, and the kernels then run plain causal attention on the pieces.

No value is read on the host, and every shape follows from the step's, so a graph can hold this.
"""

import torch
from torch import Tensor

from workers.kernels import Spans


def within_chunks(spans: Spans, chunk_tokens: int, block_tokens: int) -> Spans:
    """A chunk must be whole blocks. A step's layers share the result."""
    key = within_chunks, chunk_tokens
    if key not in spans.derived:
        spans.derived[key] = _cut(spans, chunk_tokens, block_tokens)
    return spans.derived[key]


def _cut(spans: Spans, chunk_tokens: int, block_tokens: int) -> Spans:
    positions = spans.positions % chunk_tokens
    starts = spans.starts if spans.is_decoding else _starts_of_pieces(spans, chunk_tokens)
    count, width = spans.block_tables.shape
    # The pieces of the padding are empty, and may name any blocks.
    first_rows = starts[:-1].clamp(max=len(positions) - 1)
    owners = torch.searchsorted(spans.starts, first_rows, right=True).sub_(1).clamp_(max=count - 1)
    first_blocks = (spans.positions - positions)[first_rows] // block_tokens
    places = torch.arange(min(width, chunk_tokens // block_tokens), device=starts.device)
    places = (first_blocks[:, None] + places).clamp_(max=width - 1)
    tables = spans.block_tables[owners[:, None], places]
    # Only a recurrent state cares which rows are a draft.
    return Spans(starts, positions, tables, drafted=torch.zeros_like(first_rows))


def _starts_of_pieces(spans: Spans, chunk_tokens: int) -> Tensor:
    """The rows that begin a span or a chunk, in order, and then the end as often as needed."""
    rows = len(spans.positions)
    count = len(spans.block_tables)
    most_cuts = count + rows // chunk_tokens
    # With as many pieces as rows, `Spans.is_decoding` would take each piece to have one row.
    if count + most_cuts == rows:
        most_cuts += 1
    numbers = torch.arange(rows, dtype=torch.int32, device=spans.starts.device)
    end = spans.starts[-1:]
    next_spans = torch.searchsorted(spans.starts, numbers).clamp_(max=count)
    begins_span = spans.starts[next_spans] == numbers
    begins_piece = begins_span | (spans.positions % chunk_tokens == 0)
    wanted = torch.arange(1, count + most_cuts + 2, device=numbers.device)
    found = torch.searchsorted(begins_piece.cumsum(0), wanted, out_int32=True)
    return torch.minimum(found, end)
