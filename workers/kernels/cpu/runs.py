"""Launches a product once, or for each matrix of a stack with that matrix's run of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from workers.kernels.cpu import native
from workers.kernels.cpu.jit import Array, Kernel, kernel
from workers.kernels.cpu.tape import launch


@dataclass(frozen=True, slots=True)
class Runs:
    starts: Tensor  # [matrix + 1] the first row of each matrix's run
    numbers: Tensor  # [row] each row's matrix


def launch_runs(
    product: Kernel,
    x: Tensor,
    out: Tensor,
    weights: Sequence[Tensor],
    starts: Tensor | None,
    *more: int,
) -> None:
    """`product` takes the number of rows, the addresses of the tensors, and then `more`.

    With `starts`, the weights are stacks. Runs go in order, so a product may write past the end
    of its own.
    """
    tensors = x, out, *weights
    arguments = len(x), *(each.data_ptr() for each in tensors), *more
    if starts is None:
        return launch(product, *arguments)
    strides = np.array([each.stride(0) * each.itemsize for each in tensors])
    # As a Python call, this keeps its arrays alive on a tape.
    launch(partial(_each_run, native.encode(product, arguments), starts.numpy(), strides))


@kernel()
def _each_run(first: Array, starts: Array, strides: Array) -> None:
    call = first.copy()
    for run in range(len(starts) - 1):
        call[1] = starts[run + 1] - starts[run]
        for place, stride in enumerate(strides):
            call[2 + place] = first[2 + place] + stride * (starts[run] if place < 2 else run)
        if call[1] and native.call(call.ctypes.data):
            raise RuntimeError("a kernel failed")
