"""Decode steps as CUDA graphs (on a CPU, tapes), one for each of a few batch sizes.

A graph holds the addresses of its inputs and of the arena. Which pages it touches is only data in
its block tables, so it stays valid when extents change pools.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from workers.engine.input_buffers import InputBuffers, Inputs
from workers.engine.steps import Span
from workers.models.decoder import Decoder
from workers.settings import WorkerSettings

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def batch_sizes(settings: WorkerSettings) -> list[int]:
    if (wanted := settings.graphs) is None:
        return []
    batch_slots = settings.batch_slots
    if settings.device == "cpu":
        # A tape cannot hold gloo's calls, and a larger step gains too little for its buffers.
        return list(range(1, min(batch_slots, 8) + 1)) if settings.ranks == 1 else []
    if wanted.batch_sizes:
        return sorted({min(size, batch_slots) for size in wanted.batch_sizes})
    most = min(wanted.max_batch_size or batch_slots, batch_slots)
    usual = (1, 2, 4, *range(8, 128, 8), *range(128, most, 32))
    return [*(size for size in usual if size < most), most]


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: Inputs
    replay: Callable[[], Tensor]


class DecodeGraphs:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._padding = bool(settings.graphs and settings.graphs.padding)
        self._graphs: dict[int, _Graph] = {}
        self._sizes: list[int] = []

    def capture(
        self, model: Decoder, buffers: InputBuffers, capture: Capture, longest: int
    ) -> None:
        """Every rank calls this at once. `longest` is the most tokens that a sequence can have."""
        layout, sizes = buffers.arena.layout, batch_sizes(self._settings)
        widths = [1 if g.recurrent else -(-longest // layout.block_tokens) for g in layout.groups]
        for size in reversed(sizes):  # The smaller ones fit in the memory of the largest.
            inputs = buffers.prepare([], None, padded_to=size)
            spans = zip(inputs.spans, widths, strict=True)
            wide = [
                replace(each, block_tables=each.block_tables.new_zeros(size, n))
                for each, n in spans
            ]
            self._graphs[size] = _capture(model, replace(inputs, spans=wide), capture)
        self._sizes = sizes

    def size_for(self, spans: Sequence[Span]) -> int:
        """The size of the graph that can run this step, or zero. All ranks get one answer."""
        index = bisect.bisect_left(self._sizes, len(spans))
        if index == len(self._sizes) or any(len(span.tokens) > 1 for span in spans):
            return 0
        return self._sizes[index] if self._padding or self._sizes[index] == len(spans) else 0

    def run(self, inputs: Inputs) -> Tensor:
        """`inputs` must be padded to `size_for`."""
        graph = self._graphs[len(inputs.tokens)]
        graph.inputs.tokens.copy_(inputs.tokens)
        graph.inputs.spans[0].positions.copy_(inputs.spans[0].positions)  # The groups share them.
        for static, spans in zip(graph.inputs.spans, inputs.spans, strict=True):
            # Stale columns from earlier steps lie past every sequence's end, so none is read.
            static.block_tables[:, : spans.block_tables.shape[1]].copy_(spans.block_tables)
        if graph.inputs.rows is not None and inputs.rows is not None:
            graph.inputs.rows.copy_(inputs.rows)
        return graph.replay()


def _capture(model: Decoder, inputs: Inputs, capture: Capture) -> _Graph:
    return _Graph(inputs, capture(lambda: model(inputs.tokens, inputs.batch())))
