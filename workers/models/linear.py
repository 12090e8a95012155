"""The one linear layer. Models ask for a product, and never see how a weight is stored."""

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


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, up: Linear, down: Linear) -> Tensor:
    """`up` and `down` are stacks."""
    return up.kernels.mix_experts(x, weights, chosen, up.matrix, down.matrix)
