"""Calls a list of compiled kernels from compiled code, with no Python between them.

Weights push Python out of the CPU's caches, so each call from it costs about as much as a small
kernel, and meanwhile the other threads fall asleep. This file relies on how Numba passes arguments,
so Numba's version is pinned.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workers.kernels.cpu.jit import Array, kernel
from workers.kernels.cpu.threads import CORE_WORDS, fit_threads

# On x86-64 and Arm, integers and floats travel apart, and a function ignores any that are spare.
_WORDS = 94
_FLOATS = 4
_WORD = ir.IntType(64)
_affinity = types.ExternalFunction("sched_getaffinity", types.int32(*[types.intp] * 3))
_addresses: dict[tuple[object, ...], int] = {}  # by a kernel and the kinds of its arguments


def address_of(function: Any, arguments: Sequence[Any]) -> int:
    """Of a kernel, compiled for arguments like these."""
    key = (function, *map(_kind, arguments))
    if key not in _addresses:
        _addresses[key] = _compiled_address(function, arguments)
    return _addresses[key]


def _kind(value: Any) -> object:
    """All that decides Numba's type for a value. Numba takes ten times as long to find that."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    return tuple(map(_kind, value)) if isinstance(value, tuple) else type(value)


def _compiled_address(function: Any, arguments: Sequence[Any]) -> int:
    signature = tuple(map(function.typeof_pyval, arguments))
    if signature not in function.overloads:
        function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.mangled_name))


def encode(function: Any, arguments: Sequence[Any]) -> Array:
    """One call as the function's address, its integers and its floats. It keeps no array alive."""
    words_and_floats = np.zeros(1 + _WORDS + _FLOATS, np.int64)
    words = [address_of(function, arguments)]
    floats: list[float] = []
    for value in arguments:
        if isinstance(value, np.ndarray):  # Zeros say that nothing counts references to it.
            words += [0, 0, value.size, value.itemsize, value.ctypes.data]
            words += [*value.shape, *value.strides]
        else:
            (floats if isinstance(value, float) else words).append(value)
    words_and_floats[: 1 + _WORDS][: len(words)] = words
    words_and_floats[1 + _WORDS :].view(np.float64)[: len(floats)] = floats
    return words_and_floats


def join(calls: Sequence[Array]) -> Callable[[], None]:
    every = np.array(calls)
    pid = os.getpid()
    # No request should wait for this to compile.
    _run(every[:0], pid, np.zeros(CORE_WORDS, np.int64))

    def run() -> None:
        cores = np.zeros(CORE_WORDS, np.int64)
        done = _run(every, pid, cores)
        while done < len(every):
            fit_threads()
            done += _run(every[done:], pid, cores)

    return run


@kernel()
def _run(calls: Array, pid: int, cores: Array) -> int:
    """Returns how many it made. It stops if the rank's cores are not `cores`, and updates that.

    Two threads on one core would each spin through a time slice at every kernel's end.
    """
    now = np.zeros_like(cores)
    for row in range(len(calls)):
        _affinity(pid, now.nbytes, now.ctypes.data)
        for word in range(len(now)):
            if now[word] != cores[word]:
                for each in range(len(now)):
                    cores[each] = now[each]
                return row
        if call(calls[row].ctypes.data):
            raise RuntimeError("a kernel failed")
    return len(calls)


@intrinsic
def call(_: Any, address: Any) -> Any:
    """Make the call that `encode` wrote at an address. Returns whether it failed."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        start = b.inttoptr(values[0], _WORD.as_pointer())
        target, *words = (b.load(b.gep(start, [_WORD(n)])) for n in range(1 + _WORDS + _FLOATS))
        floats = [b.bitcast(each, ir.DoubleType()) for each in words[_WORDS:]]
        return _emit_call(b, target, [*words[:_WORDS], *floats])

    return types.boolean(address), generate


@intrinsic
def call_with(_: Any, address: Any, integers: Any) -> Any:
    """Call the kernel at an address. A tuple among its parameters takes one integer an item."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return _emit_call(b, values[0], cgutils.unpack_tuple(b, values[1]))

    return types.boolean(types.int64, types.UniTuple(types.int64, len(integers))), generate


def _emit_call(b: Any, target: Any, arguments: list[Any]) -> Any:
    with b.goto_entry_block():  # Every kernel first takes places for a result and an exception.
        places = [b.alloca(_WORD), b.alloca(_WORD)]
    arguments = [*places, *arguments]
    kind = ir.FunctionType(ir.IntType(32), [each.type for each in arguments])
    status = b.call(b.inttoptr(target, kind.as_pointer()), arguments)
    return b.icmp_signed(">", status, status.type(0))
