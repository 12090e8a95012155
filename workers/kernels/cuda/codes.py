"""Widens quantized weights in registers, and rounds to FP8. Before Ada, a GPU has no FP8 type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from workers.quantization import FP8_LARGEST, Code

INT4, FP8, FP4 = (tl.constexpr(int(code)) for code in (Code.INT4, Code.FP8, Code.FP4))
_LARGEST = tl.constexpr(FP8_LARGEST)
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # The interpreter misrounds FP8.


def narrow(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Activations in FP8, and the [row, group] scales that fill its range."""
    codes = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    side = triton.next_power_of_2(group)
    together = max(1, 1024 // side)
    _narrow[(triton.cdiv(scales.numel(), together),)](
        x,
        codes,
        scales,
        groups=scales.numel(),
        GROUP=group,
        SIDE=side,
        TOGETHER=together,
        num_warps=min(16, max(4, side // 1024)),
    )
    return codes, scales


@triton.jit(do_not_specialize=["groups"])
def _narrow(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    SIDE: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)
    k = tl.arange(0, SIDE)
    at = group[:, None] * GROUP + k
    real = (group < groups)[:, None] & (k < GROUP)
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1) / _LARGEST, 1e-30)
    tl.store(codes + at, to_fp8(values * (1 / scale)[:, None]), real)
    # The codes and the maximum would both hide a NaN.
    tl.store(scales + group, scale + tl.sum(values * 0.0, 1), group < groups)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The byte of the FP8 nearest to a float32."""
    if _IS_COMPILED and cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), _LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + ((bits >> 20) & 1) + (0x7FFFF - (120 << 23))) >> 20
        # The last place of 2**14 is FP8's smallest step, so this sum does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
        codes = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return codes


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """A byte's FP8, as a float16."""
    if _IS_COMPILED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # A float16 with the same sign and bits is 256 times too small.
        bits = codes.to(tl.uint16)
        bits = (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def widen(
    data: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[output, DEPTH] weights. The pointers are a column, to each output's first."""
    OUTPUTS: tl.constexpr = data.shape[0]
    # DEPTH is the largest power of two in a group, or holds several groups.
    RUN: tl.constexpr = min(GROUP & -GROUP, DEPTH)
    runs = done + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    scale = tl.load(scales + runs // GROUP)[:, :, None]
    if CODE == INT4 or CODE == FP4:  # noqa: SIM109
        both = tl.load(data + done // 2 + tl.arange(0, DEPTH // 2)[None, :])
        both = tl.reshape(both, [OUTPUTS, DEPTH // RUN, RUN // 2])
        weights = _widen_4_bits(both, scale, CODE, DTYPE)
    else:
        codes = tl.load(data + done + tl.arange(0, DEPTH)[None, :])
        codes = tl.reshape(codes, [OUTPUTS, DEPTH // RUN, RUN])
        if CODE == FP8:
            weights = from_fp8(codes).to(tl.float32) * scale
        else:
            # A GPU converts integers slowly. In the last places of 2**23, they are floats already.
            zero, scale = _zero_and_scale(scale)
            values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            weights = (values - (zero | 0x4B000000).to(tl.float32, bitcast=True)) * scale
    return tl.reshape(weights.to(DTYPE), [OUTPUTS, DEPTH])


@triton.jit
def _widen_4_bits(
    both: tl.tensor, scale: tl.tensor, CODE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A byte's codes go to the halves of a word, so that one instruction works on both.

    There their bits are read as very small 16-bit floats, which a power of two makes right.
    """
    IS_BFLOAT16: tl.constexpr = DTYPE.is_bf16()
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT16 else tl.float16
    FRACTION_BITS: tl.constexpr = 7 if IS_BFLOAT16 else 10
    LEAST_NORMAL: tl.constexpr = 2.0**-126 if IS_BFLOAT16 else 2.0**-14
    factor = tl.full([], 1 / LEAST_NORMAL, HALF)
    words = both.to(tl.int32) * 0x1001
    if CODE == INT4:
        zero, scale = _zero_and_scale(scale)
        sixteenths = _halves((words & 0x000F000F) << (FRACTION_BITS - 4), HALF) * factor
        values = sixteenths - (zero / 16).to(HALF)
        scale *= 16
    else:
        bits = (words & 0x00070007) << (FRACTION_BITS - 1) | (words & 0x00080008) << 12
        values = _halves(bits, HALF) * factor
    return values.to(DTYPE) * scale.to(tl.float32).to(DTYPE)


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    low = words.to(tl.int16).to(HALF, bitcast=True)
    high = (words >> 16).to(tl.int16).to(HALF, bitcast=True)
    return tl.interleave(low, high)


@triton.jit
def _zero_and_scale(stored: tl.tensor) -> tl.tuple:
    word = stored.to(tl.int32, bitcast=True)
    return word & 255, (word & -256).to(tl.float32, bitcast=True)
