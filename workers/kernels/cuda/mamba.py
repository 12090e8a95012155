"""Mamba-2's convolution and scan, in place in the slots.

A program of the scan keeps part of one head's state in registers for a whole span, and all spans
run at once. A span of one token, or with a draft, takes the recurrence a step at a time. Any other
goes by chunks, within which the recurrence unrolls into a masked attention.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cuda.tiles import find_tile, most_tiles, padded
from workers.kernels.cuda.work_list import ENDLESS

_CHANNELS_AT_ONCE = 128
_CONVOLVED_AT_ONCE = 8
_DIMS_AT_ONCE = 32


def convolve(x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, spans: Spans) -> Tensor:
    (taps, channels) = weight.shape
    count = len(spans.block_tables)
    out = torch.empty_like(x)
    kept = triton.next_power_of_2(taps - 1)
    chunk = max(_CONVOLVED_AT_ONCE, kept)
    _convolve[most_tiles(len(x), count, chunk), triton.cdiv(channels, _CHANNELS_AT_ONCE)](
        x,
        weight,
        bias,
        states,
        out,
        spans=count,
        **locate(states, spans),
        CHANNELS=channels,
        TAPS=taps,
        KEPT=kept,
        CHUNK=chunk,
        PART=_CHANNELS_AT_ONCE,
    )
    return out


def scan(
    xbc: Tensor, steps: Tensor, gates: Tensor, ssm: Ssm, spans: Spans, invariant: bool = False
) -> Tensor:
    _, heads, size, dim = ssm.states.shape
    groups = (xbc.shape[1] - heads * dim) // (2 * size)
    part = min(_DIMS_AT_ONCE, padded(dim))
    out = torch.empty_like(gates)
    is_float32 = xbc.dtype == torch.float32
    # Products in true float32 use no tensor cores, and so many more registers.
    for chunk, shortest, longest in scan_launches(spans, 16 if is_float32 else 32, invariant):
        _scan[len(spans.block_tables), heads, triton.cdiv(dim, part)](
            xbc,
            steps,
            gates,
            ssm.rates,
            ssm.skips,
            ssm.step_bias,
            ssm.states,
            out,
            least_step=float(ssm.step_limits[0]),
            most_step=float(ssm.step_limits[1]),
            **locate(ssm.states, spans),
            HEADS=heads,
            GROUPS=groups,
            SIZE=size,
            DIM=dim,
            SIDE=padded(size),
            PART=part,
            CHUNK=chunk,
            SHORTEST=shortest,
            LONGEST=longest,
            PRECISION="ieee" if is_float32 else "tf32",
            num_stages=1,
        )
    return out


def scan_launches(spans: Spans, chunk: int, invariant: bool) -> list[tuple[int, int, int]]:
    """Each has a chunk's length, and the least and most tokens of the spans that it takes.

    If `invariant`, every span goes token by token, so that no chunk's edge changes a sum.
    """
    if invariant or spans.is_decoding:
        return [(1, 1, ENDLESS if invariant else 1)]
    return [(1, 1, 1), (chunk, 2, ENDLESS)]


def locate(states: Tensor, spans: Spans) -> dict[str, Tensor | int]:
    """The arguments by which a kernel finds a span's rows and its slot."""
    return {
        "starts": spans.starts,
        "drafted": spans.drafted,
        "positions": spans.positions,
        "tables": spans.block_tables,
        "table_width": spans.block_tables.stride(0),
        "PAGE": states.stride(0),
    }


@triton.jit(do_not_specialize=["spans", "table_width"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    starts: tl.tensor,
    drafted: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    PAGE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    CHUNK: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    span, first, end = find_tile(starts, spans, tl.program_id(0), CHUNK)
    if first >= end:
        return
    start = tl.load(starts + span)
    length = end - start
    resumed = tl.load(positions + start) > 0
    channel = tl.program_id(1) * PART + tl.arange(0, PART)[None, :]
    real = channel < CHANNELS
    state = states + tl.load(tables + span * table_width).to(tl.int64) * PAGE + channel * (TAPS - 1)
    column = start.to(tl.int64) * CHANNELS + channel
    token = first - start + tl.arange(0, CHUNK)[:, None]
    inside = real & (token < length)
    total = tl.zeros([CHUNK, PART], tl.float32) + tl.load(bias + channel, real, 0.0)
    for tap in tl.static_range(TAPS):
        at = token + (tap + 1 - TAPS)
        inputs = _inputs(x + column, state + (TAPS - 1), at, inside, resumed, CHANNELS)
        total += inputs * tl.load(weight + tap * CHANNELS + channel, real, 0.0)
    tl.store(out + column + token * CHANNELS, total * tl.sigmoid(total), inside)
    # Only a span's first tile reads the old state, so that tile writes the new.
    place = tl.arange(0, KEPT)[:, None]
    kept = real & (place < TAPS - 1) & (first == start)
    at = length - tl.load(drafted + span) + place + (1 - TAPS)
    last = _inputs(x + column, state + (TAPS - 1), at, kept, resumed, CHANNELS)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    tl.store(state + place, last, kept)


@triton.jit
def _inputs(
    x: tl.tensor,
    state_end: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    resumed: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A span's inputs. Negative tokens are those before it, which its slot has."""
    fresh = tl.load(x + token * CHANNELS, wanted & (token >= 0), 0.0).to(tl.float32)
    return fresh + tl.load(state_end + token, wanted & (token < 0) & resumed, 0.0)


@triton.jit(do_not_specialize=["table_width"])
def _scan(
    xbc: tl.tensor,
    steps: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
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
    skip = tl.load(skips + head)
    bias = tl.load(step_bias + head)
    b_column = HEADS * DIM + head // (HEADS // GROUPS) * SIZE + n[None, :]
    for first in range(start, end, CHUNK):
        row = (first + t).to(tl.int64)
        real = first + t < end
        line = xbc + row[:, None] * (HEADS * DIM + 2 * GROUPS * SIZE)
        in_x = real[:, None] & (d < DIM)
        in_b = real[:, None] & (n < SIZE)[None, :]
        x = tl.load(line + head * DIM + d, in_x, 0.0).to(tl.float32)
        b = tl.load(line + b_column, in_b, 0.0).to(tl.float32)
        c = tl.load(line + b_column + GROUPS * SIZE, in_b, 0.0).to(tl.float32)
        step = softplus(tl.load(steps + row * HEADS + head, real, 0.0).to(tl.float32) + bias)
        step = tl.where(real, tl.minimum(tl.maximum(step, least_step), most_step), 0.0)
        inputs = x * step[:, None]
        whole = tl.sum(step * rate)
        if CHUNK == 1:
            state = state * tl.exp(whole) + tl.trans(b) * inputs
            y = tl.sum(tl.trans(c) * state, 0)[None, :]
        else:
            decay = tl.cumsum(step * rate, 0)
            between = tl.where(t[:, None] >= t[None, :], decay[:, None] - decay[None, :], -1e30)
            scores = tl.dot(c, tl.trans(b), input_precision=PRECISION) * tl.exp(between)
            y = tl.dot(c, state, input_precision=PRECISION) * tl.exp(decay)[:, None]
            y = tl.dot(scores, inputs, y, input_precision=PRECISION)
            left = inputs * tl.exp(whole - decay)[:, None]
            state = tl.dot(tl.trans(b), left, state * tl.exp(whole), input_precision=PRECISION)
        at = (row[:, None] * HEADS + head) * DIM + d
        gate = tl.load(gates + at, in_x, 0.0).to(tl.float32)
        tl.store(out + at, (y + x * skip) * gate * tl.sigmoid(gate), in_x)
        if CHUNK == 1:
            saved = tl.where(first < draft, state, saved)
    tl.debug_barrier()
    tl.store(state_at, saved if CHUNK == 1 else state, in_state)


@triton.jit
def find_span(
    starts: tl.tensor, drafted: tl.tensor, SHORTEST: tl.constexpr, LONGEST: tl.constexpr
) -> tl.tuple:
    """Its first row, its first drafted row, its end, and whether another launch takes it."""
    span = tl.program_id(0)
    start = tl.load(starts + span)
    end = tl.load(starts + span + 1)
    draft = end - tl.load(drafted + span)
    length = tl.where(draft < end, 1, end - start)
    return start, draft, end, (length < SHORTEST) | (length > LONGEST)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding one would round a small step away.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
