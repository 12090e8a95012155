"""Multiplies many rounded rows by a panel on AMX, with the same bits as `tile` gives."""

import itertools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workers.kernels.cpu.amx import tiles
from workers.kernels.cpu.integer import instructions as x86
from workers.kernels.cpu.integer.instructions import (
    BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LINE_BYTES,
    PARTS,
    VECTOR_BYTES,
    broadcast,
    pointer_to,
)
from workers.kernels.cpu.integer.rounding import PAIR_BYTES, SCALE_OFFSET, SUM_OFFSET
from workers.kernels.cpu.jit import inline
from workers.kernels.cpu.simd import TILE_COLUMNS, address, pointer, registers
from workers.quantization import Code

RUN = 64  # the inputs that one instruction sums
ROWS = 16
_RUN_BYTES = RUN * TILE_COLUMNS  # of a panel's codes as bytes, and so too of ROWS rows' sums
_UNPACKED_RUNS = 64
_UNPACKED_ROOM = _UNPACKED_RUNS * _RUN_BYTES // 4
_SUMS_ROOM = 3 * _RUN_BYTES // 4


@inline
def multiply(
    is_packed: bool,
    rows: tuple[int, int, int],
    panel: tuple[int, int, int, int],
    sums: tuple[int, int],
    word_bytes: int,
) -> None:
    """It takes `multiply_tile`'s operands. AMX sums one run while the last one's are scaled."""
    a, a_stride, count = rows
    words, scales, group, runs = panel
    c, stride = sums
    unpacked = address(registers(_UNPACKED_ROOM))
    dots = address(registers(_SUMS_ROOM))
    totals = dots + 2 * _RUN_BYTES
    fetched = words + word_bytes
    lines = -(-word_bytes // (64 * runs * -(-count // ROWS)))
    tiles.configure(ROWS)
    for begin in range(0, runs, _UNPACKED_RUNS):
        end = min(runs, begin + _UNPACKED_RUNS)
        b = unpacked - begin * _RUN_BYTES if is_packed else words
        for line in range(8 * begin, 8 * end * is_packed):
            _unpack(words + LINE_BYTES * line, b + 2 * LINE_BYTES * line)
        for row in range(0, count, ROWS):
            x = a + row * a_stride
            height = min(ROWS, count - row)
            for n in range(height):
                out = pointer(c + (row + n) * stride)
                kept = pointer(totals + LINE_BYTES * n)
                for i in range(TILE_COLUMNS):
                    kept[i] = out[i] if begin else 0
            for run in range(begin, end + 1):
                if run < end:
                    tiles.dot_bytes((x + RUN * run, a_stride), b + run * _RUN_BYTES)
                    for _ in range(lines):
                        tiles.prefetch(fetched)
                        fetched += 64
                if run > begin:
                    pairs = x + RUN * runs + PAIR_BYTES * (run - 1), a_stride, height
                    last_dots = dots + (~run & 1) * _RUN_BYTES
                    _settle(last_dots, pairs, (scales, (run - 1) // group), totals)
                tiles.store_dots(dots + (run & 1) * _RUN_BYTES)
            for n in range(height):
                out = pointer(c + (row + n) * stride)
                kept = pointer(totals + LINE_BYTES * n)
                for i in range(TILE_COLUMNS):
                    out[i] = kept[i]
    tiles.release()


@intrinsic
def _unpack(_: Any, source: Any, target: Any) -> Any:
    """Make a line of 4-bit words into two lines of bytes."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        for half, part in itertools.product(range(2), range(PARTS)):
            words = pointer_to(b, values[0], VECTOR_BYTES * part, INTS)
            codes = x86.load_codes(b, Code.INT4, words, half)
            b.store(codes, pointer_to(b, values[1], LINE_BYTES * half + VECTOR_BYTES * part, BYTES))

    return types.void(types.int64, types.int64), generate


@intrinsic
def _settle(_: Any, dots: Any, pairs: Any, scales: Any, totals: Any) -> Any:
    """Add a run's sums to some rows' totals. `scales` is a panel's address, and a group."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        first, stride, height = cgutils.unpack_tuple(b, values[1])
        panel, group = cgutils.unpack_tuple(b, values[2])
        columns = x86.load_scales(b, Code.INT8, panel, group)
        with cgutils.for_range(b, height) as loop:
            pair = b.add(first, b.mul(loop.index, stride))
            line = b.mul(loop.index, I64(LINE_BYTES))
            input_scale = broadcast(b, pair, SCALE_OFFSET, F32)
            negated_sum = broadcast(b, pair, SUM_OFFSET, I32)
            for part, (scale, zeros) in enumerate(columns):
                dot = b.load(pointer_to(b, b.add(values[0], line), VECTOR_BYTES * part, INTS))
                total = pointer_to(b, b.add(values[3], line), VECTOR_BYTES * part, FLOATS)
                dot = b.add(dot, x86.zero_point_term(b, zeros, negated_sum))
                x86.add_run(b, total, dot, scale, input_scale)

    tuples = (types.UniTuple(types.int64, size) for size in (3, 2))
    return types.void(types.int64, *tuples, types.int64), generate
