"""The gated delta rule, in the terms of `recurrence_kernel`.

What a token writes depends on what the tokens before it in its chunk wrote. That is a triangular
system of equations, which a few small matrix products solve.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda.recurrence_kernel import (
    KEYS,
    QUERIES,
    RecurrenceCall,
    Share,
    find_slot,
    find_span,
    kept_between,
    load_group,
    load_values,
    read_chunk,
    softplus,
    state_offsets,
    store_rows,
    write_chunk,
)

_DIMS_AT_ONCE = 16
CHUNK = 16  # A longer one would not fit in registers.


def launch(call: RecurrenceCall, share: Share, out: Tensor) -> None:
    """Advance the share's spans, and fill their rows."""
    _delta_rule[call.grid(len(call.spans.block_tables), _DIMS_AT_ONCE)](
        **call.arguments(share, _DIMS_AT_ONCE),
        out=out,
        BY_DIM=call.ssm.decays_by_dim,
        PRECISION="ieee" if call.inputs.dtype == torch.float32 else "tf32",
        num_stages=1,
        num_warps=4 if share.chunk == 1 else 8,
    )


@triton.jit(do_not_specialize=["table_width"])
def _delta_rule(
    inputs: tl.tensor,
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
    BY_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """With a decay for each of the state's dims, it can only go token by token."""
    tl.static_assert(CHUNK == 1 or not BY_DIM)
    STEPS: tl.constexpr = SIZE if BY_DIM else 1  # for each head
    span = tl.program_id(0)
    head = tl.program_id(1)
    start, draft, end, is_elsewhere = find_span(starts, drafted, span, SHORTEST, LONGEST)
    if is_elsewhere:
        return
    offsets, in_state = state_offsets(SIZE, DIM, SIDE, PART)
    state_at = find_slot(states, tables, table_width, span, PAGE) + offsets
    state = tl.load(state_at, in_state & (tl.load(positions + start) > 0), 0.0)
    saved = state
    rate = tl.load(rates + head)
    own = head
    if BY_DIM:
        own = head * SIZE + tl.minimum(tl.arange(0, SIDE), SIZE - 1)
    bias = tl.load(step_bias + own)
    t = tl.arange(0, CHUNK)
    for first in range(start, end, CHUNK):
        row = (first + t).to(tl.int64)
        real = first + t < end
        v = load_values(inputs, row, real, HEADS, GROUPS, SIZE, DIM, PART)
        k = _unit(load_group(inputs, row, real, KEYS, HEADS, GROUPS, SIZE, DIM, SIDE))
        q = _unit(load_group(inputs, row, real, QUERIES, HEADS, GROUPS, SIZE, DIM, SIDE))
        line = steps + row * HEADS * (STEPS + 1)
        step = softplus(tl.load(line + own, real, 0.0).to(tl.float32) + bias)
        decays = tl.where(real, step * rate, 0.0)
        logit = tl.load(line + HEADS * STEPS + head, real, 0.0)
        strength = tl.sigmoid(logit.to(tl.float32))[:, None]
        decayed_by_end = tl.sum(decays)
        if CHUNK == 1:
            state *= tl.exp(decays[:, None] if BY_DIM else decayed_by_end)
            state += tl.trans(k) * (v - tl.sum(tl.trans(k) * state, 0)[None, :]) * strength
            y = tl.sum(tl.trans(q) * state, 0)[None, :]
            saved = tl.where(first < draft, state, saved)
        else:
            decayed = tl.cumsum(decays, 0)
            overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION)
            overlaps = overlaps * kept_between(decayed) * strength
            known = tl.dot(k, state, input_precision=PRECISION) * tl.exp(decayed)[:, None]
            asked = (v - known) * strength
            news = tl.dot(_solve(overlaps, t, PRECISION), asked, input_precision=PRECISION)
            y = read_chunk(state, q, k, news, decayed, PRECISION)
            state = write_chunk(state, k, news, decayed, decayed_by_end, PRECISION)
        store_rows(out, y * SIZE**-0.5, row, real, HEADS, DIM, PART)
    tl.debug_barrier()
    tl.store(state_at, saved if CHUNK == 1 else state, in_state)


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    x = rows.to(tl.float32)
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
