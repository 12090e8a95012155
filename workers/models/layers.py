"""Attention and the MLP, written in kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Pages, Spans
from workers.models.architecture import Activation, Attention, Mlp
from workers.models.loader import Loader
from workers.models.state import group_of


class Batch:
    """What the layers of one step share."""

    def __init__(self, spans: Sequence[Spans]) -> None:
        self.spans = spans  # for each group
        self._angles: dict[tuple[float, ...], Tensor] = {}

    def angles(self, frequencies: tuple[float, ...]) -> Tensor:
        if (known := self._angles.get(frequencies)) is None:
            radians = self.spans[0].positions[:, None] * torch.tensor(frequencies)
            known = self._angles[frequencies] = torch.cat([radians.cos(), radians.sin()], dim=1)
        return known


class AttentionLayer:
    def __init__(self, spec: Attention, loader: Loader, arena: Arena, layer: int) -> None:
        self._spec, self._kernels, self._eps = spec, loader.kernels, loader.architecture.eps
        hidden, name, dim = loader.architecture.hidden, spec.prefix, spec.head_dim
        heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        sizes = {f"{name}.{part}_proj": count * dim for part, count in heads.items()}
        self._qkv = loader.matrix(sizes, hidden, spec.qkv_bias)
        self._out = loader.matrix({f"{name}.o_proj": hidden}, spec.heads * dim, spec.out_bias)
        self._head_norms = None
        if spec.head_norms:
            norms = [loader.norm(f"{name}.{p}_norm", dim).expand(heads[p], dim) for p in "qk"]
            self._head_norms = torch.cat(norms)
        self._group, tokens = group_of(arena.layout, layer), arena.layout.block_tokens
        self._pages = Pages(
            arena.view(self._group, layer, 0, loader.dtype, (spec.kv_heads, dim, tokens)),
            arena.view(self._group, layer, 1, loader.dtype, (spec.kv_heads, tokens, dim)),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, spec, spans = self._kernels, self._spec, batch.spans[self._group]
        qkv = kernels.linear(x, self._qkv)
        if self._head_norms is not None:
            kernels.norm_heads(qkv, self._head_norms, self._eps)
        queries = kernels.rotate_and_store(qkv, batch.angles(spec.frequencies), self._pages, spans)
        mixed = kernels.attend(queries, self._pages, spans, spec.scale, spec.window)
        return kernels.linear(mixed, self._out)


class MlpLayer:
    def __init__(self, spec: Mlp, loader: Loader) -> None:
        self._kernels, self._activation = loader.kernels, spec.activation
        hidden, name = loader.architecture.hidden, spec.prefix
        parts = ("up",) if spec.activation is Activation.SQUARED_RELU else ("gate", "up")
        self._up = loader.matrix({f"{name}.{p}_proj": spec.width for p in parts}, hidden, spec.bias)
        self._down = loader.matrix({f"{name}.down_proj": hidden}, spec.width, spec.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        activated = kernels.activate(kernels.linear(x, self._up), self._activation)
        return kernels.linear(activated, self._down)
