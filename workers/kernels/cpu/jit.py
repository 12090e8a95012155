"""How the CPU kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from workers import compile_cache

Array = np.ndarray[Any, Any]
Kernel = Callable[..., Any]

# Numba notices an edit only in a kernel's own file, and ours inline code from their neighbours.
_HERE = Path(__file__).parent
_CONSTANTS = _HERE.parent / "__init__.py", _HERE.parent / "lora" / "__init__.py"
_FILES = [*_CONSTANTS, *sorted(_HERE.rglob("*.py"))]
SOURCES = hashlib.sha256(b"".join(p.read_bytes() for p in _FILES)).hexdigest()[:16]
_FOLDERS = numba.config.CACHE_DIR, _HERE / "__pycache__", os.path.expanduser("~/.cache/disagg")
_CACHE = compile_cache.choose(*_FOLDERS) / SOURCES
numba.config.CACHE_DIR = str(_CACHE)

# Sums may be reordered, so that they vectorize. Infinities and NaNs keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def kernel(*constants: object, parallel: bool = False) -> Callable[[Kernel], Kernel]:
    """Compile a function on first use. A closure names the `constants` that it was made for.

    It must close over no other kernel: Numba would then find it in no other process's cache.
    """

    def compile_(function: Kernel) -> Kernel:
        # Symbols and cache files go by name, so each specialization needs its own.
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        threads = numba.core.cpu.ParallelOptions({"prange": True}) if parallel else False
        options = {"cache": True, "nogil": True, "no_cfunc_wrapper": True, "parallel": threads}
        compiled = numba.njit(function, **options | _OPTIONS)
        locked = compile_cache.one_process_at_a_time(_CACHE, function.__qualname__)
        compiled.compile = locked(compiled.compile)
        return compiled

    return compile_


@inline
def even_part(total: int, most: int) -> int:
    """The size of the fewest parts, of at most `most`, that are about equal."""
    return -(-total // -(-total // most)) if total else 1


@inline
def array_address(array: Array) -> int:
    return int(np.int64(array.ctypes.data))
