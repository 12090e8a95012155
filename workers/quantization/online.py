"""Quantizes an ordinary weight as it loads, by rounding to the nearest code."""

import math
from dataclasses import replace
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.quantization import FP8_LARGEST, Code
from workers.quantization.matrices import Codes, Quantized, compact, join, widen
from workers.quantization.scheme import Scheme
from workers.settings import WorkerSettings

_GROUPS = {Code.INT8: 128, Code.INT4: 64}  # With one scale for a row, FP8 is quickest on a GPU.
_SMALLEST_SCALE = 1e-30


def online_code(scheme: Scheme | None, settings: WorkerSettings) -> Code | None:
    return Code[settings.quantization.upper()] if settings.quantization and not scheme else None


def quantize(
    weight: Tensor, rows: Tensor, columns: Tensor, code: Code, device: torch.device
) -> Codes:
    """It reads whole groups, so that no code depends on which columns a rank takes."""
    group = _GROUPS.get(code, weight.shape[1])
    first = int(columns.min()) // group * group
    end = (int(columns.max()) // group + 1) * group
    return _round(weight[:, first:end][rows].to(device), (columns - first).to(device), code, group)


def to_int8(matrix: Quantized, longest_group: int) -> Quantized:
    (outputs, inputs) = matrix.data.shape
    blocks = []
    columns = torch.arange(inputs)
    group = math.gcd(inputs, longest_group)
    for rows in torch.arange(outputs).split(1 + (1 << 20) // inputs):
        weights = widen(replace(matrix, order=None).map(itemgetter(rows)))
        blocks.append(compact(_round(weights, columns, Code.INT8, group), matrix.dtype))
    return replace(join(blocks), order=matrix.order, bias=matrix.bias)


def _round(rows: Tensor, taken: Tensor, code: Code, group: int) -> Codes:
    weights = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if spare := -weights.shape[1] % group:
        weights = F.pad(weights, (0, spare))
    weights = weights.view(len(rows), -1, group)
    low = weights.amin(2, keepdim=True).clamp(max=0)
    high = weights.amax(2, keepdim=True).clamp(min=0)
    if code is Code.INT4:
        scales = ((high - low) / 15).clamp(min=_SMALLEST_SCALE)
        zeros = (-low / scales).round()
    else:
        largest = 127 if code is Code.INT8 else FP8_LARGEST
        scales = (torch.maximum(high, -low) / largest).clamp(min=_SMALLEST_SCALE)
        zeros = torch.full_like(scales, 128 if code.is_integer else 0)
    weights /= scales
    if code.is_integer:
        values = weights.round_().add_(zeros).clamp_(0, 2**code.bits - 1).byte()
    else:
        values = weights.to(torch.float8_e4m3fn).view(torch.uint8)
    values = values.flatten(1)
    values = values if len(taken) == values.shape[1] else values[:, taken]
    return Codes(code, values, taken // group, scales[..., 0], zeros[..., 0])
