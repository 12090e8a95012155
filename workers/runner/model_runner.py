"""Runs a model over the persistent batch, from a graph where there is one, and draws its tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from workers import kernels
from workers.devices import Device
from workers.models.decoder import Decoder
from workers.runner.band_reports import BandReports
from workers.runner.batch import PersistentBatch, pack, unpack
from workers.runner.draws import hidden_rows
from workers.runner.graphs import Capture, ForwardPass, Graphs
from workers.runner.image_feed import ImageFeed
from workers.runner.sampler import Prepared, ReadLogprobs, Sampler
from workers.settings import WorkerSettings
from workers.steps import Forward, draft_lengths

# Logits for a whole prompt, or for every sample of a batch, would take gigabytes.
LOGITS_AT_ONCE = 256


class ModelRunner:
    """A rank has one for the target, and one for any draft model. They share all but the model."""

    def __init__(
        self,
        model: Decoder,
        batch: PersistentBatch,
        sampler: Sampler | None,
        device: Device,
        settings: WorkerSettings,
        bands: BandReports | None,
    ) -> None:
        self.model = model
        self.batch = batch
        self.sampler = sampler
        self.graphs = Graphs(settings, bands)
        self.images: ImageFeed | None = None  # A drafter reads none.
        self._bands = bands
        self._device = device

    def capture(self, capture: Capture, longest: int) -> None:
        self.graphs.capture(self.model, self.batch, capture, longest)

    def forward(self, step: Forward) -> Tensor:
        """The hidden states last until the next call, and may have rows of padding."""
        return self._run(step, self.model, self.graphs)

    def _run(self, step: Forward, model: ForwardPass, graphs: Graphs) -> Tensor:
        if self.images:
            self.images.run_slice(step)
        graph = None if step.image_runs else graphs.find(step)
        packed, shape = self.batch.upload(step, graph.shape if graph else None)
        if self._bands:
            self._bands.watch = step.watch
        if graph:
            return graphs.run(graph, packed)
        hooks = self._bands.hooks if self._bands and step.watch else {}
        tokens, batch = self.batch.inputs(packed, shape, hooks)
        if self.images and step.image_runs:
            batch.images = self.images.rows_of(step, self.batch.is_ours)
        if step.reads_only_ends and len(step.tokens) > len(step.rows):
            ends = hidden_rows(step.counts, draft_lengths(step), np.arange(len(step.rows)))
            batch.read_rows = self._device.upload(ends)
        return model(tokens, batch)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor | None:
        """After some rows of the last step. Only the stage's first rank gets them."""
        return self.model.logits(hidden.index_select(0, rows))

    def draw(
        self,
        hidden: Tensor,
        rows: np.ndarray,
        prepared: Prepared | None,
        out: Tensor,
        reports: bool = True,
    ) -> dict[int, ReadLogprobs]:
        """A token after each of these rows. Only the rank that samples has `prepared` its draws."""
        if not (self.sampler and prepared):
            indices = self._device.upload(rows)
            for part in logit_parts(len(rows)):
                self.logits(hidden, indices[part])
            return {}
        arrays = rows, prepared.draws.ravel(), prepared.masks.ravel(), prepared.counted
        sizes = [len(each) for each in arrays]
        indices, draws, masks, counted = unpack(self._device.upload(pack(arrays, sizes)), sizes)
        draws = draws.view(prepared.draws.shape)
        masks = masks.view(prepared.masks.shape)
        self.sampler.count(counted)
        reads = {}
        parts = zip(logit_parts(len(rows)), *map(_in_parts, (indices, draws, out)), strict=True)
        for part, its_indices, its_draws, its_out in parts:
            logits = self.logits(hidden, its_indices)
            assert logits is not None
            asking = prepared.draws[part, kernels.ROW] if reports else rows[:0]
            reads[part.start] = self.sampler.sample(logits, asking, its_draws, masks, its_out)
        return reads


def _in_parts(tensor: Tensor) -> Sequence[Tensor]:
    """Its `logit_parts`. Even a view takes microseconds, and most steps have one part."""
    return tensor.split(LOGITS_AT_ONCE) if tensor.shape[0] > LOGITS_AT_ONCE else (tensor,)


def logit_parts(rows: int) -> list[slice]:
    return [slice(start, start + LOGITS_AT_ONCE) for start in range(0, rows, LOGITS_AT_ONCE)]
