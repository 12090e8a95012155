"""The one linear layer. Models ask for a product, and never see how a weight is stored."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from workers.kernels import Kernels, Matrix


@dataclass(frozen=True, slots=True)
class Linear:
    kernels: Kernels
    matrix: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix)

    def rows(self, indices: Tensor) -> Tensor:
        """Look rows of the weight up, as an embedding does."""
        return self.kernels.embed(indices, self.matrix)

    @staticmethod
    def stack(experts: Iterable["Linear"], count: int) -> "Linear":
        """Join experts of one shape as they are read, so that no second copy of all is held."""
        stacked = None
        for index, expert in enumerate(experts):
            data, outputs = expert.matrix.data, expert.matrix.outputs
            stacked = stacked or Matrix(data.new_empty(count, *data.shape), outputs, None)
            stacked.data[index] = data
        assert stacked
        return Linear(expert.kernels, stacked)


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, up: Linear, down: Linear) -> Tensor:
    """`up` and `down` are stacks."""
    return up.kernels.mix_experts(x, weights, chosen, up.matrix, down.matrix)
