"""The product of some rows with one block of the KV cache.

It is the only part of attention that is compiled for a model's shapes. It is small, and the rest,
which takes far longer to compile, calls it by its address.
"""

import math
from functools import cache

from workers.kernels.cpu import native, simd
from workers.kernels.cpu.jit import inline, kernel
from workers.kernels.cpu.simd import FLOAT32, TILE_COLUMNS

Pair = tuple[int, int]

_FEW_ROWS = 12  # For more, it pays to widen the block to float32 first.


@cache
def compile_for(format_: int, width: int) -> int:
    """The address to give `multiply`, for [depth, width] blocks in this format."""
    size = simd.ELEMENT_BYTES[format_]
    is_narrow = size < 4
    line = math.gcd(width, TILE_COLUMNS)

    @kernel(format_, width)
    def block_product(
        a: Pair, block: int, c: Pair, shape: Pair, add: int, fetch: Pair, room: int
    ) -> None:
        if is_narrow and shape[0] > _FEW_ROWS:
            for i in range(0, shape[1] * width, line):
                simd.widen(format_, line, block + size * i, room + 4 * i)
            simd.multiply(FLOAT32, width, a, room, c, shape, add > 0, fetch, 1, False)
        else:
            simd.multiply(format_, width, a, block, c, shape, add > 0, fetch, 4, False)

    pair = 0, 0
    return native.address_of(block_product, (pair, 0, pair, pair, 0, pair, 0))


@inline
def multiply(
    product: int, a: Pair, block: int, c: Pair, shape: Pair, add: bool, fetch: Pair, room: int
) -> None:
    """As `simd.multiply`. `room` is the address of space for the block in float32."""
    operands = a[0], a[1], block, c[0], c[1], shape[0], shape[1], int(add), fetch[0], fetch[1], room
    native.call_with(product, operands)
