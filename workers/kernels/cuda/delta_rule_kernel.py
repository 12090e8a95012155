"""The gated delta rule, launched as Mamba's scan is: all spans at once, and a long one by chunks.

What a token writes depends on what the tokens before it in its chunk wrote. That is a triangular
system of equations, which a few small matrix products solve.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cuda.mamba import find_span, locate, softplus
from workers.kernels.cuda.tiles import padded

_DIMS_AT_ONCE = 16
CHUNK = 16  # A longer one would not fit in registers.


def launch(
    vkq: Tensor,
    steps: Tensor,
    ssm: Ssm,
    spans: Spans,
    chunk: int,
    shortest: int,
    longest: int,
    out: Tensor,
) -> None:
    """Advance the spans that have from `shortest` to `longest` tokens, and fill their rows."""
    _, heads, size, dim = ssm.states.shape
    part = min(_DIMS_AT_ONCE, padded(dim))
    _delta_rule[len(spans.block_tables), heads, triton.cdiv(dim, part)](
        vkq,
        steps,
        ssm.rates,
        ssm.step_bias,
        ssm.states,
        out,
        **locate(ssm.states, spans),
        HEADS=heads,
        GROUPS=(vkq.shape[1] - heads * dim) // (2 * size),
        SIZE=size,
        DIM=dim,
        SIDE=padded(size),
        PART=part,
        CHUNK=chunk,
        SHORTEST=shortest,
        LONGEST=longest,
        PRECISION="ieee" if vkq.dtype == torch.float32 else "tf32",
        num_stages=1,
        num_warps=4 if chunk == 1 else 8,
    )


@triton.jit(do_not_specialize=["table_width"])
def _delta_rule(
    vkq: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    drafted: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
    PART: tl.constexpr,
    CHUNK: tl.constexpr,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    head = tl.program_id(1)
    start, draft, end, is_elsewhere = find_span(starts, drafted, SHORTEST, LONGEST)
    if is_elsewhere:
        return
    t = tl.arange(0, CHUNK)
    n = tl.arange(0, SIDE)
    d = tl.program_id(2) * PART + tl.arange(0, PART)[None, :]
    slot = states + tl.load(tables + span * table_width).to(tl.int64) * PAGE
    state_at = slot + (head * SIZE + n[:, None]) * DIM + d
    in_state = (n < SIZE)[:, None] & (d < DIM)
    state = tl.load(state_at, in_state & (tl.load(positions + start) > 0), 0.0)
    saved = state
    rate = tl.load(rates + head)
    bias = tl.load(step_bias + head)
    k_column = HEADS * DIM + head // (HEADS // GROUPS) * SIZE + n[None, :]
    for first in range(start, end, CHUNK):
        row = (first + t).to(tl.int64)
        real = first + t < end
        line = vkq + row[:, None] * (HEADS * DIM + 2 * GROUPS * SIZE)
        in_v = real[:, None] & (d < DIM)
        in_k = real[:, None] & (n < SIZE)[None, :]
        v = tl.load(line + head * DIM + d, in_v, 0.0).to(tl.float32)
        k = _unit(line + k_column, in_k)
        q = _unit(line + k_column + GROUPS * SIZE, in_k)
        both = steps + row * 2 * HEADS + head
        step = tl.where(real, softplus(tl.load(both, real, 0.0).to(tl.float32) + bias) * rate, 0.0)
        strength = tl.sigmoid(tl.load(both + HEADS, real, 0.0).to(tl.float32))[:, None]
        whole = tl.sum(step)
        if CHUNK == 1:
            state *= tl.exp(whole)
            state += tl.trans(k) * (v - tl.sum(tl.trans(k) * state, 0)[None, :]) * strength
            y = tl.sum(tl.trans(q) * state, 0)[None, :]
        else:
            decay = tl.cumsum(step, 0)
            kept = tl.exp(
                tl.where(t[:, None] >= t[None, :], decay[:, None] - decay[None, :], -1e30)
            )
            carried = tl.exp(decay)[:, None]
            overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * kept * strength
            asked = (v - tl.dot(k, state, input_precision=PRECISION) * carried) * strength
            news = tl.dot(_solve(overlaps, t, PRECISION), asked, input_precision=PRECISION)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * kept
            y = tl.dot(q, state, input_precision=PRECISION) * carried
            y = tl.dot(scores, news, y, input_precision=PRECISION)
            left = news * tl.exp(whole - decay)[:, None]
            state = tl.dot(tl.trans(k), left, state * tl.exp(whole), input_precision=PRECISION)
        tl.store(out + (row[:, None] * HEADS + head) * DIM + d, y * SIZE**-0.5, in_v)
        if CHUNK == 1:
            saved = tl.where(first < draft, state, saved)
    tl.debug_barrier()
    tl.store(state_at, saved if CHUNK == 1 else state, in_state)


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _solve(matrix: tl.tensor, t: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what lies below the diagonal of a matrix of 16 by 16.

    Each round doubles the blocks on the diagonal that are solved. A power series would take fewer
    products, but its terms grow huge where keys repeat.
    """
    apart = tl.where(t[:, None] > t[None, :], t[:, None] ^ t[None, :], 0)
    inverse = tl.where(t[:, None] == t[None, :], 1.0, 0.0) - tl.where(apart == 1, matrix, 0.0)
    for level in tl.static_range(1, 4):
        corners = tl.where(apart >> level == 1, matrix, 0.0)
        through = tl.dot(corners, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, through, input_precision=PRECISION)
    return inverse
