"""On a server's PYTHONPATH, this makes Ray count one GPU, and its processes simulate that."""

import importlib.metadata
import sys

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    import pytest

    from tests.gpu.simulated import Machine

    Machine(pytest.MonkeyPatch()).use_fast_kernels()
elif "serve" in sys.orig_argv:
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: version(name).removesuffix("+cpu")
