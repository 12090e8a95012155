"""What the kernels of Mamba-2's scan and of the gated delta rule have in common.

A head's state is a matrix. Each token decays it, adds the outer product of its key and its *news*,
and reads it with its query. A program takes one head (its second id) and a part of that head's dims
(its third), and keeps that part of the state in registers. All spans run at once.

A span of one token, or with a draft, takes the recurrence a step at a time. Any other goes by
chunks, within which the recurrence unrolls into a masked attention.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cuda.tiles import padded
from workers.kernels.cuda.work_list import ENDLESS

KEYS, QUERIES = map(tl.constexpr, range(2))


@dataclass(frozen=True)
class Share:
    """The spans that one launch takes, by their lengths. A span with a draft counts as 1."""

    chunk: int  # how many tokens it takes at once
    shortest: int
    longest: int


SINGLE_TOKENS = Share(chunk=1, shortest=1, longest=1)


def shares(spans: Spans, chunk: int, by_token: bool) -> list[Share]:
    """If `by_token`, every span goes token by token, so that no chunk's edge changes a sum."""
    if by_token:
        return [Share(chunk=1, shortest=1, longest=ENDLESS)]
    if spans.is_decoding:
        return [SINGLE_TOKENS]
    return [SINGLE_TOKENS, Share(chunk, shortest=2, longest=ENDLESS)]


@dataclass(frozen=True)
class RecurrenceCall:
    """The arguments of `Kernels.scan` or `Kernels.delta_rule`."""

    inputs: Tensor  # A row has each head's values, each group's keys, and each group's queries.
    steps: Tensor
    ssm: Ssm
    spans: Spans
    gates: Tensor | None = None  # Only the scan has them.

    def new_result(self) -> Tensor:
        _, heads, _, dim = self.ssm.states.shape
        return self.inputs.new_empty(len(self.inputs), heads * dim)

    def grid(self, count: int, most_dims: int) -> tuple[int, int, int]:
        _, heads, _, dim = self.ssm.states.shape
        return count, heads, triton.cdiv(dim, most_dims)

    def arguments(self, share: Share, most_dims: int) -> dict[str, Any]:
        """Those that every kernel of a recurrence takes."""
        _, heads, size, dim = self.ssm.states.shape
        return {
            "inputs": self.inputs,
            "steps": self.steps,
            "rates": self.ssm.rates,
            "step_bias": self.ssm.step_bias,
            "states": self.ssm.states,
            **locate(self.ssm.states, self.spans),
            "HEADS": heads,
            "GROUPS": (self.inputs.shape[1] - heads * dim) // (2 * size),
            "SIZE": size,
            "DIM": dim,
            "SIDE": padded(size),
            "PART": min(most_dims, padded(dim)),
            "CHUNK": share.chunk,
            "SHORTEST": share.shortest,
            "LONGEST": share.longest,
        }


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


@triton.jit
def find_span(
    starts: tl.tensor,
    drafted: tl.tensor,
    span: tl.tensor,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
) -> tl.tuple:
    """Its first row, its first drafted row, its end, and whether another launch takes it."""
    start = tl.load(starts + span)
    end = tl.load(starts + span + 1)
    draft = end - tl.load(drafted + span)
    length = tl.where(draft < end, 1, end - start)
    return start, draft, end, (length < SHORTEST) | (length > LONGEST)


@triton.jit
def find_slot(
    states: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    span: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    return states + tl.load(tables + span * table_width).to(tl.int64) * PAGE


@triton.jit
def state_offsets(
    SIZE: tl.constexpr, DIM: tl.constexpr, SIDE: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    """Where this program's part lies within a state, and which of those places exist."""
    n = tl.arange(0, SIDE)[:, None]
    d = _dims(PART)
    return (tl.program_id(1) * SIZE + n) * DIM + d, (n < SIZE) & (d < DIM)


@triton.jit
def load_values(
    inputs: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """This program's part of some rows' values. With no GROUPS, a row has nothing else."""
    d = _dims(PART)
    line = inputs + row[:, None] * (HEADS * DIM + 2 * GROUPS * SIZE)
    return tl.load(line + tl.program_id(1) * DIM + d, real[:, None] & (d < DIM), 0.0).to(tl.float32)


@triton.jit
def load_group(
    inputs: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    WHICH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """The KEYS or the QUERIES of the head's group, in the model's dtype."""
    n = tl.arange(0, SIDE)[None, :]
    line = inputs + row[:, None] * (HEADS * DIM + 2 * GROUPS * SIZE)
    key = line + (HEADS * DIM + tl.program_id(1) // (HEADS // GROUPS) * SIZE + n)
    return tl.load(key + WHICH * GROUPS * SIZE, real[:, None] & (n < SIZE), 0.0)


@triton.jit
def store_rows(
    out: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    d = _dims(PART)
    at = (row[:, None] * HEADS + tl.program_id(1)) * DIM + d
    tl.store(out + at, result, real[:, None] & (d < DIM))


@triton.jit
def _dims(PART: tl.constexpr) -> tl.tensor:
    return tl.program_id(2) * PART + tl.arange(0, PART)[None, :]


# Below, `decayed` has the logarithm of the decay from a chunk's start through each of its tokens.


@triton.jit
def kept_between(decayed: tl.tensor) -> tl.tensor:
    """[reader, writer]: how much of what one token wrote is left when another reads."""
    t = tl.arange(0, decayed.shape[0])
    return tl.exp(tl.where(t[:, None] >= t[None, :], decayed[:, None] - decayed[None, :], -1e30))


@triton.jit
def read_chunk(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    news: tl.tensor,
    decayed: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Each token's result, from the state at the chunk's start."""
    scores = _product(queries, tl.trans(keys), None, PRECISION) * kept_between(decayed)
    from_state = _product(queries, state, None, PRECISION) * tl.exp(decayed)[:, None]
    return _product(scores, news, from_state, PRECISION)


@triton.jit
def write_chunk(
    state: tl.tensor,
    keys: tl.tensor,
    news: tl.tensor,
    decayed: tl.tensor,
    decayed_by_end: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The state at the chunk's end."""
    left = news * tl.exp(decayed_by_end - decayed)[:, None]
    return _product(tl.trans(keys), left, state * tl.exp(decayed_by_end), PRECISION)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, added: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """PRECISION is one of Triton's for float32, or "bf16". The sum is always in float32."""
    if PRECISION == "bf16":
        result = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), added)
    else:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), added, input_precision=PRECISION)
    return result


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding one would round a small step away.
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
