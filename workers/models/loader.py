"""Turns one rank's share of a checkpoint's weights into what the kernels take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.kernels import Kernels, Matrix
from workers.models.architecture import Architecture
from workers.models.checkpoint import Checkpoint
from workers.parallel.place import Place


@dataclass(frozen=True)
class Rows:
    """Some outputs of a projection that has `total`."""

    name: str
    total: int
    taken: slice


def elements(heads: range, size: int = 1, after: int = 0) -> slice:
    """The elements of some heads, in an array whose heads of `size` start at `after`."""
    return slice(after + heads.start * size, after + heads.stop * size)


@dataclass
class Loader:
    architecture: Architecture
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype
    place: Place
    device: torch.device
    matrix_bytes: int = 0

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.device, torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Tensor:
        return self.vector(f"{name}.weight", size) + self.architecture.norm_offset

    def from_hidden(self, parts: Sequence[Rows], bias: bool = False) -> Matrix:
        """Stack rows of projections of the hidden state into a single product."""
        hidden = self.architecture.hidden
        weights = [
            self.checkpoint.read(f"{p.name}.weight", p.total, hidden)[p.taken] for p in parts
        ]
        biases = [self.vector(f"{p.name}.bias", p.total)[p.taken] for p in parts if bias]
        weight = torch.cat(weights) if weights[1:] else weights[0]
        return self._pack(weight, torch.cat(biases) if bias else None)

    def to_hidden(self, name: str, inputs: int, taken: slice, bias: bool = False) -> Matrix:
        """Take columns of a projection. The ranks' results add up, so the first has the bias."""
        hidden = self.architecture.hidden
        weight = self.checkpoint.read(f"{name}.weight", hidden, inputs)[:, taken]
        has_bias = bias and taken.start == 0
        return self._pack(weight, self.vector(f"{name}.bias", hidden) if has_bias else None)

    def stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        """Join matrices of one shape as they are read, so that no second copy of all is held."""
        stacked = None
        for index, matrix in enumerate(matrices):
            data = matrix.data
            stacked = stacked or Matrix(data.new_empty(count, *data.shape), matrix.outputs, None)
            stacked.data[index] = data
        assert stacked
        return stacked

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        matrix = self.kernels.pack(weight.to(self.dtype).contiguous().to(self.device), bias)
        self.matrix_bytes += matrix.data.nbytes
        return matrix
