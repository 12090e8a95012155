"""A dense MLP. Its width is divided among the ranks."""

from dataclasses import dataclass

from torch import Tensor

from workers.models.architecture import Activation, Mixer
from workers.models.layer import Batch, Layer
from workers.models.loader import Loader, Rows, elements


@dataclass(frozen=True)
class Mlp(Mixer):
    width: int
    activation: Activation
    bias: bool = False

    def load(self, loader: Loader) -> Layer:
        return MlpLayer(self, loader)


class MlpLayer(Layer):
    def __init__(self, spec: Mlp, loader: Loader) -> None:
        taken = elements(loader.parallel.share(spec.width))
        self._kernels, self._activation = loader.kernels, spec.activation
        parts = ("up",) if spec.activation is Activation.SQUARED_RELU else ("gate", "up")
        rows = [Rows(f"{spec.prefix}.{p}_proj", spec.width, taken) for p in parts]
        self._up = loader.column_parallel(rows, spec.bias)
        self._down = loader.row_parallel(f"{spec.prefix}.down_proj", spec.width, taken, spec.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._down(self._kernels.activate(self._up(x), self._activation))
