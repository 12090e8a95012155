"""Weight matrices as the kernels take them, and the ways from loose codes to one and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.quantization import Code

_RUN_MULTIPLE = 32  # of codes, as `Quantized` says


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix. Its data is [output, input] until `pack` puts it in the kernels' order.

    In a stack of experts, every tensor has one more leading axis.
    """

    data: Tensor
    outputs: int
    bias: Tensor | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(each) for name, each in self.tensors.items()}
        return replace(self, **changed)


@dataclass(frozen=True, slots=True)
class Quantized(Matrix):
    """A weight is (its code's value - its group's zero point) * its group's scale * its gain.

    The data is bytes, with the earlier of two 4-bit codes in the low half. A row has a multiple of
    32 codes, and so has a group, but for FP4's groups of 16.
    """

    code: Code
    group: int  # how many inputs share a scale
    # [output, group], in bfloat16 for FP4. The others' are float32, and for integers the lowest
    # byte of each holds the zero point.
    scales: Tensor
    gains: Tensor | None  # [output], in float32
    order: Tensor | None  # the input that each column multiplies, if not its own
    dtype: torch.dtype  # the model's. In 16 bits, the kernels may round both factors.
    fp8_inputs: bool = False  # whether to round activations to FP8, for its tensor cores

    @property
    def inputs(self) -> int:
        """With any padding. This holds only until `pack` reorders the data."""
        return self.data.shape[-1] * 8 // self.code.bits


@dataclass(frozen=True)
class Codes:
    """Some rows and columns of a weight, as `Quantized` defines it, but with a byte for a code."""

    code: Code
    values: Tensor  # [output, input]
    groups: Tensor  # [input] the column of `scales` for each
    scales: Tensor  # [output, group]
    zeros: Tensor | int = 0  # likewise
    gains: Tensor | None = None


def compact(codes: Codes, dtype: torch.dtype) -> Quantized:
    """Put the inputs of each group side by side, in runs of one length.

    Activation order scatters a group, and a rank's share or the matrix's end can cut one short.
    A cut group becomes several runs with one scale, and is padded with zeros if it must be.
    """
    code = codes.code
    values = codes.values
    used, counts = codes.groups.unique(return_counts=True)
    lengths = counts + -counts % (16 if code is Code.FP4 else _RUN_MULTIPLE)
    lengths[-1] += -lengths.sum() % _RUN_MULTIPLE
    run = math.gcd(*lengths.tolist())
    groups = used.repeat_interleave(lengths)
    order = None
    zeros = torch.as_tensor(codes.zeros, device=values.device).expand_as(codes.scales).byte()
    if not torch.equal(groups, codes.groups):
        skipped = (lengths - counts).cumsum(0) - (lengths - counts)
        inputs = codes.groups.argsort(stable=True)
        places = torch.arange(len(inputs), device=inputs.device) + skipped.repeat_interleave(counts)
        order = torch.zeros_like(groups).index_copy_(0, places, inputs)
        values = zeros[:, groups].index_copy_(1, places, values[:, inputs])
    scales = codes.scales[:, groups[::run]].float()
    if code.is_integer:
        # A scale is rounded to make room for the zero point, in its lowest byte.
        rounded = (scales.view(torch.int32) + 128) & -256
        scales = (rounded | zeros[:, groups[::run]]).view(torch.float)
    data = values if code.bits == 8 else values[:, ::2] | values[:, 1::2] << 4
    scales = scales.bfloat16() if code is Code.FP4 else scales
    return Quantized(data, len(data), None, code, run, scales, codes.gains, order, dtype)


def join(parts: list[Quantized]) -> Quantized:
    """Put the rows of matrices that have the same groups below each other."""
    first = parts[0]
    gains = None
    if any(part.gains is not None for part in parts):
        gains = torch.cat([_gains_or_ones(part) for part in parts])
    data = torch.cat([p.data for p in parts])
    scales = torch.cat([p.scales for p in parts])
    return replace(first, data=data, outputs=len(data), scales=scales, gains=gains)


def _gains_or_ones(matrix: Quantized) -> Tensor:
    if matrix.gains is None:
        return matrix.data.new_ones(matrix.outputs, dtype=torch.float32)
    return matrix.gains


def widen(matrix: Matrix, inputs: int | None = None) -> Tensor:
    """The [output, input] weights, in float32. A matrix with an `order` needs `inputs`."""
    if not isinstance(matrix, Quantized):
        return matrix.data.float()
    code = matrix.code
    values = matrix.data
    scales = matrix.scales
    if code.bits == 4:
        values = torch.stack([values & 15, values >> 4], dim=2)
    values = values.view(len(values), -1, matrix.group)
    if code.is_integer:
        zeros, scales = zeros_and_scales(scales)
        weights = values - zeros.float()[..., None]
    elif code is Code.FP8:
        weights = values.view(torch.float8_e4m3fn).float()
    else:  # With its bits in an FP8's lowest places, an FP4 is 64 times too small.
        weights = ((values & 8) << 4 | (values & 7) << 2).view(torch.float8_e4m3fn).float() * 64
    scales = scales if matrix.gains is None else scales * matrix.gains[:, None]
    weights = (weights * scales[..., None]).flatten(1)
    if matrix.order is None:
        return weights
    return weights.new_zeros(len(weights), inputs or 0).index_add_(1, matrix.order, weights)


def zeros_and_scales(stored: Tensor) -> tuple[Tensor, Tensor]:
    """Take apart the `scales` of a matrix of integers."""
    words = stored.view(torch.int32)
    return words & 255, (words & -256).view(torch.float)


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    spare = -len(tensor) % multiple
    return F.pad(tensor, (0, 0, 0, spare)) if spare else tensor
