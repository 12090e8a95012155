"""Runs one rank's share of an architecture."""

import logging
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.adapters.bank import BatchAdapters
from workers.arena import Arena
from workers.models.architecture import Sublayer
from workers.models.batch import Batch
from workers.models.embedding import Embedding, load_tables
from workers.models.layer import Layer
from workers.models.loader import Loader
from workers.models.residual import Reader, Residual, reader

log = logging.getLogger(__name__)

_PROGRESS_S = 5


@dataclass(frozen=True, slots=True)
class _Loaded:
    read: Reader
    mixer: Layer
    post_norm: Tensor | None
    scale: float
    stream_scale: float


class Decoder:
    def __init__(self, loader: Loader) -> None:
        self._model = model = loader.architecture
        self._kernels = loader.kernels
        self._ranks = loader.ranks
        parallel = loader.parallel
        self.vocabulary = model.vocabulary
        self._dtype = loader.kernels.activation_dtype(loader.dtype)
        self.embedding, self.head = self._load_tables(loader)
        self._sublayers = dict[int, _Loaded]()
        said_s = time.monotonic()
        for index in parallel.layers:
            if time.monotonic() > said_s + _PROGRESS_S:
                share = len(self._sublayers) / len(parallel.layers)
                said_s = time.monotonic()
                log.info("Rank %d has loaded %d%% of its layers", parallel.rank, 100 * share)
            self._sublayers[index] = _load(model.sublayers[index], loader)
        if parallel.is_last_stage:
            self._read_last = _load_last_reader(loader)

    def bind(self, arena: Arena) -> None:
        for layer, sublayer in self._sublayers.items():
            sublayer.mixer.bind(arena, layer)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The forward pass. It fills the KV cache, and the last stage returns hidden states.

        After a row's hidden state comes the residual stream at each of the architecture's taps.
        """
        kernels = self._kernels
        ranks = self._ranks
        model = self._model
        streams = torch.zeros(len(tokens), model.streams * model.hidden, device=tokens.device)
        tapped = {index: torch.zeros_like(streams) for index in model.taps or ()}
        own_rows = len(batch.spans[0].positions)
        passes_choices = model.shared_choices > 0 and own_rows > 0
        if ranks.parallel.stage:
            batch.tokens = tokens
            for each in (streams, *tapped.values()):
                ranks.from_previous_stage(each)
            if passes_choices:
                batch.chosen = tokens.new_zeros(own_rows, model.shared_choices, dtype=torch.int32)
                ranks.from_previous_stage(batch.chosen)
            x = streams.new_zeros(len(tokens), model.hidden, dtype=self._dtype)
        else:
            x = self._enter(tokens, batch)
        residual = Residual(streams, model.hidden, pending=x)
        deepstack = _deepstack(batch, model.hidden)
        for index, sublayer in self._sublayers.items():
            normed = sublayer.read(residual, batch)
            if index in tapped:
                tapped[index].copy_(streams)
            is_last = index == len(model.sublayers) - 1
            mix = sublayer.mixer.as_last if is_last else sublayer.mixer
            x = residual.pending = ranks.all_reduce(mix(normed, batch))
            if index in batch.hooks:
                batch.hooks[index]()
            if sublayer.post_norm is not None:
                kernels.norm_heads(x, sublayer.post_norm, model.eps)
            if (scale := sublayer.scale * sublayer.stream_scale) != 1:
                x *= scale
            if sublayer.stream_scale != 1:
                streams *= sublayer.stream_scale
            if batch.images and index in deepstack:
                streams[batch.images.rows] += deepstack[index]
        if not ranks.parallel.is_last_stage:
            for each in (residual.settle(), *tapped.values()):
                ranks.to_next_stage(each)
            if passes_choices:
                ranks.to_next_stage(batch.chosen)
            return streams
        hidden = self._read_last(residual, batch)
        tapped[len(model.sublayers)] = streams
        more = [tapped[index].to(hidden.dtype) for index in model.taps or ()]
        return torch.cat([hidden, *more], dim=1) if more else hidden

    def logits(self, hidden: Tensor, adapters: BatchAdapters | None = None) -> Tensor | None:
        """Every rank of the last stage must call this. Only the first gets the result."""
        assert self.head is not None
        return self.head.logits(hidden[:, : self._model.hidden].contiguous(), adapters)

    def _load_tables(self, loader: Loader) -> tuple[Embedding | None, Embedding | None]:
        return load_tables(loader)

    def _enter(self, tokens: Tensor, batch: Batch) -> Tensor:
        """What the residual stream starts from."""
        assert self.embedding is not None
        batch.tokens = tokens
        batch.embedded = self.embedding(tokens, batch.adapters)
        if images := batch.images:
            batch.embedded[images.rows] = images.features[:, : self._model.hidden]
        return batch.embedded


def _deepstack(batch: Batch, hidden: int) -> dict[int, Tensor]:
    """By sublayer, what is then added to the residual stream of an image's tokens.

    An image's features are its embedding, and then perhaps one such part for each of the first few
    layers. A layer is two sublayers.
    """
    parts = batch.images.features.split(hidden, dim=1)[1:] if batch.images else ()
    return {2 * layer + 1: part for layer, part in enumerate(parts)}


def _load(sublayer: Sublayer, loader: Loader) -> _Loaded:
    hidden = loader.architecture.hidden
    stream_scale = sublayer.stream_scale
    connection = sublayer.connection.load(loader, is_last=False) if sublayer.connection else None
    return _Loaded(
        reader(loader, connection, loader.norm(sublayer.norm, hidden) if sublayer.norm else None),
        sublayer.mixer.load(loader),
        loader.norm(sublayer.post_norm, hidden)[None] if sublayer.post_norm else None,
        sublayer.scale,
        float(loader.vector(stream_scale, 1)) if stream_scale else 1.0,
    )


def _load_last_reader(loader: Loader) -> Reader:
    model = loader.architecture
    connection = norm = None
    if model.final_connection:
        connection = model.final_connection.load(loader, is_last=True)
    if model.final_norm:
        norm = loader.norm(model.final_norm, model.hidden) * model.logit_scale
    return reader(loader, connection, norm)
