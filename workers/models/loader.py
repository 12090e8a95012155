"""Turns one rank's share of a checkpoint's weights into what the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.kernels import Kernels
from workers.models.architecture import Architecture
from workers.models.checkpoint import Checkpoint
from workers.models.linear import Linear
from workers.parallel.state import ParallelState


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
    parallel: ParallelState
    device: torch.device
    matrix_bytes: int = 0

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.device, torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Tensor:
        return self.vector(f"{name}.weight", size) + self.architecture.norm_offset

    def column_parallel(self, parts: Sequence[Rows], bias: bool = False) -> Linear:
        """Stack rows of projections of the hidden state into a single product."""
        read, hidden = self.checkpoint.read, self.architecture.hidden
        weights = [read(f"{p.name}.weight", p.total, hidden)[p.taken] for p in parts]
        biases = [self.vector(f"{p.name}.bias", p.total)[p.taken] for p in parts if bias]
        weight = torch.cat(weights) if weights[1:] else weights[0]
        return self._pack(weight, torch.cat(biases) if bias else None)

    def row_parallel(self, name: str, inputs: int, taken: slice, bias: bool = False) -> Linear:
        """Take columns of a projection. The results are all-reduced, so one rank has the bias."""
        hidden = self.architecture.hidden
        weight = self.checkpoint.read(f"{name}.weight", hidden, inputs)[:, taken]
        has_bias = bias and taken.start == 0
        return self._pack(weight, self.vector(f"{name}.bias", hidden) if has_bias else None)

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Linear:
        matrix = self.kernels.pack(weight.to(self.dtype).contiguous().to(self.device), bias)
        self.matrix_bytes += matrix.data.nbytes
        return Linear(self.kernels, matrix)
