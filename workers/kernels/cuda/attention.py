"""Paged attention with a running softmax, reading the blocks where they lie.

A program takes one KV head and a tile of queries: all the heads that share it, for a few tokens of
one span. A decoding batch has too few tiles to fill a GPU, so each context is split among several
programs, and their results are merged.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cuda.tiles import find_tile, most_tiles, padded

_PROGRAMS_WANTED = 512  # a few for each multiprocessor
_MOST_SPLITS = 32
_ENDLESS = 2**30


def attend(queries: Tensor, pages: Pages, spans: Spans, scale: float, window: int | None) -> Tensor:
    rows, heads, dim = queries.shape
    _, kv_heads, block_tokens, _ = pages.values.shape
    group, side, count = heads // kv_heads, padded(dim), len(spans.block_tables)
    # Tiles shrink as heads widen, to fit in shared memory.
    head_bytes = side * queries.itemsize
    keys_at_once = min(64, max(16, 16384 // head_bytes))
    decoding = rows == count
    tallest = 32 if queries.dtype == torch.float32 else min(128, 32768 // head_bytes)
    height = padded(group if decoding else max(2 * group, tallest))
    tokens = 1 if decoding else height // group
    rounds = triton.cdiv(
        min(window or _ENDLESS, spans.block_tables.shape[1] * block_tokens), keys_at_once
    )
    wanted = triton.cdiv(_PROGRAMS_WANTED, rows * kv_heads)
    splits = min(_MOST_SPLITS, wanted, rounds) if decoding else 1
    out = queries.new_empty(rows, heads * dim)
    parts = queries.new_empty(rows, heads, splits, dim, dtype=torch.float32) if decoding else out
    log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32) if decoding else out
    _attend[most_tiles(rows, count, tokens), kv_heads, splits](
        *(queries, pages.keys, pages.values, parts, log_sums),
        *(spans.starts, spans.positions, spans.block_tables, count, spans.block_tables.stride(0)),
        *(scale * math.log2(math.e), window or _ENDLESS, pages.keys.stride(0)),
        *(heads, group, block_tokens, dim, side, tokens, height, keys_at_once),
        num_warps=8 if height >= 128 else 4,
        num_stages=2,
    )
    if decoding:
        together = max(1, 128 // side)
        _merge[(triton.cdiv(rows * heads, together),)](
            parts, log_sums, out, rows * heads, splits, dim, side, together, _MOST_SPLITS
        )
    return out


@triton.jit(do_not_specialize=["spans", "table_width", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    spans: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Late tiles see the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    span, first, end = find_tile(starts, spans, tile, TOKENS)
    if first >= end:
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    line, d = tl.arange(0, HEIGHT), tl.arange(0, SIDE)
    token, tokens = line // GROUP, tl.minimum(TOKENS, end - first)
    query = (first + token).to(tl.int64) * HEADS + kv_head * GROUP + line % GROUP
    real = (token < tokens)[:, None] & (d < DIM)[None, :]
    q = tl.load(queries + query[:, None] * DIM + d[None, :], real, 0.0)

    position = tl.load(positions + first)
    oldest, newest = tl.maximum(0, position + 1 - window), position + tokens - 1
    rounds = (newest // KEYS - oldest // KEYS + splits) // splits
    begin = oldest // KEYS + split * rounds
    table = tables + span * table_width
    keys += kv_head * DIM * BLOCK
    values += kv_head * DIM * BLOCK
    best = tl.full([HEIGHT], -1e30, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    mixed = tl.zeros([HEIGHT, SIDE], tl.float32)
    for turn in range(begin, tl.minimum(begin + rounds, newest // KEYS + 1)):
        seen = turn * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + tl.minimum(seen // BLOCK, newest // BLOCK)).to(tl.int64) * PAGE
        # A mask along the tokens would break up the loads. Unwritten keys only spoil their own
        # scores, which are replaced, but an unwritten value times zero could still be NaN.
        k_at = (page + seen % BLOCK)[None, :] + d[:, None] * BLOCK
        k = tl.load(keys + k_at, (d < DIM)[:, None], 0.0)
        written = ((seen >= oldest) & (seen <= newest))[:, None] & (d < DIM)[None, :]
        v = tl.load(values + (page + seen % BLOCK * DIM)[:, None] + d[None, :], written, 0.0)
        distance = (position + token)[:, None] - seen[None, :]
        scores = tl.dot(q, k, input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        raised = tl.maximum(best, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - raised[:, None]), tl.exp2(best - raised)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
        best = raised

    total = tl.maximum(total, 1e-30)  # A split may have had no keys.
    part = query * splits + split
    tl.store(out + part[:, None] * DIM + d[None, :], mixed / total[:, None], real)
    if TOKENS == 1:
        tl.store(log_sums + part, best + tl.log2(total), token < tokens)


@triton.jit(do_not_specialize=["queries", "splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    TOGETHER: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    query = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    split, d = tl.arange(0, SPLITS)[None, :], tl.arange(0, SIDE)
    part, real = query * splits + split, (query < queries) & (split < splits)
    logs = tl.load(log_sums + part, real, -1e30)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    inside = real[:, :, None] & (d < DIM)[None, None, :]
    each = tl.load(parts + part[:, :, None] * DIM + d[None, None, :], inside, 0.0)
    mixed = tl.sum(each * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + query * DIM + d[None, :], mixed, (query < queries) & (d < DIM)[None, :])
