"""A mixture of experts (MoE)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.models.architecture import Mixer
from workers.models.layer import Batch, Layer
from workers.models.linear import mix_experts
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
            ups = [[Rows(f"{name}.{part}", spec.width, whole) for part in parts] for name in names]
            downs = [f"{name}.down_proj" for name in names]
            self._up, self._down = loader.experts(ups, downs, spec.width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._ours:
            return torch.zeros_like(x)
        logits = self._gate(x).float()
        if self._spec.normalized:  # On a GPU, the order of a plain sum would depend on the batch.
            top, chosen = logits.topk(self._spec.chosen)
            weights = top.softmax(1)
        else:
            weights, chosen = logits.softmax(1).topk(self._spec.chosen)
        chosen -= self._ours.start
        return mix_experts(x, weights, chosen, self._up, self._down)
