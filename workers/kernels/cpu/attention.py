"""RoPE with the cache write, and attention over the blocks where they lie."""

from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels import LatentHeads, Pages, Spans
from workers.kernels.cpu import amx, simd
from workers.kernels.cpu.amx.attention import attention as _on_amx
from workers.kernels.cpu.experts import linear_each
from workers.kernels.cpu.jit import Array, Kernel, fit_threads, inline, kernel
from workers.kernels.cpu.simd import exp, maximum, multiply, store
from workers.kernels.cpu.tape import launch

# Each block is read once for about this many (token, query head) pairs.
_QUERIES_AT_ONCE = 24
_NO_WINDOW = 2**31
_NO_SINKS = np.empty(0, np.float32)


def rotate_and_store(qkv: Tensor, angles: Tensor, pages: Pages, spans: Spans) -> Tensor:
    _, kv_heads, block_tokens, dim = pages.values.shape
    rows, width = qkv.shape
    queries = torch.empty(rows, width // dim - kv_heads * (1 if pages.key_only else 2), dim)
    rotate = _rotation(simd.FORMATS[pages.keys.dtype])
    arrays = qkv.numpy(), angles.numpy(), queries.numpy()
    launch(rotate, *arrays, block_tokens, pages.key_only, *_locate(pages, spans))
    return queries


def attend(
    queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    (_, _, block_tokens, dim) = pages.values.shape
    (rows, heads, _) = queries.shape
    out = torch.empty(rows, heads * (dim - pages.key_only))
    format_ = simd.FORMATS[pages.keys.dtype]
    fits_tiles = amx.IS_USABLE and not (block_tokens | dim | pages.key_only) % amx.SIDE
    make = _on_amx if fits_tiles and format_ in (simd.BFLOAT16, simd.FLOAT8) else _attention
    arrays = queries.numpy(), out.numpy(), _NO_SINKS if sinks is None else sinks.numpy()
    settings = scale, window or _NO_WINDOW, pages.key_only
    launch(
        make(format_, block_tokens, dim), fit_threads(), *arrays, *settings, *_locate(pages, spans)
    )
    return out


def attend_latent(
    queries: Tensor,
    plain_queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    heads: LatentHeads,
) -> Tensor:
    """Every span is absorbed, so that no row's bits depend on its chunk."""
    mixed = attend(queries, pages, spans, scale, None).unflatten(1, (queries.shape[1], -1))
    return linear_each(mixed.transpose(0, 1), heads.values).transpose(0, 1).flatten(1).contiguous()


def _locate(pages: Pages, spans: Spans) -> tuple[int, int, int, int, int, Array, Array, Array]:
    return (
        pages.keys.shape[1],
        pages.keys.data_ptr(),
        pages.values.data_ptr(),
        pages.keys.stride(0) * pages.keys.itemsize,
        pages.keys.stride(1) * pages.keys.itemsize,
        spans.starts.numpy(),
        spans.positions.numpy(),
        spans.block_tables.numpy(),
    )


@inline
def _turn(x: Array, angles: Array, out: Array) -> None:
    half = len(angles) // 2
    high = x[half:]
    sin = angles[half:]
    out_high = out[half:]
    rest = x[2 * half :]
    out_rest = out[2 * half :]
    for i in range(half):
        a = x[i]
        b = high[i]
        out[i] = a * angles[i] - b * sin[i]
        out_high[i] = b * angles[i] + a * sin[i]
    for i in range(len(out_rest)):
        out_rest[i] = rest[i]


@cache
def _rotation(format_: int) -> Kernel:
    @kernel(format_, parallel=True)
    def rotate(
        qkv: Array,
        angles: Array,
        queries: Array,
        block_tokens: int,
        key_only: int,
        kv_heads: int,
        keys: int,
        values: int,
        page_bytes: int,
        head_stride: int,
        starts: Array,
        positions: Array,
        tables: Array,
    ) -> None:
        _, heads, dim = queries.shape
        for row in prange(starts[-1]):
            span = 0
            while starts[span + 1] <= row:
                span += 1
            block, token = divmod(positions[row], block_tokens)
            turned = queries[row, 0]  # The first query's place serves each key before it.
            for head in range(kv_heads):
                at = tables[span, block] * page_bytes + head * head_stride
                _turn(qkv[row, (heads + head) * dim :], angles[row], turned)
                for i in range(0 if key_only else dim):
                    store(format_, keys + at, i * block_tokens + token, turned[i])
                value = turned if key_only else qkv[row, (heads + kv_heads + head) * dim :]
                for i in range(dim):
                    store(format_, values + at, token * dim + i, value[i])
            for head in range(heads):
                _turn(qkv[row, head * dim :], angles[row], queries[row, head])

    return rotate


@inline
def _weigh(scores: Array, start: int, stop: int, scale: float, sink: float) -> np.float32:
    """Make scores[start:stop] softmax weights, and the rest zero. Returns all the weight."""
    seen = scores[start:stop]
    top = seen[0]
    total = np.float32(0)
    factor = np.float32(scale)
    for i in range(len(seen)):
        top = maximum(top, seen[i])
    for i in range(len(seen)):
        seen[i] = exp((seen[i] - top) * factor)
        total += seen[i]
    for i in range(start):
        scores[i] = 0
    for i in range(stop, len(scores)):
        scores[i] = 0
    return total + np.float32(np.exp(sink - top * factor))


@cache
def _attention(format_: int, block_tokens: int, dim: int) -> Kernel:
    size = simd.ELEMENT_BYTES[format_]
    head_bytes = block_tokens * dim * size

    @kernel(format_, block_tokens, dim, parallel=True)
    def attention(
        threads: int,
        queries: Array,
        out: Array,
        sinks: Array,
        scale: float,
        window: int,
        key_only: int,
        kv_heads: int,
        keys: int,
        values: int,
        page_bytes: int,
        head_stride: int,
        starts: Array,
        positions: Array,
        tables: Array,
    ) -> None:
        group = queries.shape[1] // kv_heads
        tokens_at_once = max(1, _QUERIES_AT_ONCE // group)
        most = tokens_at_once * group
        seen = 0
        for latest in positions:
            seen = max(seen, min(latest, window + tokens_at_once) + 2 * block_tokens)
        all_work = np.empty((threads, most, dim), np.float32)
        # An odd number of cache lines a row keeps the rows from evicting each other.
        all_scores = np.empty((threads, most, (seen // 16 + 1 | 1) * 16), np.float32)
        all_totals = np.empty((threads, most), np.float32)
        turned = np.empty((threads, head_bytes), np.uint8)

        def one_task(thread: int, table: Array, head: int, row: int, tokens: int) -> None:
            """Attend from a few tokens' query heads to the KV head that they share."""
            work = all_work[thread]
            scores = all_scores[thread]
            totals = all_totals[thread]
            count = tokens * group
            position = positions[row]
            first = max(0, position + 1 - window) // block_tokens
            last = (position + tokens - 1) // block_tokens
            origin = first * block_tokens
            width = (last + 1) * block_tokens - origin
            for query in range(count):
                source = queries[row + query // group, head * group + query % group]
                for i in range(dim):
                    work[query, i] = source[i]
            rows = (np.int64(work.ctypes.data), 4 * dim)
            for block in range(first, last + 1):
                at = keys + table[block] * page_bytes + head * head_stride
                if key_only:
                    room = np.int64(turned[thread].ctypes.data)
                    for token in range(block_tokens):
                        simd.scatter(
                            size,
                            at + size * dim * token,
                            room + size * token,
                            size * block_tokens,
                            dim,
                        )
                    at = room
                part_of, following = (keys, block + 1) if block < last else (values, first)
                ahead = part_of + table[following] * page_bytes + head * head_stride, head_bytes
                column = np.int64(scores.ctypes.data) + 4 * (block * block_tokens - origin)
                part = (column, scores.strides[0])
                multiply(
                    format_, block_tokens, rows, at, part, (count, dim), False, ahead, 4, False
                )
            for query in range(count):
                stop = position + query // group + 1 - origin
                sink = sinks[head * group + query % group] if len(sinks) else -np.inf
                weights = scores[query, :width]
                totals[query] = _weigh(weights, max(0, stop - window), stop, scale, sink)
            for block in range(first, last + 1):
                at = values + table[block] * page_bytes + head * head_stride
                ahead = at + (table[min(block + 1, last)] - table[block]) * page_bytes, head_bytes
                column = np.int64(scores.ctypes.data) + 4 * (block * block_tokens - origin)
                part = (column, scores.strides[0])
                # The block's unwritten end may hold NaNs, which a zero weight would not hide.
                filled = min(block_tokens, position + tokens - block * block_tokens)
                multiply(
                    format_, dim, part, at, rows, (count, filled), block > first, ahead, 4, False
                )
            for query in range(count):
                mixed = work[query, key_only:]
                target = out[row + query // group, (head * group + query % group) * len(mixed) :]
                for i in range(len(mixed)):
                    target[i] = mixed[i] / totals[query]

        # Later tokens see more keys, so threads take tasks in turn rather than in runs.
        for thread in prange(threads):
            task = 0
            for span in range(len(tables)):
                end = starts[span + 1]
                for head in range(kv_heads):
                    for row in range(starts[span], end, tokens_at_once):
                        if task % threads == thread:
                            tokens = min(tokens_at_once, end - row)
                            one_task(thread, tables[span], head, row, tokens)
                        task += 1

    return attention
