"""Makes the imports at a server's start quicker. They are most of the time that it takes."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Imports leave little garbage, yet collecting it would take a quarter of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def leave_out_transformers_layers() -> None:
    """For a process that reads configs and tokenizers, and never builds a model of transformers'.

    A config's class imports the table of activations only to check a name, which our families do
    too. That table brings in sympy and torch's distributed tensors. With an empty one, as where
    torch is not installed, the check is skipped.
    """
    activations = ModuleType("transformers.activations")
    vars(activations)["ACT2FN"] = {}
    sys.modules.setdefault(activations.__name__, activations)
