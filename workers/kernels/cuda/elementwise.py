"""Norms, activations and RoPE, each one pass over its rows."""

from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.gating import Activation, Gate
from workers.kernels import Pages, Spans
from workers.kernels.cuda.codes import to_fp8
from workers.kernels.cuda.tiles import find_run, in_bytes

_AT_ONCE = 2048  # elements that one program takes


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    width = len(weight)
    tile = triton.next_power_of_2(width)
    _add_norm[(len(x),)](x, residual, weight, out, eps, width, tile, num_warps=_warps(tile))
    return out


def norm_heads(qkv: Tensor, weight: Tensor, eps: float) -> None:
    heads, dim = weight.shape
    side, together = _tile(heads, dim)
    _norm_heads[len(qkv), triton.cdiv(heads, together)](
        qkv,
        weight,
        eps,
        qkv.stride(0),
        heads,
        dim,
        together,
        side,
        num_warps=_warps(side),
    )


def activate(x: Tensor, kind: Activation) -> Tensor:
    width = x.shape[1] // 2 if kind else x.shape[1]
    out = x.new_empty(len(x), width)
    gate = astuple(kind or Gate())
    _activate[(triton.cdiv(out.numel(), _AT_ONCE),)](
        x, out, len(x), width, bool(kind), *gate, _AT_ONCE
    )
    return out


def rotate_and_store(qkv: Tensor, angles: Tensor, pages: Pages, spans: Spans) -> Tensor:
    _, kv_heads, block_tokens, dim = pages.values.shape
    every = qkv.shape[1] // dim
    tables = spans.block_tables
    heads = every - kv_heads * (1 if pages.key_only else 2)
    (side, together) = _tile(every, dim)
    queries = qkv.new_empty(len(qkv), heads, dim)
    _rotate_and_store[len(qkv), triton.cdiv(every, together)](
        qkv,
        angles,
        queries,
        in_bytes(pages.keys),
        in_bytes(pages.values),
        spans.starts,
        spans.positions,
        tables,
        spans=len(tables),
        table_width=tables.stride(0),
        head_stride=pages.keys.stride(1),
        page_stride=pages.keys.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        EVERY=every,
        BLOCK=block_tokens,
        DIM=dim,
        TURNED=angles.shape[1],
        TOGETHER=together,
        SIDE=side,
    )
    return queries


def _tile(heads: int, dim: int) -> tuple[int, int]:
    """The padded length of a head, and how many heads one program takes."""
    side = triton.next_power_of_2(dim)
    return side, min(triton.next_power_of_2(heads), max(1, _AT_ONCE // side))


def _warps(elements: int) -> int:
    return min(16, max(4, elements // 512))


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    real = column < WIDTH
    total = tl.load(x + at, real, 0.0).to(tl.float32) + tl.load(residual + at, real, 0.0)
    tl.debug_barrier()  # In a narrow row, several warps read the same elements.
    tl.store(residual + at, total, real)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + at, total * scale * tl.load(weight + column, real), real)


@triton.jit
def _norm_heads(
    qkv: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOGETHER: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    d = tl.arange(0, SIDE)[None, :]
    at = head * DIM + d
    real = (head < HEADS) & (d < DIM)
    qkv += tl.program_id(0).to(tl.int64) * ROW
    x = tl.load(qkv + at, real, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    tl.debug_barrier()
    tl.store(qkv + at, x * scale * tl.load(weight + at, real), real)


@triton.jit(do_not_specialize=["rows"])
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    BARE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = at // WIDTH
    real = row < rows
    if GATED:
        gate = tl.load(x + at + row * WIDTH, real, 0.0).to(tl.float32)
        up = tl.load(x + at + row * WIDTH + WIDTH, real, 0.0).to(tl.float32)
        if LIMIT < 1e30:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        y = tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate)) * (up + OFFSET)
        if not BARE:
            y *= gate
    else:
        y = tl.load(x + at, real, 0.0).to(tl.float32)
        y = tl.where(y < 0, 0.0, y * y)  # A maximum would hide a NaN.
    tl.store(out + at, y, real)


@triton.jit(do_not_specialize=["spans", "table_width"])
def _rotate_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    spans: tl.tensor,
    table_width: tl.tensor,
    head_stride: tl.tensor,
    page_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    EVERY: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    TOGETHER: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(starts + spans):
        return
    position = tl.load(positions + tl.program_id(0))
    table = tables + find_run(starts, spans, tl.program_id(0)) * table_width
    page = tl.load(table + position // BLOCK).to(tl.int64) * page_stride
    token = position % BLOCK
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    d = tl.arange(0, SIDE)[None, :]
    real = (head < EVERY) & (d < DIM)
    source = qkv + (row * EVERY + head) * DIM
    x = tl.load(source + d, real, 0.0).to(tl.float32)
    partner = tl.load(source + (d + TURNED // 2) % TURNED, real, 0.0).to(tl.float32)
    cosines = angles + row * TURNED + d % (TURNED // 2)
    sine = tl.load(cosines + TURNED // 2)
    turned = x * tl.load(cosines) + partner * tl.where(d < TURNED // 2, -sine, sine)
    turned = tl.where(d < TURNED, turned, x)
    key = head - HEADS
    value = head - HEADS - KV_HEADS
    tl.store(queries + (row * HEADS + head) * DIM + d, turned, real & (key < 0))
    if keys.dtype.element_ty == tl.uint8:
        turned = to_fp8(turned)
        x = to_fp8(x)
    at = page + token * DIM + d
    tl.store(keys + at + key * head_stride, turned, real & (key >= 0) & (value < 0))
    tl.store(values + at + value * head_stride, x, real & (value >= 0))
