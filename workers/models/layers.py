"""Attention and MLPs, written in kernels. Each returns its rank's part of a sum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Pages, Spans
from workers.models.architecture import Activation, Attention, Experts, Mlp
from workers.models.loader import Loader, Rows, elements
from workers.models.state import group_of


class Batch:
    """What the layers of one step share."""

    def __init__(self, spans: Sequence[Spans], rows: Tensor | None) -> None:
        self.spans = spans  # for each group
        # Those whose state is on this rank, if not all may be. Padding is one past the last row.
        self.rows = rows
        self._angles: dict[tuple[float, ...], Tensor] = {}

    def angles(self, key: tuple[float, ...], frequencies: Tensor) -> Tensor:
        if (known := self._angles.get(key)) is None:
            radians = self.spans[0].positions[:, None] * frequencies
            known = self._angles[key] = torch.cat([radians.cos(), radians.sin()], dim=1)
        return known


class StatefulLayer:
    def bind(self, arena: Arena, layer: int) -> None:
        """Find the layer's state. The arena is sized, and so made, after the weights are loaded."""
        raise NotImplementedError

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.rows is None:
            return self.mix(x, batch)
        out = x.new_zeros(len(x) + 1, x.shape[1])
        if len(batch.rows):
            out[batch.rows] = self.mix(x[batch.rows.clamp(max=len(x) - 1)], batch).to(x.dtype)
        return out[:-1]


class AttentionLayer(StatefulLayer):
    def __init__(self, spec: Attention, loader: Loader) -> None:
        self._spec, self._kernels, self._eps = spec, loader.kernels, loader.architecture.eps
        name, dim = spec.prefix, spec.head_dim
        totals = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        heads = {part: loader.place.shard.heads(total) for part, total in totals.items()}
        rows = [Rows(f"{name}.{p}_proj", totals[p] * dim, elements(heads[p], dim)) for p in "qkv"]
        self._qkv = loader.from_hidden(rows, spec.qkv_bias)
        self._out = loader.to_hidden(f"{name}.o_proj", rows[0].total, rows[0].taken, spec.out_bias)
        self._kv_heads, self._dtype = len(heads["k"]), loader.dtype
        self._frequencies = torch.tensor(spec.frequencies, device=loader.device)
        self._head_norms = None
        if spec.head_norms:
            norms = [loader.norm(f"{name}.{p}_norm", dim).expand(len(heads[p]), dim) for p in "qk"]
            self._head_norms = torch.cat(norms)

    def bind(self, arena: Arena, layer: int) -> None:
        self._group = group_of(arena.layout, layer)
        heads, dim, tokens = self._kv_heads, self._spec.head_dim, arena.layout.block_tokens
        self._pages = Pages(
            arena.view(self._group, layer, 0, self._dtype, (heads, dim, tokens)),
            arena.view(self._group, layer, 1, self._dtype, (heads, tokens, dim)),
        )

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, spec, spans = self._kernels, self._spec, batch.spans[self._group]
        qkv = kernels.linear(x, self._qkv)
        if self._head_norms is not None:
            kernels.norm_heads(qkv, self._head_norms, self._eps)
        angles = batch.angles(spec.frequencies, self._frequencies)
        queries = kernels.rotate_and_store(qkv, angles, self._pages, spans)
        mixed = kernels.attend(queries, self._pages, spans, spec.scale, spec.window)
        return kernels.linear(mixed, self._out)


class MlpLayer:
    def __init__(self, spec: Mlp, loader: Loader, taken: range) -> None:
        self._kernels, self._activation = loader.kernels, spec.activation
        parts = ("up",) if spec.activation is Activation.SQUARED_RELU else ("gate", "up")
        rows = [Rows(f"{spec.prefix}.{p}_proj", spec.width, elements(taken)) for p in parts]
        self._up = loader.from_hidden(rows, spec.bias)
        self._down = loader.to_hidden(
            f"{spec.prefix}.down_proj", spec.width, elements(taken), spec.bias
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        activated = kernels.activate(kernels.linear(x, self._up), self._activation)
        return kernels.linear(activated, self._down)


class ExpertsLayer:
    """Each rank holds some of the experts, whole."""

    def __init__(self, spec: Experts, loader: Loader) -> None:
        self._spec, self._kernels = spec, loader.kernels
        self._gate = loader.from_hidden([Rows(f"{spec.prefix}.gate", spec.count, slice(None))])
        self._ours = ours = loader.place.share(spec.count)
        if ours:
            names, whole = [f"{spec.prefix}.experts.{number}" for number in ours], slice(0, None)
            ups = (
                loader.from_hidden(
                    [Rows(f"{n}.{p}_proj", spec.width, whole) for p in ("gate", "up")]
                )
                for n in names
            )
            downs = (loader.to_hidden(f"{name}.down_proj", spec.width, whole) for name in names)
            self._up, self._down = loader.stack(ups, len(ours)), loader.stack(downs, len(ours))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._ours:
            return torch.zeros_like(x)
        scores = self._kernels.linear(x, self._gate).softmax(1, dtype=torch.float32)
        weights, chosen = scores.topk(self._spec.chosen)
        if self._spec.normalized:
            weights /= weights.sum(1, keepdim=True)
        chosen -= self._ours.start
        return self._kernels.mix_experts(x, weights, chosen, self._up, self._down)
