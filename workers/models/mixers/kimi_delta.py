"""Kimi Delta Attention (KDA): the gated delta rule, with a decay for each dim of a key."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.gating import SIGMOID
from workers.models.architecture import Size
from workers.models.batch import Batch
from workers.models.layer import Layer
from workers.models.loader import ALL, Loader, Rows, elements
from workers.models.mixers.delta_net import DeltaRuleLayer
from workers.models.mixers.mamba import Recurrent


@dataclass(frozen=True)
class KimiDelta(Recurrent):
    """Each head is a group of its own, and its keys are as wide as its values."""

    def load(self, loader: Loader) -> Layer:
        return KimiDeltaLayer(self, loader)

    def size(self, hidden: int) -> Size:
        inner = self.heads * self.head_dim
        return Size(hidden * (4 * inner + self.heads) + 2 * self.head_dim * (hidden + inner))


class KimiDeltaLayer(DeltaRuleLayer):
    def __init__(self, spec: KimiDelta, loader: Loader) -> None:
        super().__init__(spec, loader)
        name = spec.prefix
        dim = spec.head_dim
        inner = spec.heads * dim
        heads = loader.parallel.shard.heads(spec.heads)
        ours = elements(heads, dim)
        self._vkq = loader.column_parallel([Rows(f"{name}.{p}_proj", inner, ours) for p in "vkq"])
        # The steps and the output's gates each come from two narrow projections in a row.
        self._narrow_steps = loader.sensitive([Rows(f"{name}.f_a_proj", dim, ALL)])
        self._steps = loader.sensitive([Rows(f"{name}.f_b_proj", inner, ours, dim)])
        self._narrow_gates = loader.column_parallel([Rows(f"{name}.g_a_proj", dim, ALL)])
        self._gates = loader.column_parallel([Rows(f"{name}.g_b_proj", inner, ours, dim)])
        self._strengths = loader.sensitive([Rows(f"{name}.b_proj", spec.heads, elements(heads))])
        self._out = loader.row_parallel(f"{name}.o_proj", inner, ours)
        taps = [loader.vector(f"{name}.{p}_conv1d.weight", inner, 1, spec.taps) for p in "vkq"]
        self._taps = torch.cat([each[ours, 0] for each in taps]).T.contiguous()
        self._no_bias = torch.zeros_like(self._taps[0])
        self._norm = loader.vector(f"{name}.o_norm.weight", dim).repeat(len(heads), 1)
        log_rates = loader.vector(f"{name}.A_log", 1, 1, spec.heads, 1).flatten()
        self._rates = -log_rates[elements(heads)].exp()
        self._step_bias = loader.vector(f"{name}.dt_bias", inner)[ours].view(-1, dim).clone()

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        steps = self._steps(self._narrow_steps(x, batch), batch)
        steps = torch.cat([steps, self._strengths(x, batch)], dim=1)
        y = self._advance(self._vkq(x, batch), steps, batch)
        gates = self._gates(self._narrow_gates(x, batch), batch)
        return self._out(self._kernels.activate(torch.cat([gates, y], dim=1), SIGMOID), batch)
