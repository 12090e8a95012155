"""A mixture of experts (MoE)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.models.architecture import Mixer
from workers.models.layer import Batch, Layer
from workers.models.linear import Linear, mix_experts
from workers.models.loader import Loader, Rows


@dataclass(frozen=True)
class Experts(Mixer):
    """Gated SiLU MLPs, of which each token uses a few."""

    count: int
    width: int
    chosen: int
    normalized: bool  # whether the chosen experts' weights are scaled to add up to one

    def load(self, loader: Loader) -> Layer:
        return ExpertsLayer(self, loader)


class ExpertsLayer(Layer):
    """Expert parallelism: each rank holds some of the experts, whole."""

    def __init__(self, spec: Experts, loader: Loader) -> None:
        self._spec = spec
        self._gate = loader.column_parallel([Rows(f"{spec.prefix}.gate", spec.count, slice(None))])
        self._ours = ours = loader.parallel.share(spec.count)
        if ours:
            names, whole = [f"{spec.prefix}.experts.{number}" for number in ours], slice(0, None)
            parts = "gate_proj", "up_proj"
            rows = ([Rows(f"{name}.{part}", spec.width, whole) for part in parts] for name in names)
            ups = map(loader.column_parallel, rows)
            downs = (loader.row_parallel(f"{name}.down_proj", spec.width, whole) for name in names)
            self._up, self._down = Linear.stack(ups, len(ours)), Linear.stack(downs, len(ours))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._ours:
            return torch.zeros_like(x)
        scores = self._gate(x).softmax(1, dtype=torch.float32)
        weights, chosen = scores.topk(self._spec.chosen)
        if self._spec.normalized:
            weights /= weights.sum(1, keepdim=True)
        chosen -= self._ours.start
        return mix_experts(x, weights, chosen, self._up, self._down)
