"""Compiles the host's few loops over a whole batch, with Numba. They run on any device's worker."""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from workers import compile_cache

_FOLDERS = (
    os.environ.get("NUMBA_CACHE_DIR"),
    Path(__file__).parent / "__pycache__",
    os.path.expanduser("~/.cache/disagg"),
)

# For a function that only `compiled` ones call. It becomes part of their code.
inner = numba.njit(no_cpython_wrapper=True)


def compiled(function: Callable[..., Any], nogil: bool = False) -> Callable[..., Any]:
    """Compile it on first use, and cache that. It may call only functions of its own file."""
    # Each version of the file has a folder, since Numba fails on an entry whose classes are gone.
    version = hashlib.sha256(Path(inspect.getfile(function)).read_bytes()).hexdigest()[:16]
    # Numba reads this setting as it wraps a function, and the CPU kernels have their own folder.
    usual_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(compile_cache.choose(*_FOLDERS) / version)
    try:
        return numba.njit(function, cache=True, nogil=nogil)
    finally:
        numba.config.CACHE_DIR = usual_folder


def compiled_without_gil(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work on a thread of its own, which must not hold the engine up."""
    return compiled(function, nogil=True)
