"""A dense MLP. Its width is divided among the ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.gating import SILU, Activation
from workers.models.architecture import Mixer, Size
from workers.models.batch import Batch
from workers.models.layer import Layer
from workers.models.loader import Loader, Rows


@dataclass(frozen=True)
class Mlp(Mixer):
    width: int
    activation: Activation = SILU
    bias: bool = False

    def load(self, loader: Loader) -> Layer:
        return MlpLayer(self, loader)

    def size(self, hidden: int) -> Size:
        return Size((3 if self.activation else 2) * hidden * self.width)


class MlpLayer(Layer):
    def __init__(self, spec: Mlp, loader: Loader) -> None:
        taken = loader.share_of_inputs(f"{spec.prefix}.down_proj", spec.width)
        self._kernels = loader.kernels
        self._activation = spec.activation
        parts = ("gate", "up") if spec.activation else ("up",)
        rows = [Rows(f"{spec.prefix}.{p}_proj", spec.width, taken) for p in parts]
        if loader.has(fused := f"{spec.prefix}.gate_up_proj"):
            halves = torch.arange(2 * spec.width).chunk(2)
            rows = [Rows(fused, 2 * spec.width, half[taken]) for half in halves]
        self._up = loader.column_parallel(rows, spec.bias)
        self._down = loader.row_parallel(f"{spec.prefix}.down_proj", spec.width, taken, spec.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        activated = self._kernels.activate(self._up(x, batch), self._activation)
        return self._down(activated, batch)

    def as_last(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.read_rows is None or batch.adapters:
            return self(x, batch)
        read = self(x[batch.read_rows], batch)
        return read.new_zeros(x.shape).index_copy_(0, batch.read_rows, read)
