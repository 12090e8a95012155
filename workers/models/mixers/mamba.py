"""The Mamba-2 mixer, written in kernels. A rank holds whole groups of heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from transceiver.layout import Group, Part
from workers.arena import Arena
from workers.kernels import Ssm
from workers.models.architecture import Mixer
from workers.models.layer import Batch, Layer, StatefulLayer
from workers.models.loader import Loader, Rows, elements


@dataclass(frozen=True)
class Mamba(Mixer):
    heads: int
    head_dim: int
    groups: int  # of heads that share their B and C
    state_dim: int
    taps: int
    step_limits: tuple[float, float]
    bias: bool
    conv_bias: bool

    def load(self, loader: Loader) -> Layer:
        return MambaLayer(self, loader)

    def state(self, element_bytes: int, block_tokens: int) -> Group:
        # Errors in a recurrent state add up over the whole sequence, so it is always float32.
        channel_bytes = 4 * (self.taps - 1)
        parts = (
            Part("conv x", self.heads, self.head_dim * channel_bytes),
            Part("conv B", self.groups, self.state_dim * channel_bytes),
            Part("conv C", self.groups, self.state_dim * channel_bytes),
            Part("ssm", self.heads, 4 * self.state_dim * self.head_dim),
        )
        return Group((), parts, recurrent=True)

    def shards_into(self, ranks: int) -> bool:
        return not self.groups % ranks  # Its norm spans a group.


class MambaLayer(StatefulLayer):
    def __init__(self, spec: Mamba, loader: Loader) -> None:
        self._spec, self._kernels, self._eps = spec, loader.kernels, loader.architecture.eps
        name, shard = spec.prefix, loader.parallel.shard
        heads, groups = shard.heads(spec.heads), shard.heads(spec.groups)
        inner, shared = spec.heads * spec.head_dim, spec.groups * spec.state_dim
        channels, x = inner + 2 * shared, elements(heads, spec.head_dim)

        def xbc(after: int) -> list[slice]:
            """This rank's x, B and C, in an array that has all three from `after`."""
            b, c = (elements(groups, spec.state_dim, after + inner + n * shared) for n in (0, 1))
            return [elements(heads, spec.head_dim, after), b, c]

        # The input projection gives the gate, then x, B and C, then each head's step.
        taken = [x, *xbc(inner), elements(heads, 1, inner + channels)]
        rows = [Rows(f"{name}.in_proj", inner + channels + spec.heads, part) for part in taken]
        self._in = loader.column_parallel(rows, spec.bias)
        self._out = loader.row_parallel(f"{name}.out_proj", inner, x, spec.bias)
        taps = loader.vector(f"{name}.conv1d.weight", channels, 1, spec.taps)[:, 0].T
        bias = loader.vector(f"{name}.conv1d.bias", channels) if spec.conv_bias else 0 * taps[0]
        self._taps = torch.cat([taps[:, part] for part in xbc(0)], dim=1).contiguous()
        self._conv_bias = torch.cat([bias[part] for part in xbc(0)])
        self._norm = loader.norm(f"{name}.norm", inner)[x].view(len(groups), -1)
        self._sizes = [self._norm.numel(), len(self._conv_bias), len(heads)]
        self._per_head = [
            loader.vector(f"{name}.{weight}", spec.heads)[elements(heads)]
            for weight in ("A_log", "D", "dt_bias")
        ]

    def bind(self, arena: Arena, layer: int) -> None:
        spec, (_, channels, heads) = self._spec, self._sizes
        self._group = group = arena.layout.group_of(layer)
        self._inputs = arena.view(group, layer, 0, torch.float32, (channels, spec.taps - 1))
        states = arena.view(group, layer, 3, torch.float32, (heads, spec.state_dim, spec.head_dim))
        log_rates, skips, step_bias = self._per_head
        self._ssm = Ssm(-log_rates.exp(), skips, step_bias, spec.step_limits, states)

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, spans = self._kernels, batch.spans[self._group]
        projected = self._in(x).split(self._sizes, dim=1)
        gates, xbc, steps = (part.contiguous() for part in projected)
        xbc = kernels.convolve(xbc, self._taps, self._conv_bias, self._inputs, spans)
        y = kernels.scan(xbc, steps, gates, self._ssm, spans)
        kernels.norm_heads(y, self._norm, self._eps)
        return self._out(y)
