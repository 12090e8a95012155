"""The vector code under the CPU kernels, written once as LLVM IR.

LLVM lowers its wide vectors to AVX-512, AVX2 or NEON. Only the tile's width, and the use of the
bfloat16 dot product, depend on the CPU. Memory is named by address, and its contents by a
constant format, because Numba has no 16-bit floats.
"""

import math
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

FEATURES = (numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
HAS_PAIR_DOT = "+avx512bf16" in FEATURES

# A tile's sums fill three quarters of the vector registers.
TILE_ROWS = 6
TILE_COLUMNS = 64 if "+avx512f" in FEATURES else 16

# In PAIRS, an element is two bfloat16 that are neighbours along the summed axis.
FLOAT32, BFLOAT16, FLOAT16, PAIRS = range(4)
FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
ELEMENT_BYTES = (4, 2, 2, 4)

# The CPU's own prefetcher tracks each 4 KiB separately, so 8 at once come far faster than one.
SPREAD_BYTES = 1 << 15

_LINE_BYTES = 64
_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_ELEMENTS = (_F32, _I16, ir.HalfType(), _I32)


class BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


@intrinsic(prefer_literal=True)
def multiply(
    _: Any,
    format_: Any,
    width: Any,
    a: Any,
    b: Any,
    c: Any,
    shape: Any,
    add: Any,
    fetch: Any,
    lines: Any,
    spread: Any,
) -> Any:
    """Compute `C = A @ B`, or `C += A @ B` if `add`, with each sum taken in order.

    `shape` is (rows, depth), neither zero. A [rows, depth] and C [rows, width] are float32, each
    given as (address, bytes per row); with PAIRS, A is in pairs too. B is the address of a
    contiguous [depth, width] in `format_`. The memory at `fetch`, an (address, bytes), is read into
    the cache meanwhile, at an even pace: a constant number of `lines` for each step of a tile.
    With `spread`, each aligned SPREAD_BYTES are fetched a line from each of their pages in turn.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        constants = (each.literal_value for each in (format_, width, lines, spread))
        _Product(builder, *constants, *values[2:-2]).all_tiles()

    pair = types.UniTuple(types.int64, 2)
    operands = pair, types.int64, pair, pair, types.boolean, pair
    return types.void(format_, width, *operands, lines, spread), generate


class _Product:
    """Emits the loops of `multiply`."""

    def __init__(
        self, builder: Any, format_: int, width: int, lines: int, spread: bool, *operands: Any
    ) -> None:
        a, self.b, c, shape, self.add, fetch = operands
        self.ir, self.format, self.width, self.spread = builder, format_, width, spread
        self.a, self.a_stride = cgutils.unpack_tuple(builder, a)
        self.c, self.c_stride = cgutils.unpack_tuple(builder, c)
        self.rows, self.depth = cgutils.unpack_tuple(builder, shape)
        self.columns = math.gcd(width, TILE_COLUMNS)
        self.floats = ir.VectorType(_F32, self.columns)
        self.prefetches = min(lines, -(-self.columns * ELEMENT_BYTES[format_] // _LINE_BYTES))
        address, size = cgutils.unpack_tuple(builder, fetch)
        tiles = builder.sdiv(builder.add(self.rows, _I64(TILE_ROWS - 1)), _I64(TILE_ROWS))
        steps = builder.mul(self.depth, _I64(self.prefetches * width // self.columns))
        count = builder.mul(tiles, steps)
        self.pace = builder.sdiv(builder.add(size, builder.sub(count, _I64(1))), count)
        self.fetched = cgutils.alloca_once_value(builder, address)

    def all_tiles(self) -> None:
        b = self.ir
        with (
            cgutils.for_range_slice(b, _I64(0), self.rows, _I64(TILE_ROWS)) as (row, _),
            cgutils.for_range_slice(b, _I64(0), _I64(self.width), _I64(self.columns)) as (col, _),
        ):
            left = b.sub(self.rows, row)
            for height in range(1, TILE_ROWS + 1):
                test = ">=" if height == TILE_ROWS else "=="
                with b.if_then(b.icmp_signed(test, left, _I64(height))):
                    self._tile([b.add(row, _I64(i)) for i in range(height)], col)

    def _tile(self, rows: list[Any], column: Any) -> None:
        b, size = self.ir, ELEMENT_BYTES[self.format]
        inputs = [b.add(self.a, b.mul(row, self.a_stride)) for row in rows]
        corner = b.add(self.c, b.mul(column, _I64(4)))
        outputs = [self._at(b.add(corner, b.mul(row, self.c_stride)), self.floats) for row in rows]
        sums = [cgutils.alloca_once_value(b, self.floats(None)) for _ in rows]
        with b.if_then(self.add):
            for total, output in zip(sums, outputs, strict=True):
                b.store(b.load(output, align=4), total)
        with cgutils.for_range(b, self.depth) as loop:
            index = b.add(b.mul(loop.index, _I64(self.width)), column)
            address = b.add(self.b, b.mul(index, _I64(size)))
            for _ in range(self.prefetches):
                at = b.load(self.fetched)
                self._prefetch(self._across_pages(at) if self.spread else at)
                b.store(b.add(b.load(self.fetched), self.pace), self.fetched)
            weights = _load(b, self.format, self.columns, address)
            for total, start in zip(sums, inputs, strict=True):
                x = self._splat(b.add(start, b.mul(loop.index, _I64(4))), weights.type)
                b.store(self._multiply_add(x, weights, b.load(total)), total)
        for total, output in zip(sums, outputs, strict=True):
            b.store(b.load(total), output, align=4)

    def _at(self, address: Any, kind: Any) -> Any:
        return self.ir.inttoptr(address, kind.as_pointer())

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def _prefetch(self, address: Any) -> None:
        read, keep, data = _I32(0), _I32(2), _I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), self._at(address, _I32), read, keep, data)

    def _across_pages(self, address: Any) -> Any:
        """Of a line's number, the low three bits choose the page, and the rest the line in it."""
        b = self.ir
        page = b.shl(b.and_(address, _I64(7 << 6)), _I64(6))
        line = b.and_(b.lshr(address, _I64(3)), _I64(63 << 6))
        return b.or_(b.and_(address, _I64(-SPREAD_BYTES)), b.or_(page, line))

    def _splat(self, address: Any, kind: Any) -> Any:
        b = self.ir
        first = b.insert_element(kind(None), b.load(self._at(address, kind.element)), _I32(0))
        return b.shuffle_vector(first, first, ir.VectorType(_I32, self.columns)(None))

    def _multiply_add(self, x: Any, weights: Any, total: Any) -> Any:
        if self.format != PAIRS:
            return self._call(f"llvm.fmuladd.v{self.columns}f32", self.floats, x, weights, total)
        # This instruction exists at one width only, so split the tile's row by hand.
        b, halves = self.ir, ir.VectorType(BFloat(), 32)
        parts = []
        for start in range(0, self.columns, 16):
            part, *pairs = (self._lanes(v, v, start, 16) for v in (total, x, weights))
            factors = (b.bitcast(v, halves) for v in pairs)
            parts.append(self._call("llvm.x86.avx512bf16.dpbf16ps.512", part.type, part, *factors))
        while len(parts) > 1:
            joined = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._lanes(low, high, 0, 2 * low.type.count) for low, high in joined]
        return parts[0]

    def _lanes(self, low: Any, high: Any, start: int, count: int) -> Any:
        lanes = ir.VectorType(_I32, count)(list(range(start, start + count)))
        return self.ir.shuffle_vector(low, high, lanes)


def _load(b: Any, format_: int, count: int, address: Any) -> Any:
    """A vector of float32, or of pairs."""
    words, floats = ir.VectorType(_I32, count), ir.VectorType(_F32, count)
    raw = b.load(
        b.inttoptr(address, ir.VectorType(_ELEMENTS[format_], count).as_pointer()), align=2
    )
    if format_ == BFLOAT16:
        return b.bitcast(b.shl(b.zext(raw, words), words([16] * count)), floats)
    return b.fpext(raw, floats) if format_ == FLOAT16 else raw


@intrinsic(prefer_literal=True)
def widen(_: Any, format_: Any, source: Any, target: Any) -> Any:
    """Copy TILE_COLUMNS elements in `format_` from one address to another, as float32."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        line = _load(b, format_.literal_value, TILE_COLUMNS, values[1])
        b.store(line, b.inttoptr(values[2], line.type.as_pointer()), align=4)

    return types.void(format_, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def store(_: Any, format_: Any, address: Any, index: Any, value: Any) -> Any:
    """Round a float32 to the nearest in `format_`, and write it as element `index` at `address`."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> None:
        _, base, offset, number = values
        element = _ELEMENTS[format_.literal_value]
        if format_.literal_value == BFLOAT16:
            bits = b.bitcast(number, _I32)
            to_even = b.add(b.and_(b.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
            number = b.trunc(b.lshr(b.add(bits, to_even), _I32(16)), _I16)
        elif format_.literal_value == FLOAT16:
            number = b.fptrunc(number, element)
        b.store(number, b.gep(b.inttoptr(base, element.as_pointer()), [offset]))

    return types.void(format_, types.int64, types.int64, types.float32), generate


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The greater of two float32, in a form that a loop can vectorize."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_F32, [_F32, _F32])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.maxnum.f32")
        return b.call(function, values, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """e**x to about one part in 10**7, with x clamped to [-87, 87]. libm's would not vectorize."""

    return types.float32(types.float32), lambda context, b, signature, x: emit_exp(b, x[0])


def emit_exp(b: Any, value: Any) -> Any:
    """`exp` of a float32, or of a vector of them."""
    real = value.type
    whole = _I32 if real == _F32 else ir.VectorType(_I32, real.count)
    name = "llvm.fmuladd." + ("f32" if real == _F32 else f"v{real.count}f32")
    fused = cgutils.get_or_insert_function(b.module, ir.FunctionType(real, [real] * 3), name)
    value = b.select(b.fcmp_ordered("<", value, real(-87)), real(-87), value)
    value = b.select(b.fcmp_ordered(">", value, real(87)), real(87), value)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n and leaves it in the low bits.
    magic, coarse = real(1.5 * 2**23), 355 / 512
    shifted = b.call(fused, [value, real(1 / math.log(2)), magic])
    n = b.fsub(shifted, magic)
    r = b.call(fused, [n, real(coarse - math.log(2)), b.call(fused, [n, real(-coarse), value])])
    series = real(1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = b.call(fused, [series, r, real(1 / math.factorial(power))])
    exponent = b.shl(b.add(b.bitcast(shifted, whole), whole(127)), whole(23))
    return b.fmul(series, b.bitcast(exponent, real))


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An address, as a pointer to float32."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.inttoptr(values[0], _F32.as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def address(_: Any, pointer: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.ptrtoint(values[0], _I64)

    return types.int64(pointer), generate


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """Room on the stack for a constant number of float32. A few can stay in registers."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        with b.goto_entry_block():
            room = b.alloca(ir.ArrayType(_F32, count.literal_value))
        room.align = _LINE_BYTES
        return b.bitcast(room, _F32.as_pointer())

    return types.CPointer(types.float32)(count), generate
