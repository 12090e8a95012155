"""A mixture of experts, one expert at a time."""

import torch
from torch import Tensor

from workers.kernels import Matrix
from workers.kernels.cpu.elementwise import activate
from workers.kernels.cpu.matmul import linear
from workers.kernels.cpu.tape import launch
from workers.models.architecture import Activation


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix) -> Tensor:
    out = torch.zeros_like(x)
    launch(_mix, x, weights, chosen, up, down, out)
    return out


def _mix(x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix, out: Tensor) -> None:
    for number in chosen.unique().tolist():
        if 0 <= number < len(up.data):
            rows, places = (chosen == number).nonzero(as_tuple=True)
            inner = linear(x[rows], Matrix(up.data[number], up.outputs, None))
            activated = activate(inner, Activation.GATED_SILU)
            result = linear(activated, Matrix(down.data[number], down.outputs, None))
            out.index_add_(0, rows, result * weights[rows, places, None])
