"""The back end that the user has asked for on a GPU. Reading it needs no Triton."""

import os
from typing import Final

SYMMETRIC_MEMORY: Final = "symm_mem"


def pinned_backend() -> str:
    return os.environ.get("DISAGG_CUDA_KERNELS", "")
