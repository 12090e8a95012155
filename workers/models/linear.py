"""The one linear layer. Models ask for a product, and never see how a weight is stored."""

from dataclasses import dataclass

from torch import Tensor

from workers.kernels import Kernels
from workers.models.batch import Batch
from workers.quantization.matrices import Matrix


@dataclass(frozen=True, slots=True)
class Linear:
    kernels: Kernels
    matrix: Matrix

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """The product for a step's tokens. The batch says which sequence each belongs to."""
        return self.kernels.linear(x, self.matrix)

    def outside_batch(self, x: Tensor) -> Tensor:
        """The product for hidden states that were picked from a step, as the LM head's are."""
        return self.kernels.linear(x, self.matrix)

    def rows(self, indices: Tensor) -> Tensor:
        """Look rows of the weight up, as an embedding does."""
        return self.kernels.embed(indices, self.matrix)

    def each(self, x: Tensor) -> Tensor:
        """For a stack: multiply [row, matrix, input] by the matrices."""
        return self.kernels.linear_each(x.transpose(0, 1), self.matrix).transpose(0, 1)
