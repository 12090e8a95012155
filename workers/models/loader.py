"""Turns a checkpoint's weights into what the kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.kernels import Kernels, Matrix
from workers.models.architecture import Architecture
from workers.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Loader:
    architecture: Architecture
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Tensor:
        return self.vector(f"{name}.weight", size) + self.architecture.norm_offset

    def matrix(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Matrix:
        """Stack projections of one input, given by name and size, into a single product."""
        weights = [self.checkpoint.read(f"{n}.weight", size, inputs) for n, size in outputs.items()]
        biases = [self.vector(f"{n}.bias", size) for n, size in outputs.items() if bias]
        weight = torch.cat(weights) if weights[1:] else weights[0]
        return self.kernels.pack(weight.to(self.dtype), torch.cat(biases) if bias else None)
