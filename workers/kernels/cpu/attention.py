"""RoPE with the cache write, and attention over the blocks where they lie."""

from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cpu import amx, simd
from workers.kernels.cpu.amx.attention import attention as _on_amx
from workers.kernels.cpu.jit import Array, Kernel, fit_threads, inline, kernel
from workers.kernels.cpu.simd import exp, maximum, multiply, store
from workers.kernels.cpu.tape import launch

# Each block is read once for about this many (token, query head) pairs.
_QUERIES_AT_ONCE = 24
_NO_WINDOW = 2**31


def rotate_and_store(qkv: Tensor, angles: Tensor, pages: Pages, spans: Spans) -> Tensor:
    _, kv_heads, block_tokens, dim = pages.values.shape
    rows, width = qkv.shape
    queries = torch.empty(rows, width // dim - 2 * kv_heads, dim)
    rotate = _rotation(simd.FORMATS[pages.keys.dtype], kv_heads, block_tokens, dim)
    launch(rotate, qkv.numpy(), angles.numpy(), queries.numpy(), *_locate(pages, spans))
    return queries


def attend(queries: Tensor, pages: Pages, spans: Spans, scale: float, window: int | None) -> Tensor:
    _, kv_heads, block_tokens, dim = pages.values.shape
    rows, heads, _ = queries.shape
    out = torch.empty(rows, heads * dim)
    format_ = simd.FORMATS[pages.keys.dtype]
    shape = kv_heads, heads // kv_heads, block_tokens, dim
    fits_tiles = format_ == simd.BFLOAT16 and not (block_tokens % amx.SIDE or dim % amx.SIDE)
    attention = _on_amx(*shape) if amx.IS_USABLE and fits_tiles else _attention(format_, *shape)
    arguments = (queries.numpy(), out.numpy(), scale, window or _NO_WINDOW, *_locate(pages, spans))
    launch(attention, fit_threads(), *arguments)
    return out


def _locate(pages: Pages, spans: Spans) -> tuple[int, int, int, Array, Array, Array]:
    return (
        pages.keys.data_ptr(),
        pages.values.data_ptr(),
        pages.keys.stride(0) * pages.keys.itemsize,
        spans.starts.numpy(),
        spans.positions.numpy(),
        spans.block_tables.numpy(),
    )


@cache
def _rotation(format_: int, kv_heads: int, block_tokens: int, dim: int) -> Kernel:
    half, head_bytes = dim // 2, block_tokens * dim * simd.ELEMENT_BYTES[format_]

    @kernel(format_, kv_heads, block_tokens, dim, parallel=True)
    def rotate(
        qkv: Array,
        angles: Array,
        queries: Array,
        keys: int,
        values: int,
        page_bytes: int,
        starts: Array,
        positions: Array,
        tables: Array,
    ) -> None:
        heads = queries.shape[1]
        for row in prange(starts[-1]):
            cos, sin = angles[row], angles[row, half:]
            for head in range(heads):
                x = qkv[row, head * dim :]
                for i in range(half):
                    queries[row, head, i] = x[i] * cos[i] - x[half + i] * sin[i]
                    queries[row, head, half + i] = x[half + i] * cos[i] + x[i] * sin[i]
            span = 0
            while starts[span + 1] <= row:
                span += 1
            token, page = (
                positions[row] % block_tokens,
                tables[span, positions[row] // block_tokens],
            )
            for head in range(kv_heads):
                at = page * page_bytes + head * head_bytes
                x = qkv[row, (heads + head) * dim :]
                for i in range(half):
                    low = x[i] * cos[i] - x[half + i] * sin[i]
                    high = x[half + i] * cos[i] + x[i] * sin[i]
                    store(format_, keys + at, i * block_tokens + token, low)
                    store(format_, keys + at, (half + i) * block_tokens + token, high)
                x = qkv[row, (heads + kv_heads + head) * dim :]
                for i in range(dim):
                    store(format_, values + at, token * dim + i, x[i])

    return rotate


@inline
def _weigh(scores: Array, start: int, stop: int, scale: float) -> np.float32:
    """Make scores[start:stop] softmax weights and the rest zero. Returns what they add up to."""
    seen = scores[start:stop]
    top, total, factor = seen[0], np.float32(0), np.float32(scale)
    for i in range(len(seen)):
        top = maximum(top, seen[i])
    for i in range(len(seen)):
        seen[i] = exp((seen[i] - top) * factor)
        total += seen[i]
    for i in range(start):
        scores[i] = 0
    for i in range(stop, len(scores)):
        scores[i] = 0
    return total


@cache
def _attention(format_: int, kv_heads: int, group: int, block_tokens: int, dim: int) -> Kernel:
    head_bytes = block_tokens * dim * simd.ELEMENT_BYTES[format_]
    tokens_at_once = max(1, _QUERIES_AT_ONCE // group)

    @kernel(format_, kv_heads, group, block_tokens, dim, parallel=True)
    def attention(
        threads: int,
        queries: Array,
        out: Array,
        scale: float,
        window: int,
        keys: int,
        values: int,
        page_bytes: int,
        starts: Array,
        positions: Array,
        tables: Array,
    ) -> None:
        most, seen = tokens_at_once * group, 0
        for latest in positions:
            seen = max(seen, min(latest, window + tokens_at_once) + 2 * block_tokens)
        all_work = np.empty((threads, most, dim), np.float32)
        # An odd number of cache lines a row keeps the rows from evicting each other.
        all_scores = np.empty((threads, most, (seen // 16 + 1 | 1) * 16), np.float32)
        all_totals = np.empty((threads, most), np.float32)

        def one_task(thread: int, table: Array, head: int, row: int, tokens: int) -> None:
            """Attend from a few tokens' query heads to the KV head that they share."""
            work, scores, totals = all_work[thread], all_scores[thread], all_totals[thread]
            count, position = tokens * group, positions[row]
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
                at = keys + table[block] * page_bytes + head * head_bytes
                part_of, following = (keys, block + 1) if block < last else (values, first)
                ahead = part_of + table[following] * page_bytes + head * head_bytes, head_bytes
                column = np.int64(scores.ctypes.data) + 4 * (block * block_tokens - origin)
                part = (column, scores.strides[0])
                multiply(
                    format_, block_tokens, rows, at, part, (count, dim), False, ahead, 4, False
                )
            for query in range(count):
                stop = position + query // group + 1 - origin
                totals[query] = _weigh(scores[query, :width], max(0, stop - window), stop, scale)
            for block in range(first, last + 1):
                at = values + table[block] * page_bytes + head * head_bytes
                ahead = at + (table[min(block + 1, last)] - table[block]) * page_bytes, head_bytes
                column = np.int64(scores.ctypes.data) + 4 * (block * block_tokens - origin)
                part = (column, scores.strides[0])
                # The block's unwritten end may hold NaNs, which a zero weight would not hide.
                filled = min(block_tokens, position + tokens - block * block_tokens)
                multiply(
                    format_, dim, part, at, rows, (count, filled), block > first, ahead, 4, False
                )
            for query in range(count):
                target = out[row + query // group, (head * group + query % group) * dim :]
                for i in range(dim):
                    target[i] = work[query, i] / totals[query]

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
