"""A product of quantized weights in AVX-512's dot product of bytes, for a model in 16 bits.

To widen a weight to a float takes a core longer than to fetch it. Here codes stay integers, and
each run of a row's inputs is rounded to bytes, with a scale of its own. A run's sum is exact.
"""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from workers.kernels.cpu import amx, simd, widen
from workers.kernels.cpu.amx import tiles
from workers.kernels.cpu.jit import Kernel, even_part, inline, kernel
from workers.kernels.cpu.runs import launch_runs
from workers.kernels.cpu.simd import TILE_ROWS, address, emit_call, emit_splat, pointer, registers
from workers.quantization import Code
from workers.quantization.matrices import Quantized
from workers.quantization.online import to_int8

COLUMNS = 64  # A tile has as many on any CPU with AVX-512.
_LONGEST_RUN = 64
_BLOCK_BYTES = 1 << 20  # of the rows, which stay in the second-level cache for all the panels
_AMX_ROWS = 16
_RUN_BYTES = 64 * COLUMNS  # of a panel's codes as bytes, and so too of _AMX_ROWS rows' sums
_UNPACKED_RUNS = 64
_UNPACKED_ROOM = _UNPACKED_RUNS * _RUN_BYTES // 4
_SUMS_ROOM = 3 * _RUN_BYTES // 4
_FP4_ZERO = 12  # Twice an FP4 is an integer, and with this added it is a byte.
_FP4_BYTES = [_FP4_ZERO + sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12)]

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_INTS, _FLOATS, _BYTES = ir.VectorType(_I32, 16), ir.VectorType(_F32, 16), ir.VectorType(_I8, 64)


def takes(matrix: Quantized) -> bool:
    return "+avx512vnni" in simd.FEATURES and matrix.dtype != torch.float32


def pack(matrix: Quantized) -> Quantized:
    """FP8 becomes INT8 with a scale for each run, which adds a fifth of FP8's own error."""
    is_fp8 = matrix.code is Code.FP8
    return widen.pack(to_int8(matrix, _LONGEST_RUN) if is_fp8 else matrix, as_integers=True)


def product(x: Tensor, matrix: Quantized, starts: Tensor | None) -> Tensor:
    """The result has all the panels' columns."""
    (rows, inputs) = x.shape
    panels = matrix.data.shape[-3]
    run = math.gcd(matrix.group, _LONGEST_RUN)
    # A row is its bytes, and then a pair of numbers for each run, in an odd number of cache lines.
    row_bytes = (-(-(inputs + inputs // run * 8) // 64) | 1) * 64
    rounded = torch.empty(rows + _AMX_ROWS, row_bytes, dtype=torch.uint8)
    out = torch.empty(rows, panels * COLUMNS)
    more = rounded.data_ptr(), row_bytes, inputs // run, panels, *widen.describe(matrix)
    launch_runs(
        _product(int(matrix.code), run), x, out, [matrix.data, matrix.scales], starts, *more
    )
    return out


@cache
def _product(code: int, run: int) -> Kernel:
    is_packed = Code(code).bits == 4
    on_amx = amx.IS_USABLE and run == _LONGEST_RUN and code != Code.FP4
    most_rows = TILE_ROWS - is_packed  # Unpacking takes registers.

    @kernel(code, run, parallel=True)
    def multiply(
        rows: int,
        x: int,
        out: int,
        words: int,
        scales: int,
        rounded: int,
        row_bytes: int,
        runs: int,
        panels: int,
        group: int,
        word_bytes: int,
        scale_bytes: int,
    ) -> None:
        for number in prange(rows * runs):
            start = rounded + np.int64(number) // runs * row_bytes
            place = np.int64(number) % runs
            _round(
                code, run, x + 4 * run * number, start + run * place, start + run * runs + 8 * place
            )
        stride = 4 * COLUMNS * panels
        height = even_part(rows, max(32, _BLOCK_BYTES // row_bytes))
        for first in range(0, rows, height):
            count = min(height, rows - first)
            a = rounded + first * row_bytes
            for panel in prange(panels):
                at = np.int64(panel)
                b = words + at * word_bytes, scales + at * scale_bytes, group // run, runs
                c = out + first * stride + 4 * COLUMNS * at
                if on_amx and count > 2 * most_rows:
                    _on_amx(is_packed, (a, row_bytes, count), b, (c, stride), word_bytes)
                    continue
                # One tile fetches a little ahead. Several share the fetching of the next panel.
                parts = -(-count // most_rows)
                ahead = b[0] + (simd.SPREAD_BYTES if parts == 1 else word_bytes)
                for part in range(parts):
                    row = count * part // parts
                    end = count * (part + 1) // parts
                    fetch = ahead + word_bytes * part // parts, -(-4 * COLUMNS // parts)
                    some = (a + row * row_bytes, row_bytes, end - row)
                    sums = (c + row * stride, stride)
                    _tile(code, run, some, b, sums, fetch)

    return multiply


@inline
def _on_amx(
    is_packed: bool,
    rows: tuple[int, int, int],
    panel: tuple[int, int, int, int],
    sums: tuple[int, int],
    word_bytes: int,
) -> None:
    """As `_tile`, to the bit, for many rows. AMX sums one run while the last one's are scaled."""
    (a, a_stride, count) = rows
    (words, scales, group, runs) = panel
    (c, stride) = sums
    unpacked = address(registers(_UNPACKED_ROOM))
    dots = address(registers(_SUMS_ROOM))
    totals = dots + 2 * _RUN_BYTES
    fetched = words + word_bytes
    lines = -(-word_bytes // (64 * runs * -(-count // _AMX_ROWS)))
    tiles.configure(_AMX_ROWS)
    for begin in range(0, runs, _UNPACKED_RUNS):
        end = min(runs, begin + _UNPACKED_RUNS)
        b = unpacked - begin * _RUN_BYTES if is_packed else words
        for line in range(8 * begin, 8 * end * is_packed):
            _unpack(words + 4 * COLUMNS * line, b + 8 * COLUMNS * line)
        for row in range(0, count, _AMX_ROWS):
            x = a + row * a_stride
            height = min(_AMX_ROWS, count - row)
            for n in range(height):
                out = pointer(c + (row + n) * stride)
                kept = pointer(totals + 4 * COLUMNS * n)
                for i in range(COLUMNS):
                    kept[i] = out[i] if begin else 0
            for run in range(begin, end + 1):
                if run < end:
                    tiles.dot_bytes((x + 64 * run, a_stride), b + run * _RUN_BYTES)
                    for _ in range(lines):
                        tiles.prefetch(fetched)
                        fetched += 64
                if run > begin:
                    pairs = x + 64 * runs + 8 * (run - 1), a_stride, height
                    _settle(
                        dots + (~run & 1) * _RUN_BYTES, pairs, (scales, (run - 1) // group), totals
                    )
                tiles.store_dots(dots + (run & 1) * _RUN_BYTES)
            for n in range(height):
                out = pointer(c + (row + n) * stride)
                kept = pointer(totals + 4 * COLUMNS * n)
                for i in range(COLUMNS):
                    out[i] = kept[i]
    tiles.release()


@intrinsic
def _unpack(_: Any, source: Any, target: Any) -> Any:
    """Make a line of 4-bit words into two lines of bytes."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        for half, part in itertools.product(range(2), range(4)):
            codes = _codes(b, Code.INT4, _at(b, values[0], 64 * part, _INTS), half)
            b.store(codes, _at(b, values[1], 64 * (4 * half + part), _BYTES))

    return types.void(types.int64, types.int64), generate


@intrinsic
def _settle(_: Any, dots: Any, pairs: Any, scales: Any, totals: Any) -> Any:
    """Add a run's sums to some rows' totals. `scales` is a panel's address, and a group."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        first, stride, height = cgutils.unpack_tuple(b, values[1])
        panel, group = cgutils.unpack_tuple(b, values[2])
        columns = _scales(b, Code.INT8, panel, group)
        with cgutils.for_range(b, height) as loop:
            pair = b.add(first, b.mul(loop.index, stride))
            line = b.mul(loop.index, _I64(256))
            of_x = _of_row(b, pair, 0, _F32)
            less = _of_row(b, pair, 4, _I32)
            for part, (scale, zeros) in enumerate(columns):
                dot = b.load(_at(b, b.add(values[0], line), 64 * part, _INTS))
                total = _at(b, b.add(values[3], line), 64 * part, _FLOATS)
                _add_run(b, total, b.add(dot, _taken_off(b, zeros, less)), scale, of_x)

    tuples = (types.UniTuple(types.int64, size) for size in (3, 2))
    return types.void(types.int64, *tuples, types.int64), generate


@intrinsic(prefer_literal=True)
def _round(_: Any, code: Any, run: Any, source: Any, target: Any, pair: Any) -> Any:
    """A run becomes bytes, in the order of the codes, and a pair: its scale and its negated sum."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        count = run.literal_value
        floats = ir.VectorType(_F32, count)
        ints = ir.VectorType(_I32, count)
        x = b.load(b.inttoptr(values[2], floats.as_pointer()), align=4)
        # As an integer, a NaN is larger than any number, so it reaches the scale.
        sizes = b.and_(b.bitcast(x, ints), ints(2**31 - 1))
        top = b.bitcast(emit_call(b, f"vector.reduce.smax.v{count}i32", _I32, sizes), _F32)
        scale = b.fadd(b.fmul(top, _F32(1 / 127)), _F32(1e-30))
        # Adding 1.5 * 2**23 rounds a number and leaves it in the low bits.
        factor = emit_splat(b, b.fdiv(_F32(1), scale), count)
        whole = b.bitcast(simd.emit_fused(b, x, factor, floats(1.5 * 2**23)), ints)
        total = b.trunc(emit_call(b, f"vector.reduce.add.v{count}i32", _I32, whole), ir.IntType(16))
        if Code(code.literal_value).bits == 4:  # A word's low halves come first.
            order = [n // 8 * 8 + n % 4 * 2 + n % 8 // 4 for n in range(count)]
            whole = b.shuffle_vector(whole, whole, ints(order))
        rounded = b.trunc(whole, ir.VectorType(_I8, count))
        b.store(rounded, _at(b, values[3], 0, rounded.type), align=1)
        b.store(scale, _at(b, values[4], 0, _F32))
        b.store(b.zext(b.neg(total), _I32), _at(b, values[4], 4, _I32))

    return types.void(code, run, types.int64, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def _tile(_: Any, code: Any, run: Any, rows: Any, panel: Any, sums: Any, fetch: Any) -> Any:
    """Multiply up to TILE_ROWS rows by a whole panel.

    `rows` is an address, a stride and a count. `panel` is the addresses of its words and scales,
    the runs in a group, and all its runs. `sums` is an address and a stride. `fetch` is an address,
    and how many bytes to fetch for each line of words.
    """

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        (a, stride, count), *rest = (cgutils.unpack_tuple(b, each) for each in values[2:])
        for height in range(1, TILE_ROWS + (Code(code.literal_value).bits == 8)):
            with b.if_then(b.icmp_signed("==", count, _I64(height))):
                starts = [b.add(a, b.mul(stride, _I64(row))) for row in range(height)]
                _emit_tile(b, Code(code.literal_value), run.literal_value, starts, *rest)

    tuples = (types.UniTuple(types.int64, size) for size in (3, 4, 2, 2))
    return types.void(code, run, *tuples), generate


def _emit_tile(b: Any, code: Code, run: int, rows: Any, panel: Any, sums: Any, fetch: Any) -> None:
    (words, scales, group, runs) = panel
    lines = run * code.bits // 32
    cells = list(itertools.product(range(len(rows)), range(4)))
    # The totals stay in the output, which leaves the registers to the dots.
    starts = [b.add(sums[0], b.mul(sums[1], _I64(row))) for row in range(len(rows))]
    totals = {(row, part): _at(b, starts[row], 64 * part, _FLOATS) for row, part in cells}
    dots = {cell: cgutils.alloca_once(b, _INTS) for cell in cells}
    fetched = cgutils.alloca_once_value(b, fetch[0])
    for total in totals.values():
        b.store(_FLOATS(None), total, align=4)
    with cgutils.for_range(b, runs) as outer:
        place = b.add(b.mul(runs, _I64(run)), b.mul(outer.index, _I64(8)))
        pairs = [b.add(row, place) for row in rows]
        number = b.zext(b.udiv(b.trunc(outer.index, _I32), b.trunc(group, _I32)), _I64)
        columns = _scales(b, code, scales, number)
        for row, part in cells:
            less = _of_row(b, pairs[row], 4, _I32)
            b.store(_taken_off(b, columns[part][1], less), dots[row, part])
        with cgutils.for_range(b, _I64(lines)) as inner:
            line = b.add(b.mul(outer.index, _I64(lines)), inner.index)
            at = b.add(words, b.mul(line, _I64(4 * COLUMNS)))
            done = b.load(fetched)
            b.store(b.add(done, fetch[1]), fetched)
            page = simd.across_pages(b, b.and_(done, _I64(-4 * COLUMNS)))
            for part in range(4):
                simd.emit_prefetch(b, b.add(page, _I64(4096 * part)))
            inputs = [b.add(row, b.mul(line, _I64(32 // code.bits))) for row in rows]
            for half in range(8 // code.bits):
                codes = [_codes(b, code, _at(b, at, 64 * part, _INTS), half) for part in range(4)]
                for row, part in cells:
                    four = b.bitcast(_of_row(b, inputs[row], 4 * half, _I32), _BYTES)
                    factors = b.load(dots[row, part]), codes[part], four
                    dot = emit_call(b, "x86.avx512.vpdpbusd.512", _INTS, *factors)
                    b.store(dot, dots[row, part])
        columns = _scales(b, code, scales, number)
        of_x = [_of_row(b, pair, 0, _F32) for pair in pairs]
        for row, part in cells:
            _add_run(b, totals[row, part], b.load(dots[row, part]), columns[part][0], of_x[row])


def _scales(b: Any, code: Code, panel: Any, group: Any) -> list[tuple[Any, Any]]:
    """A group's scales and zero points, for each 16 columns."""
    size = 32 if code is Code.FP4 else 64
    found = []
    for part in range(4):
        at = b.add(panel, b.add(b.mul(group, _I64(4 * size)), _I64(part * size)))
        simd.emit_prefetch(b, b.add(at, _I64(2048)))
        scales, zeros = widen.emit_scales(b, code, 16, at)
        found.append((scales, zeros) if zeros else (b.fmul(scales, _FLOATS(0.5)), _INTS(_FP4_ZERO)))
    return found


def _taken_off(b: Any, zeros: Any, negated_sum: Any) -> Any:
    shorts = (b.bitcast(each, ir.VectorType(ir.IntType(16), 32)) for each in (zeros, negated_sum))
    return emit_call(b, "x86.avx512.pmaddw.d.512", _INTS, *shorts)


def _add_run(b: Any, total: Any, dot: Any, of_weights: Any, of_x: Any) -> None:
    factors = b.sitofp(dot, _FLOATS), b.fmul(of_weights, of_x)
    b.store(simd.emit_fused(b, *factors, b.load(total, align=4)), total, align=4)


def _of_row(b: Any, address: Any, offset: int, kind: Any) -> Any:
    return emit_splat(b, b.load(_at(b, address, offset, kind)), 16)


def _codes(b: Any, code: Code, pointer: Any, half: int) -> Any:
    word = b.load(pointer, align=4)
    if code.bits == 4:
        word = b.and_(b.lshr(word, _INTS(4 * half)), _INTS(0x0F0F0F0F))
    word = b.bitcast(word, _BYTES)
    if code is Code.FP4:
        return emit_call(b, "x86.avx512.pshuf.b.512", _BYTES, _BYTES(4 * _FP4_BYTES), word)
    return word


def _at(b: Any, address: Any, offset: int, kind: Any) -> Any:
    return b.inttoptr(b.add(address, _I64(offset)), kind.as_pointer())
