"""Runs one rank's share of an architecture."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.arena import Arena
from workers.models.architecture import Sublayer
from workers.models.layer import Batch, Layer
from workers.models.linear import Linear
from workers.models.loader import Loader, Rows, elements
from workers.parallel.collectives import Collectives


@dataclass(frozen=True, slots=True)
class _Loaded:
    norm: Tensor
    mixer: Layer
    post_norm: Tensor | None


class Decoder:
    def __init__(self, loader: Loader, ranks: Collectives) -> None:
        self._model = model = loader.architecture
        self._kernels, self._ranks, parallel = loader.kernels, ranks, loader.parallel
        self.vocabulary = model.vocabulary
        self._tokens = parallel.share(model.vocabulary)
        # A tied checkpoint may keep its one matrix under either name.
        is_head = model.tied and f"{model.embedding}.weight" not in loader.checkpoint
        name = "lm_head" if is_head and "lm_head.weight" in loader.checkpoint else model.embedding
        self._embedding = self._table(loader, name) if parallel.stage == 0 else None
        self._sublayers = {i: _load(model.sublayers[i], loader) for i in parallel.layers}
        if parallel.is_last_stage:
            self._final_norm = loader.norm(model.final_norm, model.hidden)
            self._head = self._load_head(loader, name)

    def bind(self, arena: Arena) -> None:
        for layer, sublayer in self._sublayers.items():
            sublayer.mixer.bind(arena, layer)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The forward pass. It fills the KV cache, and the last stage returns hidden states."""
        kernels, ranks, eps = self._kernels, self._ranks, self._model.eps
        residual = torch.zeros(len(tokens), self._model.hidden, device=tokens.device)
        if self._embedding is None:
            x = ranks.from_previous_stage(torch.empty_like(residual))
        else:
            x = ranks.all_reduce(self._embed(tokens, self._embedding))
        for sublayer in self._sublayers.values():
            normed = kernels.add_norm(x, residual, sublayer.norm, eps)
            x = ranks.all_reduce(sublayer.mixer(normed, batch))
            if sublayer.post_norm is not None:
                kernels.norm_heads(x, sublayer.post_norm, eps)
        if ranks.parallel.is_last_stage:
            return kernels.add_norm(x, residual, self._final_norm, eps)
        ranks.to_next_stage(residual.add_(x))
        return residual

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Every rank of the last stage must call this. Only the first gets the result."""
        ours = self._head(hidden).float()
        return self._ranks.gather(ours, self._model.vocabulary)

    def _embed(self, tokens: Tensor, table: Linear) -> Tensor:
        if len(self._tokens) == self.vocabulary and self._model.embedding_scale == 1:
            return table.rows(tokens)
        ours = tokens.clamp(self._tokens.start, self._tokens.stop - 1)
        rows = table.rows(ours - self._tokens.start)
        return rows.mul_((ours == tokens)[:, None] * self._model.embedding_scale)

    def _table(self, loader: Loader, name: str) -> Linear:
        return loader.column_parallel([Rows(name, self._model.vocabulary, elements(self._tokens))])

    def _load_head(self, loader: Loader, embedding: str) -> Linear:
        model, checkpoint = self._model, loader.checkpoint
        tied = model.tied
        # Some tied checkpoints store the matrix twice. If the two differ, transformers unties them.
        if tied and "lm_head.weight" in checkpoint:
            shape, taken = (model.vocabulary, model.hidden), elements(self._tokens)
            both = (checkpoint.read(f"{name}.weight", *shape) for name in ("lm_head", embedding))
            tied = torch.equal(*(matrix[taken] for matrix in both))
        if tied:
            return self._embedding or self._table(loader, embedding)
        return self._table(loader, "lm_head")


def _load(sublayer: Sublayer, loader: Loader) -> _Loaded:
    mixer = sublayer.mixer.load(loader)
    hidden = loader.architecture.hidden
    post_norm = loader.norm(sublayer.post_norm, hidden)[None] if sublayer.post_norm else None
    return _Loaded(loader.norm(sublayer.norm, hidden), mixer, post_norm)
