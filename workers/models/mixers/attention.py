"""Paged attention, full or in a sliding window, with grouped KV heads and RoPE."""

from dataclasses import dataclass

import torch
from torch import Tensor

from transceiver.layout import Group, Part
from workers.arena import Arena
from workers.kernels import Pages
from workers.models.architecture import Mixer
from workers.models.layer import Batch, Layer, StatefulLayer
from workers.models.loader import Loader, Rows, elements


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # RoPE's, in radians per token; zeros for no RoPE
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False

    def load(self, loader: Loader) -> Layer:
        return AttentionLayer(self, loader)

    def state(self, element_bytes: int, block_tokens: int) -> Group:
        head_bytes = block_tokens * self.head_dim * element_bytes
        parts = (Part(name, self.kv_heads, head_bytes) for name in ("keys", "values"))
        return Group((), tuple(parts), self.window)

    def shards_into(self, ranks: int) -> bool:
        """Where there are more ranks than KV heads, several hold the same one."""
        return not self.heads % ranks and not (self.kv_heads % ranks and ranks % self.kv_heads)


class AttentionLayer(StatefulLayer):
    def __init__(self, spec: Attention, loader: Loader) -> None:
        self._spec, self._kernels, self._eps = spec, loader.kernels, loader.architecture.eps
        name, dim = spec.prefix, spec.head_dim
        totals = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        heads = {part: loader.parallel.shard.heads(total) for part, total in totals.items()}
        rows = [Rows(f"{name}.{p}_proj", totals[p] * dim, elements(heads[p], dim)) for p in "qkv"]
        self._qkv = loader.column_parallel(rows, spec.qkv_bias)
        width, taken = rows[0].total, rows[0].taken
        self._out = loader.row_parallel(f"{name}.o_proj", width, taken, spec.out_bias)
        self._kv_heads, self._dtype = len(heads["k"]), loader.dtype
        self._frequencies = torch.tensor(spec.frequencies, device=loader.device)
        self._head_norms = None
        if spec.head_norms:
            norms = [loader.norm(f"{name}.{p}_norm", dim).expand(len(heads[p]), dim) for p in "qk"]
            self._head_norms = torch.cat(norms)

    def bind(self, arena: Arena, layer: int) -> None:
        self._group = arena.layout.group_of(layer)
        heads, dim, tokens = self._kv_heads, self._spec.head_dim, arena.layout.block_tokens
        keys = arena.view(self._group, layer, 0, self._dtype, (heads, dim, tokens))
        values = arena.view(self._group, layer, 1, self._dtype, (heads, tokens, dim))
        if self._kernels.KEYS_BY_TOKEN:
            keys = arena.view(self._group, layer, 0, self._dtype, (heads, tokens, dim)).mT
        self._pages = Pages(keys, values)

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, spec, spans = self._kernels, self._spec, batch.spans[self._group]
        qkv = self._qkv(x)
        if self._head_norms is not None:
            kernels.norm_heads(qkv, self._head_norms, self._eps)
        angles = batch.angles(spec.frequencies, self._frequencies)
        queries = kernels.rotate_and_store(qkv, angles, self._pages, spans)
        mixed = kernels.attend(queries, self._pages, spans, spec.scale, spec.window)
        return self._out(mixed)
