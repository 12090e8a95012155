"""Kernels for AMX, the matrix unit of Intel's server CPUs, for a model in bfloat16.

Decode takes this path as prefill does, so that a row's bits depend on no other row.
"""

import ctypes

from workers.kernels.cpu import simd

_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18
_EXISTS = simd.HAS_PAIR_DOT and "+amx-bf16" in simd.FEATURES
# Linux lets a process use the tiles only once it has asked.
IS_USABLE = _EXISTS and not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)

SIDE = 32  # A tile's line holds this many inputs, and a panel this many outputs.
