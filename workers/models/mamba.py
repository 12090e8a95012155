"""The Mamba-2 mixer, written in kernels."""

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Ssm
from workers.models.architecture import Mamba
from workers.models.layers import Batch
from workers.models.loader import Loader
from workers.models.state import group_of


class MambaLayer:
    def __init__(self, spec: Mamba, loader: Loader, arena: Arena, layer: int) -> None:
        self._kernels, self._eps = loader.kernels, loader.architecture.eps
        hidden, name = loader.architecture.hidden, spec.prefix
        inner = spec.heads * spec.head_dim
        channels = inner + 2 * spec.groups * spec.state_dim
        self._sizes = [inner, channels, spec.heads]  # the gate, then x, B and C, then the step
        self._in = loader.matrix({f"{name}.in_proj": sum(self._sizes)}, hidden, spec.bias)
        self._out = loader.matrix({f"{name}.out_proj": hidden}, inner, spec.bias)
        self._taps = loader.vector(f"{name}.conv1d.weight", channels, 1, spec.taps)[
            :, 0
        ].T.contiguous()
        self._conv_bias = (
            loader.vector(f"{name}.conv1d.bias", channels)
            if spec.conv_bias
            else torch.zeros(channels)
        )
        self._norm = loader.norm(f"{name}.norm", inner).view(spec.groups, -1)
        self._group = group = group_of(arena.layout, layer)
        self._inputs = arena.view(group, layer, 0, torch.float32, (channels, spec.taps - 1))
        self._ssm = Ssm(
            -loader.vector(f"{name}.A_log", spec.heads).exp(),
            loader.vector(f"{name}.D", spec.heads),
            loader.vector(f"{name}.dt_bias", spec.heads),
            spec.step_limits,
            arena.view(group, layer, 3, torch.float32, (spec.heads, spec.state_dim, spec.head_dim)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, spans = self._kernels, batch.spans[self._group]
        projected = kernels.linear(x, self._in).split(self._sizes, dim=1)
        gates, xbc, steps = (part.contiguous() for part in projected)
        xbc = kernels.convolve(xbc, self._taps, self._conv_bias, self._inputs, spans)
        y = kernels.scan(xbc, steps, gates, self._ssm, spans)
        kernels.norm_heads(y, self._norm, self._eps)
        return kernels.linear(y, self._out)
