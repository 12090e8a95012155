"""Quantized weights in panels, and LLVM IR that widens them to float32 on any CPU.

A panel is [word, column]. A word holds neighbouring inputs' codes, the first in its lowest bits. It
has 32 bits for integers and 16 for floats, so that a lane is as wide as what a code first becomes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from workers.kernels.cpu import simd
from workers.kernels.cpu.simd import TILE_COLUMNS
from workers.quantization import Code
from workers.quantization.matrices import Quantized, pad_rows

STEP = 32

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_SHORTS, _INTS, _FLOATS = (ir.VectorType(t, TILE_COLUMNS) for t in (_I16, _I32, ir.FloatType()))


def pack(matrix: Quantized, as_integers: bool) -> Quantized:
    """Both the words and the scales become [panel, word or group, column]."""
    words = matrix.data.view(torch.int32 if as_integers else torch.int16)
    data, scales = (
        pad_rows(each, TILE_COLUMNS).view(-1, TILE_COLUMNS, each.shape[1]).mT.contiguous()
        for each in (words, matrix.scales)
    )
    return replace(matrix, data=data, scales=scales)


def unpack_rows(matrix: Quantized, numbers: Tensor) -> Quantized:
    panels = numbers // TILE_COLUMNS
    columns = numbers % TILE_COLUMNS
    data, scales = (each[panels, :, columns].contiguous() for each in (matrix.data, matrix.scales))
    gains = None if matrix.gains is None else matrix.gains[numbers]
    return replace(matrix, data=data.view(torch.uint8), scales=scales, gains=gains)


def describe(matrix: Quantized) -> tuple[int, ...]:
    """The inputs of a group, and the bytes of a panel's words and of its scales."""
    return matrix.group, *(t.stride(-3) * t.itemsize for t in (matrix.data, matrix.scales))


@intrinsic
def step(_: Any, matrix: Any, number: Any, ahead: Any, target: Any) -> Any:
    """Write a step of a panel at `target`, as the [input, column] float32 that `multiply` takes.

    `matrix` is its code, the inputs of a group, and the addresses of the panel's words and scales.
    The words that lie `ahead` bytes on are fetched meanwhile.
    """

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        code, *panel = cgutils.unpack_tuple(b, values[0])
        for each in Code:
            with b.if_then(b.icmp_signed("==", code, _I64(int(each)))):
                _emit_step(b, each, *panel, *values[1:])

    return types.void(types.UniTuple(types.int64, 4), *[types.int64] * 3), generate


def emit_scales(b: Any, code: Code, count: int, address: Any) -> tuple[Any, Any]:
    """So many columns' scales, and their zero points if they are integers'."""
    scales = simd.emit_load(b, simd.BFLOAT16 if code is Code.FP4 else simd.FLOAT32, count, address)
    if not code.is_integer:
        return scales, None
    ints = ir.VectorType(_I32, count)
    both = b.bitcast(scales, ints)
    return b.bitcast(b.and_(both, ints(-256)), scales.type), b.and_(both, ints(255))


def _emit_step(b: Any, code: Code, group: Any, words: Any, scales: Any, *where: Any) -> None:
    (number, ahead, target) = where
    size = STEP * TILE_COLUMNS * code.bits // 8
    words = b.add(words, b.mul(number, _I64(size)))
    for line in range(0, size, 64):
        simd.emit_prefetch(b, simd.across_pages(b, b.add(words, b.add(ahead, _I64(line)))))
    for first in range(0, STEP, 16):
        index = b.udiv(b.add(b.mul(number, _I64(STEP)), _I64(first)), group)
        at = b.add(scales, b.mul(index, _I64(TILE_COLUMNS * (2 if code is Code.FP4 else 4))))
        decode = _integers if code.is_integer else _floats
        weights = decode(b, code.bits, words, first, *emit_scales(b, code, TILE_COLUMNS, at))
        for place, vector in enumerate(weights, first):
            b.store(vector, _element(b, target, _FLOATS, place), align=4)


def _integers(b: Any, bits: int, words: Any, first: int, scale: Any, zero: Any) -> Iterator[Any]:
    """A code is put into the significand of a power of two, which is taken off with the zero."""
    place = 23 - bits
    power = 2.0**bits
    offset = b.fmul(b.fsub(_FLOATS(-power), b.sitofp(zero, _FLOATS)), scale)
    for index in range(first, first + 16):
        word = b.load(_element(b, words, _INTS, index * bits // 32), align=4)
        shift = place - index * bits % 32
        moved = b.shl(word, _INTS(shift)) if shift > 0 else b.lshr(word, _INTS(-shift))
        value = b.or_(b.and_(moved, _INTS(2**bits - 1 << place)), _INTS(127 + bits << 23))
        yield simd.emit_fused(b, b.bitcast(value, _FLOATS), scale, offset)


def _floats(b: Any, bits: int, words: Any, first: int, scale: Any, _: None) -> Iterator[Any]:
    scale = b.fmul(scale, _FLOATS(2.0 ** (8 if bits == 8 else 14)))
    for index in range(first, first + 16):
        word = b.load(_element(b, words, _SHORTS, index * bits // 16), align=2)
        leading = b.shl(word, _SHORTS(16 - bits - index * bits % 16))
        yield b.fmul(simd.emit_small_float(b, leading, bits), scale)


def _element(b: Any, address: Any, kind: Any, index: int) -> Any:
    return b.gep(b.inttoptr(address, kind.as_pointer()), [_I64(index)])
