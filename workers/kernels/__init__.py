"""The few functions that models are written in. `reference` defines what each must compute."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, dtype

from workers.models.architecture import Activation
from workers.protocol import NO_TOKEN as NO_TOKEN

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
    """One attention layer's view of the KV cache."""

    keys: Tensor  # [block, kv head, head dim, token]; see `Kernels.KEYS_BY_TOKEN` for its strides
    values: Tensor  # [block, kv head, token, head dim]


@dataclass(frozen=True, slots=True)
class Spans:
    """Where the rows of a step belong. A span is one sequence's consecutive tokens. All int32.

    A step that is padded for a graph ends with empty spans, and with rows that are in no span.
    """

    starts: Tensor  # [span + 1] the first row of each span
    positions: Tensor  # [row] each token's position in its sequence
    block_tables: Tensor  # [span, block position] the block that holds each position

    @property
    def is_decoding(self) -> bool:
        """Whether no span has more than one row. Any other step has fewer spans than rows."""
        return len(self.positions) == len(self.block_tables)


@dataclass(frozen=True, slots=True)
class Ssm:
    """One Mamba-2 layer's constants for each head, and its view of the slots."""

    rates: Tensor  # A: the state decays by exp(rate * step)
    skips: Tensor  # D
    step_bias: Tensor
    step_limits: tuple[float, float]
    states: Tensor  # [slot, head, state dim, head dim]


# The columns of `Samplers.settings`. They are float32, but for TOP_K and BIASES. From FIRST_BIAS on
# come BIASES pairs of a token and its float32 bias.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, TOP_K, BIASES, FIRST_BIAS = range(9)
# The columns of `draws`: the row of `Samplers`, two halves of the noise's key, the generated token
# that `counts` lacks or -1, and the row of `masks` or -1.
ROW, KEY_LOW, KEY_HIGH, UNCOUNTED, MASK = range(5)
NOISE_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B)
LARGEST_LOGIT = 1e30


@dataclass(frozen=True, slots=True)
class Samplers:
    """The sampling state of each row of the persistent batch. All int32."""

    settings: Tensor  # [row, column]; a temperature of 0 is greedy, and a TOP_K of 0 is none
    counts: Tensor  # [row, token] twice the times that it was generated, plus 1 if in the prompt


class Kernels(Protocol):
    @property
    def KEYS_BY_TOKEN(self) -> bool:
        """Whether a key's elements are neighbours in memory. Otherwise a block's tokens are."""

    def activation_dtype(self, weights: dtype) -> dtype: ...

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

    def sample(
        self, logits: Tensor, draws: Tensor, masks: Tensor, samplers: Samplers, out: Tensor
    ) -> None:
        """Put in `out` a token for each row of float32 `logits`, or NO_TOKEN if any is not finite.

        Biases, penalties and the bits of `masks` apply first, and then temperature, top-k, top-p
        and min-p. Each weight that is left is divided by exponential noise, a hash of the key and
        the token, and the largest wins. `logits` is overwritten.
        """
