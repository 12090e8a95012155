"""The few functions that models are written in. `reference` defines what each must compute."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from workers.models.architecture import Activation

# Both gates are x * sigmoid(a * x + b * x**3). GELU's is its tanh approximation.
GATES = {
    Activation.GATED_SILU: (1.0, 0.0),
    Activation.GATED_GELU: (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix, in whatever order the kernels that packed it read fastest."""

    data: Tensor
    outputs: int
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Pages:
    """One attention layer's view of a pool. A head's keys are transposed within a block."""

    keys: Tensor  # [block, kv head, head dim, token]
    values: Tensor  # [block, kv head, token, head dim]


@dataclass(frozen=True, slots=True)
class Spans:
    """Where the rows of a step belong. A span is one sequence's consecutive tokens. All int32."""

    starts: Tensor  # [span + 1] the first row of each span
    positions: Tensor  # [row] each token's position in its sequence
    block_tables: Tensor  # [span, block position] the block that holds each position


@dataclass(frozen=True, slots=True)
class Ssm:
    """One Mamba-2 layer's constants for each head, and its view of the slots."""

    rates: Tensor  # A: the state decays by exp(rate * step)
    skips: Tensor  # D
    step_bias: Tensor
    step_limits: tuple[float, float]
    states: Tensor  # [slot, head, state dim, head dim]


class Kernels(Protocol):
    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """Prepare an [outputs, inputs] weight for `linear` and `embed`."""

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        """Return the matrix's rows for these tokens."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's RMS norm."""

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """RMS-norm the leading heads of each row in place. `weight` is [head, head dim]."""

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        """A gated kind multiplies each row's second half by its activated first half."""

    def mix_experts(
        self, x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix
    ) -> Tensor:
        """Add up the gated SiLU MLPs that each row has `chosen`, times their `weights`.

        The matrices' data has a leading axis of experts. A number outside it adds nothing.
        """

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, pages: Pages, spans: Spans) -> Tensor:
        """Apply RoPE, write keys and values to their blocks, and return [row, head, dim] queries.

        `angles` holds, for each row, the cosines and then the sines of its position.
        """

    def attend(
        self, queries: Tensor, pages: Pages, spans: Spans, scale: float, window: int | None
    ) -> Tensor:
        """Causal attention over the last `window` tokens, or all. Returns [row, head * dim]."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, spans: Spans
    ) -> Tensor:
        """The SiLU of a causal convolution over each channel. `weight` is [tap, channel].

        `states` is [slot, channel, tap - 1]: each sequence's last inputs, updated in place. Here
        and in `scan`, a span's table is its slot, and position 0 starts from zeros.
        """

    def scan(self, xbc: Tensor, steps: Tensor, gates: Tensor, ssm: Ssm, spans: Spans) -> Tensor:
        """Advance each span's state in place. Returns its outputs times the SiLU of `gates`.

        A row of `xbc` is x for each head, then B for each group of heads, then C for each.
        """
