"""The short convolution before a recurrence. Each span's last inputs stay in its slot."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Spans
from workers.kernels.cuda.recurrence_kernel import find_slot, locate
from workers.kernels.cuda.tiles import find_tile, most_tiles

_CHANNELS_AT_ONCE = 128
_CONVOLVED_AT_ONCE = 8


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
    state = find_slot(states, tables, table_width, span, PAGE) + channel * (TAPS - 1)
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
