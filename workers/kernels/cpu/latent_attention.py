"""Latent attention, absorbed for short spans and expanded for long ones.

Absorbed, each head attends to the latent vectors themselves. Expanded into that head's keys and
values, each pair of a query and a key takes under a third of the arithmetic. But the whole context
must be expanded first, which pays only if many tokens then attend to it.
"""

import itertools
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from workers.kernels import LatentHeads, Pages, Spans
from workers.kernels.cpu.attention import attend, is_on_amx
from workers.kernels.cpu.experts import linear_each
from workers.kernels.cpu.matmul import embed, linear, pack
from workers.quantization.matrices import Matrix

_SHORTEST_EXPANDED = 256  # tokens of a span. For DeepSeek's sizes, the two forms tie at 158.
_WORKSPACE_BYTES = 64 << 20  # for the keys and values of as many heads as fit, or of one
_BLOCKS_AT_ONCE = 32


def attend_latent(
    queries: Tensor,
    plain_queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    heads: LatentHeads,
    invariant: bool = False,
) -> Tensor:
    """If `invariant`, every span is absorbed. So it is on AMX, which is quicker that way."""
    if invariant or len(queries) < _SHORTEST_EXPANDED or is_on_amx(pages):
        return _absorbed(queries, pages, spans, scale, heads)
    starts = spans.starts.tolist()
    is_long = (spans.starts.diff() >= _SHORTEST_EXPANDED).tolist()
    out = torch.zeros(len(queries), queries.shape[1] * heads.values.outputs)
    for are_long, run in itertools.groupby(range(len(is_long)), is_long.__getitem__):
        numbers = list(run)
        for taken in [[number] for number in numbers] if are_long else [numbers]:
            rows = slice(starts[taken[0]], starts[taken[-1] + 1])
            some = _only(spans, taken, rows)
            if are_long:
                own = torch.cat([queries[rows, :, : pages.key_only], plain_queries[rows]], dim=2)
                out[rows] = _expanded(own, pages, some, scale, heads)
            elif rows.stop > rows.start:
                out[rows] = _absorbed(queries[rows], pages, some, scale, heads)
    return out


def _only(spans: Spans, taken: list[int], rows: slice) -> Spans:
    """Some neighbouring spans, as if they were the whole step."""
    starts = spans.starts[taken[0] : taken[-1] + 2] - rows.start
    return Spans(starts, spans.positions[rows], spans.block_tables[taken], spans.drafted[taken])


def _absorbed(
    queries: Tensor, pages: Pages, spans: Spans, scale: float, heads: LatentHeads
) -> Tensor:
    mixed = attend(queries, pages, spans, scale, None).unflatten(1, (queries.shape[1], -1))
    return linear_each(mixed.transpose(0, 1), heads.values).transpose(0, 1).flatten(1).contiguous()


def _expanded(
    queries: Tensor, pages: Pages, span: Spans, scale: float, heads: LatentHeads
) -> Tensor:
    """A query is its turned dims and then its plain ones."""
    _, count, dim = queries.shape
    block_tokens = pages.values.shape[2]
    blocks = span.block_tables[0, : int(span.positions[-1]) // block_tokens + 1]
    head_bytes = 4 * len(blocks) * block_tokens * (dim + heads.values.outputs)
    at_once = max(1, _WORKSPACE_BYTES // head_bytes)
    in_order = replace(span, block_tables=torch.arange(len(blocks), dtype=torch.int32)[None])
    results = []
    for first in range(0, count, at_once):
        some = range(first, min(count, first + at_once))
        workspace = _expand(pages, blocks, heads, some, dim)
        own = queries[:, some.start : some.stop].contiguous()
        results.append(attend(own, workspace, in_order, scale, None))
    return torch.cat(results, dim=1)


def _expand(pages: Pages, blocks: Tensor, heads: LatentHeads, some: range, dim: int) -> Pages:
    """Some heads' keys, of `dim` dims, and their values, in float32."""
    turned = pages.key_only
    block_tokens = pages.values.shape[2]
    sizes = [dim * block_tokens, heads.values.outputs * block_tokens]
    keys, values = torch.empty(len(blocks), len(some), sum(sizes)).split(sizes, dim=2)
    keys = keys.unflatten(2, (dim, block_tokens))
    values = values.unflatten(2, (block_tokens, -1))
    matrix = _expanding_matrix(heads, some)
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(first, first + _BLOCKS_AT_ONCE)
        latents = pages.values[blocks[part], 0].float()
        both = linear(latents[..., turned:].flatten(0, 1).contiguous(), matrix)
        both = both.view(len(latents), block_tokens, len(some), -1).transpose(1, 2)
        keys[part, :, :turned] = latents[:, None, :, :turned].mT
        keys[part, :, turned:] = both[..., : dim - turned].mT
        values[part] = both[..., dim - turned :]
    return Pages(keys, values)


def _expanding_matrix(heads: LatentHeads, some: range) -> Matrix:
    """From a latent vector to each head's plain dims of a key, and then its value."""

    def weights(stack: Matrix, head: int) -> Tensor:
        return embed(torch.arange(stack.outputs), stack.map(itemgetter(head)))

    rows = [(weights(heads.keys, head).T, weights(heads.values, head)) for head in some]
    data = torch.cat([*itertools.chain(*rows)]).to(heads.values.data.dtype)
    return pack(Matrix(data, len(data), None))
