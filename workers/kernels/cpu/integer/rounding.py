"""Rounds a run of a row's inputs to signed bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.kernels.cpu.integer.instructions import (
    F32,
    HAS_VNNI,
    I8,
    I16,
    I32,
    LARGEST_BYTE,
    pointer_to,
    sums_in_shorts,
)
from workers.kernels.cpu.simd import emit_call, emit_fused, emit_splat
from workers.quantization import Code

# Each run has a pair of numbers: its scale as a float32, and the negated sum of its bytes.
PAIR_BYTES = 8
SCALE_OFFSET = 0
SUM_OFFSET = 4

_LARGEST_SHORT = 2**15 - 1


@intrinsic(prefer_literal=True)
def round_run(_: Any, code: Any, run: Any, source: Any, target: Any, pair: Any) -> Any:
    """Write the bytes at `target`, in the order of the codes, and the run's pair at `pair`."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        _emit_rounding(b, Code(code.literal_value), run.literal_value, *values[2:])

    return types.void(code, run, types.int64, types.int64, types.int64), generate


def _emit_rounding(b: Any, code: Code, run: int, source: Any, target: Any, pair: Any) -> None:
    floats = ir.VectorType(F32, run)
    ints = ir.VectorType(I32, run)
    x = b.load(b.inttoptr(source, floats.as_pointer()), align=4)
    # A word's low halves come first.
    order = [n // 8 * 8 + n % 4 * 2 + n % 8 // 4 if code.bits == 4 else n for n in range(run)]
    sizes = b.bitcast(b.and_(b.bitcast(x, ints), ints(2**31 - 1)), floats)
    scale = b.fmul(_largest(b, sizes), F32(1 / 127))
    if not HAS_VNNI:
        least = _least_safe_scale(b, code, b.shuffle_vector(sizes, sizes, ints(order)))
        scale = b.select(b.fcmp_ordered(">", least, scale), least, scale)
    scale = b.fadd(scale, F32(1e-30))
    # Adding 1.5 * 2**23 rounds a number and leaves it in the low bits.
    factor = emit_splat(b, b.fdiv(F32(1), scale), run)
    whole = b.bitcast(emit_fused(b, x, factor, floats(1.5 * 2**23)), ints)
    total = b.trunc(emit_call(b, f"vector.reduce.add.v{run}i32", I32, whole), I16)
    rounded = b.trunc(b.shuffle_vector(whole, whole, ints(order)), ir.VectorType(I8, run))
    b.store(rounded, pointer_to(b, target, 0, rounded.type), align=1)
    b.store(scale, pointer_to(b, pair, SCALE_OFFSET, F32))
    b.store(b.zext(b.neg(total), I32), pointer_to(b, pair, SUM_OFFSET, I32))


def _least_safe_scale(b: Any, code: Code, sizes: Any) -> Any:
    """The least scale with which no sum of 16 bits can overflow, whatever the codes are.

    Such a sum takes two neighbouring inputs: from one four, or from every four of the run.
    """
    run = sizes.type.count
    distances = [1, *(each for each in (4, 8, 16, 32) if each < run and sums_in_shorts(code))]
    for distance in distances:
        partners = ir.VectorType(I32, run)([n ^ distance for n in range(run)])
        sizes = b.fadd(sizes, b.shuffle_vector(sizes, sizes, partners))
    rounding = 2 ** len(distances) / 2  # Each input may be rounded up by a half.
    return b.fmul(_largest(b, sizes), F32(1 / (_LARGEST_SHORT // LARGEST_BYTE[code] - rounding)))


def _largest(b: Any, sizes: Any) -> Any:
    """As an integer, a NaN is larger than any number, so it reaches the scale."""
    count = sizes.type.count
    bits = b.bitcast(sizes, ir.VectorType(I32, count))
    return b.bitcast(emit_call(b, f"vector.reduce.smax.v{count}i32", I32, bits), F32)
