"""Latent attention, absorbed for short spans and expanded for long ones.

Absorbed, each head attends to the latent vectors themselves, which for DeepSeek-V3 takes 2,176
operations for each query and key. Expanded into that head's keys and values, it takes 640. But the
whole context must be expanded first, which pays only if many tokens then attend to it.

Contexts are expanded into a workspace, a few heads at a time. A span whose context finds no room
there stays absorbed.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import LatentHeads, Pages, Spans
from workers.kernels.cuda import attention
from workers.kernels.cuda.attention_kernel import AttentionCall, read_cached
from workers.kernels.cuda.experts import linear_each
from workers.kernels.cuda.tiles import in_bytes, multiprocessors, padded

_SHORTEST_EXPANDED = 128  # tokens of a span
_WORKSPACE_BYTES = 1 << 30
_BLOCK_TOKENS = 64  # of the workspace
_DEPTH_BYTES = 128


@dataclass(frozen=True)
class _Placement:
    """Where in the workspace each span's context lies. All of it is on the device."""

    absorbed: Spans
    expanded: Spans  # Its tables name the workspace's blocks.
    is_expanded: Tensor  # [span]
    is_expanded_row: Tensor  # [row, 1, 1]
    contexts: Tensor  # [span] its tokens
    owners: Tensor  # [block] its span
    used_blocks: Tensor


def attend_latent(
    queries: Tensor,
    plain_queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    heads: LatentHeads,
    invariant: bool = False,
) -> Tensor:
    """If `invariant`, every span is absorbed."""
    call = AttentionCall(queries, pages, spans, scale, window=None, sinks=None)
    if invariant or spans.is_decoding or len(queries) < _SHORTEST_EXPANDED:
        return _absorbed(call, heads, invariant).flatten(1).contiguous()

    workspace = new_workspace(call, heads)
    key = _Placement, len(workspace)
    if key not in spans.derived:
        spans.derived[key] = place(spans, len(workspace))
    placement = spans.derived[key]
    absorbed = replace(call, spans=placement.absorbed, is_taken=~placement.is_expanded)
    result = torch.where(
        placement.is_expanded_row,
        _expanded(call, plain_queries, heads, placement, workspace),
        _absorbed(absorbed, heads, invariant=False),
    )
    return result.flatten(1).contiguous()


def _absorbed(call: AttentionCall, heads: LatentHeads, invariant: bool) -> Tensor:
    mixed = attention.run(call, invariant).unflatten(1, (-1, call.value_dim))
    return linear_each(mixed.transpose(0, 1), heads.values, invariant).transpose(0, 1)


def new_workspace(call: AttentionCall, heads: LatentHeads) -> Tensor:
    """[block, head, token, RoPE's dims + a key's + a value's], for as many heads as fit."""
    count, width = call.spans.block_tables.shape
    longest_blocks = triton.cdiv(width * call.pages.values.shape[2], _BLOCK_TOKENS)
    token_size = call.pages.key_only + 2 * _head_dim(heads)
    head_blocks = _WORKSPACE_BYTES // (_BLOCK_TOKENS * token_size * call.queries.itemsize)
    total = len(heads.keys.data)
    fitting = [
        n for n in range(1, total + 1) if total % n == 0 and n * longest_blocks <= head_blocks
    ]
    at_once = max(fitting, default=1)
    blocks = min(head_blocks // at_once, count * longest_blocks)
    return call.queries.new_empty(blocks, at_once, _BLOCK_TOKENS, token_size)


def _head_dim(heads: LatentHeads) -> int:
    """The kernel of attention has one size for keys and values, so the shorter get zeros."""
    return max(heads.keys.data.shape[2], heads.values.outputs)


def place(spans: Spans, blocks: int) -> _Placement:
    ends = spans.starts[1:]
    contexts = spans.positions[(ends - 1).clamp(min=0)] + 1
    is_long = spans.starts.diff() >= _SHORTEST_EXPANDED
    wanted = is_long * ((contexts + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS)
    block_ends = wanted.cumsum(0, dtype=torch.int32)
    is_expanded = is_long & (block_ends <= blocks)

    every_block = torch.arange(blocks, dtype=torch.int32, device=ends.device)
    every_row = torch.arange(len(spans.positions), dtype=torch.int32, device=ends.device)
    span_of_row = torch.searchsorted(ends, every_row, right=True).clamp(max=len(ends) - 1)
    tables = (block_ends - wanted)[:, None] + every_block
    return _Placement(
        absorbed=replace(spans, derived={}),
        expanded=replace(spans, block_tables=tables, derived={}),
        is_expanded=is_expanded,
        is_expanded_row=is_expanded[span_of_row, None, None],
        contexts=contexts,
        owners=torch.searchsorted(block_ends, every_block, right=True),
        used_blocks=(block_ends * is_expanded).amax(),
    )


def _expanded(
    call: AttentionCall,
    plain_queries: Tensor,
    heads: LatentHeads,
    placement: _Placement,
    workspace: Tensor,
) -> Tensor:
    turned = call.pages.key_only
    dim = _head_dim(heads)
    at_once = workspace.shape[1]
    if missing := dim - plain_queries.shape[2]:
        plain_queries = F.pad(plain_queries, (0, missing))
    # Attention skips as many of a value's dims as a key has for RoPE, so the two may overlap.
    pages = Pages(workspace[..., : turned + dim].mT, workspace[..., dim:], turned)
    results = []
    for first in range(0, call.queries.shape[1], at_once):
        some = slice(first, first + at_once)
        _fill(workspace, call, heads.keys.data[some], heads.values.data[some], placement)
        queries = torch.cat([call.queries[:, some, :turned], plain_queries[:, some]], dim=2)
        expanded = replace(
            call,
            queries=queries,
            pages=pages,
            spans=placement.expanded,
            is_taken=placement.is_expanded,
        )
        results.append(attention.run_prefills(expanded).unflatten(1, (at_once, dim)))
    return torch.cat(results, dim=1)[..., : heads.values.outputs]


def _fill(
    workspace: Tensor,
    call: AttentionCall,
    to_keys: Tensor,
    to_values: Tensor,
    placement: _Placement,
) -> None:
    heads, latent_dim, plain_dim = to_keys.shape
    latents = call.pages.values
    turned = call.pages.key_only
    dim = (workspace.shape[3] - turned) // 2
    _expand[(2 * multiprocessors(workspace.device),)](
        workspace,
        in_bytes(latents),
        to_keys,
        to_values,
        call.spans.block_tables,
        placement.expanded.block_tables,
        placement.contexts,
        placement.owners,
        placement.used_blocks,
        table_width=call.spans.block_tables.stride(0),
        blocks=len(workspace),
        page_stride=latents.stride(0),
        HEADS=heads,
        CACHE_BLOCK=latents.shape[2],
        TOKENS=_BLOCK_TOKENS,
        TURNED=turned,
        TURNED_SIDE=padded(turned),
        LATENT_DIM=latent_dim,
        PLAIN_DIM=plain_dim,
        VALUE_DIM=to_values.shape[1],
        DIM=dim,
        SIDE=padded(dim),
        DEPTH=_DEPTH_BYTES // workspace.itemsize,
        num_warps=8,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["table_width", "blocks"])
def _expand(
    workspace: tl.tensor,
    latents: tl.tensor,
    to_keys: tl.tensor,
    to_values: tl.tensor,
    cache_tables: tl.tensor,
    workspace_tables: tl.tensor,
    contexts: tl.tensor,
    owners: tl.tensor,
    used_blocks: tl.tensor,
    table_width: tl.tensor,
    blocks: tl.tensor,
    page_stride: tl.tensor,
    HEADS: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    TURNED: tl.constexpr,
    TURNED_SIDE: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    PLAIN_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The programs take the blocks and heads in turns, so an unused workspace costs nothing."""
    token = tl.arange(0, TOKENS)
    d = tl.arange(0, SIDE)[None, :]
    lead = tl.arange(0, TURNED_SIDE)[None, :]
    for task in range(tl.program_id(0), tl.load(used_blocks) * HEADS, tl.num_programs(0)):
        block = task // HEADS
        head = task % HEADS
        span = tl.load(owners + block)
        position = (block - tl.load(workspace_tables + span * blocks)) * TOKENS + token
        # Past the context's end, which attention never reads, its last token stands in.
        position = tl.minimum(position, tl.load(contexts + span) - 1)
        page = tl.load(cache_tables + span * table_width + position // CACHE_BLOCK).to(tl.int64)
        within_page = position % CACHE_BLOCK * (TURNED + LATENT_DIM)
        source = latents + (page * page_stride + within_page)[:, None]
        keys = tl.zeros([TOKENS, SIDE], tl.float32)
        values = tl.zeros([TOKENS, SIDE], tl.float32)
        for done in range(0, LATENT_DIM, DEPTH):
            k = done + tl.arange(0, DEPTH)
            is_real = (k < LATENT_DIM)[:, None]
            at = (head * LATENT_DIM + k[:, None]) * PLAIN_DIM + d
            of_keys = tl.load(to_keys + at, is_real & (d < PLAIN_DIM), 0.0)
            at = (head * VALUE_DIM + d) * LATENT_DIM + k[:, None]
            of_values = tl.load(to_values + at, is_real & (d < VALUE_DIM), 0.0)
            latent = read_cached(source + TURNED + k[None, :], (k < LATENT_DIM)[None, :], of_keys)
            keys = tl.dot(latent, of_keys, keys, input_precision="ieee")
            values = tl.dot(latent, of_values, values, input_precision="ieee")
        target = workspace + ((task * TOKENS + token) * (TURNED + 2 * DIM))[:, None]
        tl.store(target + lead, read_cached(source + lead, lead < TURNED, keys), lead < TURNED)
        tl.store(target + TURNED + d, keys, d < DIM)
        tl.store(target + TURNED + DIM + d, values, d < DIM)
