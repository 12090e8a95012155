"""Paged attention with a running softmax, reading the blocks where they lie.

A program takes one KV head and a tile of queries: all the heads that share it, for a few tokens of
one span. Spans of one token make too few tiles to fill a GPU, so they have a launch of their own,
which splits each context among several programs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cuda.codes import from_fp8
from workers.kernels.cuda.tiles import find_tile, in_bytes, most_tiles, padded, tuned

_PROGRAMS_WANTED = 512  # a few for each multiprocessor
_MOST_SPLITS = 32
_ENDLESS = 2**30
_WIDE = 512


def attend(
    queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """If `invariant`, every token goes through one kernel, in tiles of keys at fixed positions."""
    (rows, heads, _), dim = queries.shape, queries.shape[2] - pages.key_only
    _, kv_heads, block_tokens, _ = pages.values.shape
    group, side, (count, width) = heads // kv_heads, padded(dim), spans.block_tables.shape
    out, head_bytes = queries.new_empty(rows, heads * dim), side * queries.itemsize
    if side >= _WIDE:  # Registers hold the sums of only a few such heads.
        group = math.gcd(group, 32)
    shares = heads // group
    # A mixed step's count of spans is only a bound, so it cannot tell that they fill the GPU.
    wanted = max(triton.cdiv(_PROGRAMS_WANTED, count * shares), 1 if spans.is_decoding else 4)
    splits = min(
        _MOST_SPLITS, wanted, triton.cdiv(min(window or _ENDLESS, width * block_tokens), 64)
    )
    parts = queries.new_empty(count, heads, splits, dim, dtype=torch.float32)
    log_sums = queries.new_empty(count, heads, splits, dtype=torch.float32)
    arguments = (
        *(queries, in_bytes(pages.keys), in_bytes(pages.values), sinks, out, parts, log_sums),
        *(spans.starts, spans.positions, spans.block_tables, count, spans.block_tables.stride(0)),
        *(
            scale * math.log2(math.e),
            window or _ENDLESS,
            pages.keys.stride(1),
            pages.keys.stride(0),
        ),
        *(heads, group, heads // kv_heads, block_tokens, dim, side),
        *(pages.key_only, padded(pages.key_only)),
    )
    if not invariant:
        kernel = tuned(_attend, "HEIGHT KEYS", _decode_tiles(group, head_bytes))
        kernel[count, shares, splits](*arguments, SPLIT=True, SHORTEST=1)
        if splits > 1:
            _merge[count, heads](
                parts, log_sums, out, spans.starts, splits, dim, side, _MOST_SPLITS
            )
    if invariant or not spans.is_decoding:
        choices = _prefill_tiles(group, head_bytes, queries.dtype == torch.float32)
        if pages.keys.itemsize == 1:  # Widening takes registers, of which the first choice has few.
            choices = (choices[0][0], max(16, choices[0][1] // 2), *choices[0][2:]), *choices[1:]
        kernel = tuned(_attend, "HEIGHT KEYS", choices[:1] if invariant else choices)
        kernel[lambda tile: (most_tiles(rows, count, tile["HEIGHT"] // group), shares)](
            *arguments, SPLIT=False, SHORTEST=1 if invariant else 2
        )
    return out


def _keys_at_once(head_bytes: int) -> int:
    """Tiles shrink as heads widen, to fit in shared memory."""
    return min(64, max(16, 16384 // head_bytes))


def _decode_tiles(group: int, head_bytes: int) -> tuple[tuple[int, ...], ...]:
    height, keys = padded(group), _keys_at_once(head_bytes)
    if head_bytes >= 2 * _WIDE:
        return (height, 16, 8, 2), (height, 32, 8, 2)
    return (height, keys, 4, 2), (height, max(16, keys // 2), 4, 4), (height, keys, 4, 3)


def _prefill_tiles(group: int, head_bytes: int, is_float32: bool) -> tuple[tuple[int, ...], ...]:
    """The first fits any GPU. The larger ones are for Hopper's shared memory and wide products."""
    keys = _keys_at_once(head_bytes)
    if is_float32:  # It uses no tensor cores, and so many more registers.
        return ((padded(max(group, 32)), keys, 4, 2),)
    if head_bytes >= 2 * _WIDE:
        return (32, 16, 8, 2), (64, 32, 8, 2)
    short, tall = padded(max(group, 64)), padded(max(group, min(128, 32768 // head_bytes)))
    return (short, keys, 4, 2), (tall, keys, tall // 16, 3), (tall, 2 * keys, tall // 16, 2)


@triton.jit(do_not_specialize=["spans", "table_width", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    spans: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    head_stride: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    KEY_ONLY: tl.constexpr,
    KEY_SIDE: tl.constexpr,
    SPLIT: tl.constexpr,
    SHORTEST: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With SPLIT it takes the spans of one token, and otherwise those of at least SHORTEST.

    It takes GROUP of the SHARING heads that have one KV head. A key's last DIM dims are as many as
    a value's, and in a latent cache they are the value.
    """
    if SPLIT:
        span = tl.program_id(0)
        first, end = tl.load(starts + span), tl.load(starts + span + 1)
        is_ours = end - first == 1
    else:
        # Late tiles see the most keys, so they start first.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        span, first, end = find_tile(starts, spans, tile, HEIGHT // GROUP)
        is_ours = (first < end) & (end - tl.load(starts + span) >= SHORTEST)
    if not is_ours:
        return
    kv_head = tl.program_id(1) * GROUP // SHARING
    split, splits = tl.program_id(2), tl.num_programs(2)
    line, d = tl.arange(0, HEIGHT), tl.arange(0, SIDE)[None, :]
    token, tokens = line // GROUP, tl.minimum(HEIGHT // GROUP, end - first)
    head = tl.program_id(1) * GROUP + line % GROUP
    number = ((first + token).to(tl.int64) * HEADS + head)[:, None]
    real = (token < tokens)[:, None] & (d < DIM)
    query, lead = queries + number * (KEY_ONLY + DIM), tl.arange(0, KEY_SIDE)[None, :]
    q = tl.load(query + KEY_ONLY + d, real, 0.0)
    IN_FP8: tl.constexpr = keys.dtype.element_ty == tl.uint8
    if IN_FP8:
        scale *= 256.0
        if q.dtype == tl.bfloat16:
            q = q.to(tl.float16)
    if KEY_ONLY:
        q_lead = tl.load(query + lead, (token < tokens)[:, None] & (lead < KEY_ONLY), 0.0).to(
            q.dtype
        )

    position = tl.load(positions + first)
    oldest, newest = tl.maximum(0, position + 1 - window), position + tokens - 1
    rounds = (newest // KEYS - oldest // KEYS + splits) // splits
    begin = oldest // KEYS + split * rounds
    table = tables + span.to(tl.int64) * table_width
    best = tl.full([HEIGHT], -1e30, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.load(sinks + head) * 1.4426950408889634, best)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([HEIGHT, SIDE], tl.float32)
    for turn in range(begin, tl.minimum(begin + rounds, newest // KEYS + 1)):
        seen = turn * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + tl.minimum(seen // BLOCK, newest // BLOCK)).to(tl.int64) * PAGE
        at = (page + (kv_head * head_stride + seen % BLOCK * (KEY_ONLY + DIM)))[:, None]
        # An unwritten value may be NaN, which a weight of zero would not hide.
        written = ((seen >= oldest) & (seen <= newest))[:, None]
        k = _read(keys + at + KEY_ONLY + d, written & (d < DIM), q)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if KEY_ONLY:
            v, k_lead = k, _read(keys + at + lead, written & (lead < KEY_ONLY), q)
            scores = tl.dot(q_lead, tl.trans(k_lead), scores, input_precision="ieee")
        else:
            v = _read(values + at + d, written & (d < DIM), q)
        # Only the tiles at the diagonal and at the window's far edge need a mask.
        if (turn * KEYS + KEYS - 1 > position) | (newest - turn * KEYS >= window):
            distance = (position + token)[:, None] - seen[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        raised = tl.maximum(best, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - raised[:, None]), tl.exp2(best - raised)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
        best = raised

    total = tl.where(total == 0, 1e-30, total)  # A split may have had no keys.
    mixed *= (256.0 if IN_FP8 else 1.0) / total[:, None]
    if SPLIT:
        part = (span.to(tl.int64) * HEADS + head) * splits + split
        tl.store(parts + part[:, None] * DIM + d, mixed, real & (splits > 1))
        tl.store(log_sums + part, best + tl.log2(total), token < tokens)
    tl.store(out + number * DIM + d, mixed, real & (splits == 1))


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor, like: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0)
    if x.dtype == tl.uint8:
        x = from_fp8(x).to(like.dtype)
    return x


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    span, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(starts + span).to(tl.int64)
    if tl.load(starts + span + 1) - row != 1:
        return
    split, d = tl.arange(0, SPLITS), tl.arange(0, SIDE)
    part = (span.to(tl.int64) * heads + head) * splits + split
    logs = tl.load(log_sums + part, split < splits, float("-inf"))
    weights, inside = tl.exp2(logs - tl.max(logs)), (split < splits)[:, None] & (d < DIM)[None, :]
    each = tl.load(parts + part[:, None] * DIM + d[None, :], inside, 0.0)
    mixed = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * heads + head) * DIM + d, mixed, d < DIM)
