"""Mamba-2's scan, in the terms of `recurrence_kernel`: B is the key, and C is the query.

With few heads, a lone prompt's programs cannot fill the GPU. So a tile may cut each span into
*segments*, in three launches:

1. The first segment is scanned as a short span is, from the slot and back into it.
2. The state alone is carried through the rest of the span, which takes one of a chunk's four
   products. It leaves a *checkpoint* at the start of each later segment.
3. All later segments are scanned at once, each from its checkpoint.

Later segments start at least a segment's length apart, so a checkpoint's number is its row divided
by that length.
"""

from dataclasses import dataclass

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
    load_group,
    load_values,
    read_chunk,
    softplus,
    state_offsets,
    store_rows,
    write_chunk,
)
from workers.kernels.cuda.tiles import find_run
from workers.kernels.cuda.work_list import ENDLESS

# A state may lie outside the range of float16.
_PRECISIONS = {torch.float32: "ieee", torch.float16: "tf32", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class ScanTile:
    chunk: int
    dims: int
    warps: int
    segment: int = ENDLESS  # a multiple of the chunk

    def __str__(self) -> str:
        segments = "" if self.segment == ENDLESS else f", segments of {self.segment}"
        return f"triton {self.chunk}x{self.dims}, {self.warps} warps{segments}"


def launch(call: RecurrenceCall, tile: ScanTile, share: Share, out: Tensor) -> None:
    """Advance the share's spans, and fill their rows."""
    ssm = call.ssm
    spans = len(call.spans.block_tables)
    arguments = call.arguments(share, tile.dims) | {
        "least_step": float(ssm.step_limits[0]),
        "most_step": float(ssm.step_limits[1]),
        "SEGMENT": tile.segment,
        "PRECISION": _PRECISIONS[call.inputs.dtype],
        "num_warps": tile.warps,
    }
    scanning = arguments | {"gates": call.gates, "skips": ssm.skips, "out": out, "spans": spans}
    _scan[call.grid(spans, tile.dims)](**scanning, checkpoints=None, num_stages=1)
    if tile.segment == ENDLESS:
        return
    count = triton.cdiv(len(call.inputs), tile.segment)
    checkpoints = ssm.states.new_empty(count, *ssm.states.shape[1:])
    _carry[call.grid(spans, tile.dims)](**arguments, checkpoints=checkpoints, num_stages=3)
    _scan[call.grid(count, tile.dims)](**scanning, checkpoints=checkpoints, num_stages=1)


@triton.jit(do_not_specialize=["spans", "table_width"])
def _scan(
    inputs: tl.tensor,
    steps: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    skips: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    checkpoints: tl.tensor,
    out: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    spans: tl.tensor,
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
    SEGMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes a span's first segment or, given `checkpoints`, the segment after one."""
    number = tl.program_id(0)
    head = tl.program_id(1)
    span = number if checkpoints is None else find_run(starts, spans, number * SEGMENT)
    start, draft, end, is_elsewhere = find_span(starts, drafted, span, SHORTEST, LONGEST)
    begin = start
    if checkpoints is not None:
        begin = number * SEGMENT + start % SEGMENT
        is_elsewhere |= (begin == start) | (begin >= end)
    if is_elsewhere:
        return
    offsets, in_state = state_offsets(SIZE, DIM, SIDE, PART)
    if checkpoints is None:
        state_at = find_slot(states, tables, table_width, span, PAGE) + offsets
    else:
        state_at = checkpoints + number.to(tl.int64) * (HEADS * SIZE * DIM) + offsets
    state = tl.load(state_at, in_state & (tl.load(positions + begin) > 0), 0.0)
    saved = state
    rate = tl.load(rates + head)
    skip = tl.load(skips + head)
    bias = tl.load(step_bias + head)
    t = tl.arange(0, CHUNK)
    for first in range(begin, tl.minimum(end, begin + SEGMENT), CHUNK):
        row = (first + t).to(tl.int64)
        real = first + t < end
        x = load_values(inputs, row, real, HEADS, GROUPS, SIZE, DIM, PART)
        b = load_group(inputs, row, real, KEYS, HEADS, GROUPS, SIZE, DIM, SIDE)
        c = load_group(inputs, row, real, QUERIES, HEADS, GROUPS, SIZE, DIM, SIDE)
        step = _load_steps(steps + row * HEADS + head, real, bias, least_step, most_step)
        news = x * step[:, None]
        decayed_by_end = tl.sum(step * rate)
        if CHUNK == 1:
            state = state * tl.exp(decayed_by_end) + tl.trans(b.to(tl.float32)) * news
            y = tl.sum(tl.trans(c.to(tl.float32)) * state, 0)[None, :]
            saved = tl.where(first < draft, state, saved)
        else:
            decayed = tl.cumsum(step * rate, 0)
            y = read_chunk(state, c, b, news, decayed, PRECISION)
            state = write_chunk(state, b, news, decayed, decayed_by_end, PRECISION)
        gate = load_values(gates, row, real, HEADS, 0, SIZE, DIM, PART)
        store_rows(out, (y + x * skip) * gate * tl.sigmoid(gate), row, real, HEADS, DIM, PART)
    if checkpoints is None:
        tl.debug_barrier()
        tl.store(state_at, saved if CHUNK == 1 else state, in_state)


@triton.jit(do_not_specialize=["table_width"])
def _carry(
    inputs: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    checkpoints: tl.tensor,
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
    SEGMENT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Takes a slot from the end of its span's first segment to the end of the span."""
    span = tl.program_id(0)
    head = tl.program_id(1)
    start, _, end, is_elsewhere = find_span(starts, drafted, span, SHORTEST, LONGEST)
    if is_elsewhere | (end - start <= SEGMENT):
        return
    offsets, in_state = state_offsets(SIZE, DIM, SIDE, PART)
    state_at = find_slot(states, tables, table_width, span, PAGE) + offsets
    state = tl.load(state_at, in_state, 0.0)
    rate = tl.load(rates + head)
    bias = tl.load(step_bias + head)
    t = tl.arange(0, CHUNK)
    for first in range(start + SEGMENT, end, CHUNK):
        if (first - start) % SEGMENT == 0:
            number = tl.cast(first // SEGMENT, tl.int64)
            tl.store(checkpoints + number * (HEADS * SIZE * DIM) + offsets, state, in_state)
        row = (first + t).to(tl.int64)
        real = first + t < end
        x = load_values(inputs, row, real, HEADS, GROUPS, SIZE, DIM, PART)
        b = load_group(inputs, row, real, KEYS, HEADS, GROUPS, SIZE, DIM, SIDE)
        step = _load_steps(steps + row * HEADS + head, real, bias, least_step, most_step)
        decayed = tl.cumsum(step * rate, 0)
        state = write_chunk(state, b, x * step[:, None], decayed, tl.sum(step * rate), PRECISION)
    tl.debug_barrier()
    tl.store(state_at, state, in_state)


@triton.jit
def _load_steps(
    pointers: tl.tensor, real: tl.tensor, bias: tl.tensor, least: tl.tensor, most: tl.tensor
) -> tl.tensor:
    step = softplus(tl.load(pointers, real, 0.0).to(tl.float32) + bias)
    return tl.where(real, tl.minimum(tl.maximum(step, least), most), 0.0)
