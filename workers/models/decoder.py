"""Runs an architecture."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Matrix, Spans
from workers.models.architecture import Attention, Mamba, Mlp
from workers.models.layers import AttentionLayer, Batch, MlpLayer
from workers.models.loader import Loader
from workers.models.mamba import MambaLayer

Mixer = Callable[[Tensor, Batch], Tensor]


class Decoder:
    def __init__(self, loader: Loader, arena: Arena) -> None:
        model = loader.architecture
        self._kernels, self._eps = loader.kernels, model.eps
        self._embedding_scale = model.embedding_scale
        self._embedding = loader.matrix({model.embedding: model.vocabulary}, model.hidden)
        self._sublayers = [
            (
                loader.norm(sublayer.norm, model.hidden),
                _mixer(loader, arena, index),
                loader.norm(sublayer.post_norm, model.hidden)[None] if sublayer.post_norm else None,
            )
            for index, sublayer in enumerate(model.sublayers)
        ]
        self._final_norm = loader.norm(model.final_norm, model.hidden)
        self._head = _head(loader, self._embedding)

    def __call__(self, tokens: Tensor, spans: Sequence[Spans]) -> Tensor:
        """Write the tokens' state into their pages, and return a hidden row for each."""
        kernels, batch = self._kernels, Batch(spans)
        x = kernels.embed(tokens, self._embedding).mul_(self._embedding_scale)
        residual = torch.zeros_like(x)
        for norm, mixer, post_norm in self._sublayers:
            x = mixer(kernels.add_norm(x, residual, norm, self._eps), batch)
            if post_norm is not None:
                kernels.norm_heads(x, post_norm, self._eps)
        return kernels.add_norm(x, residual, self._final_norm, self._eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)


def _mixer(loader: Loader, arena: Arena, layer: int) -> Mixer:
    match spec := loader.architecture.sublayers[layer].mixer:
        case Attention():
            return AttentionLayer(spec, loader, arena, layer)
        case Mamba():
            return MambaLayer(spec, loader, arena, layer)
        case Mlp():
            return MlpLayer(spec, loader)


def _head(loader: Loader, embedding: Matrix) -> Matrix:
    model = loader.architecture
    if model.tied and "lm_head.weight" not in loader.checkpoint:
        return embedding
    head = loader.matrix({"lm_head": model.vocabulary}, model.hidden)
    # Some tied checkpoints store the matrix twice.
    return embedding if torch.equal(head.data, embedding.data) else head
