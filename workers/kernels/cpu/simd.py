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

_FEATURES = (numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
HAS_PAIR_DOT = "+avx512bf16" in _FEATURES

# A tile's sums fill three quarters of the vector registers.
TILE_ROWS = 6
TILE_COLUMNS = 64 if "+avx512f" in _FEATURES else 16

# In PAIRS, an element is two bfloat16 that are neighbours along the summed axis.
FLOAT32, BFLOAT16, FLOAT16, PAIRS = range(4)
FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
ELEMENT_BYTES = (4, 2, 2, 4)

_LINE_BYTES = 64
_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_ELEMENTS = (_F32, _I16, ir.HalfType(), _I32)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


@intrinsic(prefer_literal=True)
def multiply(
    _: Any, format_: Any, width: Any, a: Any, b: Any, c: Any, shape: Any, add: Any, ahead: Any
) -> Any:
    """Compute `C = A @ B`, or `C += A @ B` if `add`, with each sum taken in order.

    `shape` is (rows, depth). A [rows, depth] and C [rows, width] are float32, each given as
    (address, bytes per row); with PAIRS, A is in pairs too. B is the address of a contiguous
    [depth, width] in `format_`. The memory `ahead` bytes past B is fetched meanwhile.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emitter = _Product(builder, format_.literal_value, width.literal_value, *values[2:])
        emitter.all_tiles()

    pair = types.UniTuple(types.int64, 2)
    return types.void(
        format_, width, pair, types.int64, pair, pair, types.boolean, types.int64
    ), generate


class _Product:
    """Emits the loops of `multiply`."""

    def __init__(self, builder: Any, format_: int, width: int, *operands: Any) -> None:
        a, self.b, c, shape, self.add, self.ahead = operands
        self.ir, self.format, self.width = builder, format_, width
        self.a, self.a_stride = cgutils.unpack_tuple(builder, a)
        self.c, self.c_stride = cgutils.unpack_tuple(builder, c)
        self.rows, self.depth = cgutils.unpack_tuple(builder, shape)
        self.columns = math.gcd(width, TILE_COLUMNS)
        self.floats = ir.VectorType(_F32, self.columns)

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
            for line in range(0, self.columns * size, _LINE_BYTES):
                self._prefetch(b.add(b.add(address, self.ahead), _I64(line)))
            weights = self._load(address)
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
        read, keep, data = _I32(0), _I32(3), _I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), self._at(address, _I32), read, keep, data)

    def _load(self, address: Any) -> Any:
        b, words = self.ir, ir.VectorType(_I32, self.columns)
        stored = ir.VectorType(_ELEMENTS[self.format], self.columns)
        raw = b.load(self._at(address, stored), align=2)
        if self.format == BFLOAT16:
            return b.bitcast(b.shl(b.zext(raw, words), words([16] * self.columns)), self.floats)
        return b.fpext(raw, self.floats) if self.format == FLOAT16 else raw

    def _splat(self, address: Any, kind: Any) -> Any:
        b = self.ir
        first = b.insert_element(kind(None), b.load(self._at(address, kind.element)), _I32(0))
        return b.shuffle_vector(first, first, ir.VectorType(_I32, self.columns)(None))

    def _multiply_add(self, x: Any, weights: Any, total: Any) -> Any:
        if self.format != PAIRS:
            return self._call(f"llvm.fmuladd.v{self.columns}f32", self.floats, x, weights, total)
        # This instruction exists at one width only, so split the tile's row by hand.
        b, halves = self.ir, ir.VectorType(_BFloat(), 32)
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

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        def multiply_add(*operands: Any) -> Any:
            kind = ir.FunctionType(_F32, [_F32] * 3)
            function = cgutils.get_or_insert_function(b.module, kind, "llvm.fmuladd.f32")
            return b.call(function, operands)

        (value,) = values
        value = b.select(b.fcmp_ordered("<", value, _F32(-87)), _F32(-87), value)
        value = b.select(b.fcmp_ordered(">", value, _F32(87)), _F32(87), value)
        # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n and leaves it in the low bits.
        magic = _F32(1.5 * 2**23)
        shifted = multiply_add(value, _F32(1 / math.log(2)), magic)
        n = b.fsub(shifted, magic)
        coarse = 355 / 512
        r = multiply_add(n, _F32(coarse - math.log(2)), multiply_add(n, _F32(-coarse), value))
        series = _F32(1 / math.factorial(6))
        for power in range(5, -1, -1):
            series = multiply_add(series, r, _F32(1 / math.factorial(power)))
        exponent = b.shl(b.add(b.bitcast(shifted, _I32), _I32(127)), _I32(23))
        return b.fmul(series, b.bitcast(exponent, _F32))

    return types.float32(types.float32), generate


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An address, as a pointer to float32."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.inttoptr(values[0], _F32.as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """Room for a constant number of float32 that nothing aliases, so they can stay in registers."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(b, ir.ArrayType(_F32, count.literal_value))
        room.align = _LINE_BYTES
        return b.bitcast(room, _F32.as_pointer())

    return types.CPointer(types.float32)(count), generate
