"""Turns a step's spans into the model's input tensors: tokens, positions and block tables."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from transceiver.layout import SCRATCH
from workers.arena import Arena
from workers.devices import Device
from workers.engine.steps import Span
from workers.kernels import Spans
from workers.models.layer import Batch
from workers.parallel.state import ParallelState

# Triton compiles a kernel anew for an array that does not start at a multiple of 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True, slots=True)
class Drawn:
    """The tokens of the step last sampled, which the host may not have seen yet."""

    tokens: Tensor
    by_span: Mapping[int, int]


@dataclass(frozen=True, slots=True)
class Inputs:
    tokens: Tensor
    spans: list[Spans]  # for each group
    rows: Tensor | None  # this DP rank's, under attention data parallelism

    def batch(self) -> Batch:
        return Batch(self.spans, self.rows)


@dataclass(frozen=True)
class InputBuffers:
    arena: Arena
    parallel: ParallelState
    device: Device

    def prepare(self, spans: Sequence[Span], drawn: Drawn | None, padded_to: int = 0) -> Inputs:
        """A padding row is the first token of a sequence whose pages are all scratch."""
        tokens: list[int] = []
        rows: list[int] = []
        carried, sources = [], []
        for span in spans:
            if span.dp_rank == self.parallel.dp_rank:
                rows += range(len(tokens), len(tokens) + len(span.tokens))
            if drawn and span.carried_from is not None:
                carried.append(len(tokens))
                sources.append(drawn.by_span[span.carried_from])
            tokens += span.tokens
        groups = range(len(self.arena.layout.groups))
        ours = [span for span in spans if span.dp_rank == self.parallel.dp_rank]
        ours += [Span(0, [0], [[SCRATCH]] * len(groups))] * (padded_to - len(ours))
        tokens += [0] * (padded_to - len(tokens))
        rows += [len(tokens)] * (padded_to - len(rows))
        positions = [p for span in ours for p in range(span.start, span.start + len(span.tokens))]
        tables = [self._tables(ours, group) for group in groups if ours]
        fed, own, targets, draws, starts, at, *pages = self._upload(
            [tokens, rows, carried, sources, first_rows(ours), positions, *tables]
        )
        if drawn and carried:
            fed[targets] = drawn.tokens[draws].int()
        located = [Spans(starts, at, table.view(len(ours), -1)) for table in pages]
        return Inputs(fed, located, own if self.parallel.settings.dp_size > 1 else None)

    def _tables(self, spans: list[Span], group: int) -> ArrayLike:
        tables = [span.block_tables[group] for span in spans]
        pages = np.full((len(tables), max(map(len, tables))), SCRATCH)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table
        return self.arena.locate(group, pages).ravel()

    def _upload(self, parts: list[ArrayLike]) -> list[Tensor]:
        """All in one copy."""
        arrays = [np.asarray(part, np.int32) for part in parts]
        starts = [0, *itertools.accumulate(len(a) + -len(a) % _ALIGNMENT for a in arrays)]
        packed = np.zeros(starts.pop(), np.int32)
        places = [slice(start, start + len(a)) for start, a in zip(starts, arrays, strict=True)]
        for place, array in zip(places, arrays, strict=True):
            packed[place] = array
        uploaded = self.device.upload(packed)
        return [uploaded[place] for place in places]


def first_rows(spans: Sequence[Span]) -> list[int]:
    """Where each span starts, and then where the last ends."""
    return [0, *itertools.accumulate(len(span.tokens) for span in spans)]
