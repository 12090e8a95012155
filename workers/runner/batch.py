"""The persistent batch: block tables stay on the device, and a step sends only what changed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workers.arena import Arena
from workers.devices import Device
from workers.kernels import Spans
from workers.models.batch import Batch, Hooks
from workers.parallel.state import ParallelState
from workers.steps import Forward, draft_lengths

# Triton compiles a kernel anew for an array that does not start at a multiple of 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True, slots=True)
class Shape:
    """The sizes of a step's input buffers."""

    tokens: int
    own_tokens: int  # Under attention data parallelism, a rank attends only for its own spans.
    own_spans: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the token ids, and this rank's token indices, positions, starts, rows and drafts."""
        tokens = self.own_tokens
        spans = self.own_spans
        return self.tokens, tokens, tokens, spans + 1, spans, spans


class PersistentBatch:
    def __init__(
        self, arena: Arena, parallel: ParallelState, device: Device, longest: int, sampled: Tensor
    ) -> None:
        """`sampled` is where the sampler leaves its tokens."""
        self._arena = arena
        self._parallel = parallel
        self._device = device
        self._sampled = sampled
        layout = arena.layout
        rows = parallel.settings.batch_slots
        blocks = -(-longest // layout.block_tokens)
        shape = len(layout.groups), rows, blocks + -blocks % _ALIGNMENT
        self._block_tables = torch.zeros(shape, dtype=torch.int32, device=device.torch_device)
        self._is_ours = np.ones(rows, bool)

    def upload(self, step: Forward, padded: Shape | None) -> tuple[Tensor, Shape]:
        """Apply the step's changes, and return its input buffers, all by one copy to the device."""
        for new in step.new_rows:
            self._is_ours[new.row] = new.dp_rank == self._parallel.dp_rank
        rows, starts, counts = np.array((step.rows, step.starts, step.counts), np.int32)
        own = np.flatnonzero(self._is_ours[rows].repeat(counts))
        drafted = draft_lengths(step)
        if self._parallel.settings.dp_size > 1:
            spans = np.array((rows, starts, counts, drafted))
            rows, starts, counts, drafted = spans[:, self._is_ours[rows]]
        ends = counts.cumsum()
        positions = np.arange(len(own)) + (starts + counts - ends).repeat(counts)
        shape = padded or Shape(len(step.tokens), len(own), len(rows))
        places, pages = self._changes(step)
        parts = (
            step.tokens,
            own,
            positions,
            np.concatenate([[0], ends]),
            rows,
            drafted,
            places,
            pages,
        )
        sizes = (*shape.sizes, len(places), len(places))
        packed = self._device.upload(pack(parts, sizes, (0, shape.tokens, 0, len(own), 0, 0, 0, 0)))
        if len(places):
            *_, on_device_places, on_device_pages = unpack(packed, sizes)
            self._block_tables.view(-1)[on_device_places] = on_device_pages
        return packed, shape

    def inputs(self, packed: Tensor, shape: Shape, hooks: Hooks) -> tuple[Tensor, Batch]:
        """What the model takes. It reads no value on the host, so a graph can hold it."""
        tokens, own, positions, starts, rows, drafted = unpack(packed, shape.sizes)
        carried = self._sampled.index_select(0, (-1 - tokens).clamp_(min=0))
        tables = self._block_tables.index_select(1, rows)
        spans = [Spans(starts, positions, tables[group], drafted) for group in range(len(tables))]
        batch = Batch(spans, own if self._parallel.settings.dp_size > 1 else None, hooks)
        # A row whose logits were not finite carries NO_TOKEN, which no embedding has.
        return torch.where(tokens < 0, carried.clamp_(min=0), tokens), batch

    def _changes(self, step: Forward) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices into the block tables, and the pages to put there."""
        entries = step.new_blocks + [
            (group, new.row, place, page)
            for new in step.new_rows
            for group, table in enumerate(new.block_tables)
            for place, page in enumerate(table)
        ]
        groups, rows, places, pages = np.array(entries, np.int64).reshape(-1, 4).T
        for group in range(len(self._block_tables)) if entries else ():
            pages[groups == group] = self._arena.locate(group, pages[groups == group])
        _, height, width = self._block_tables.shape
        return (groups * height + rows) * width + places, pages


def pack(parts: Sequence[ArrayLike], sizes: Sequence[int], fills: Sequence[int]) -> np.ndarray:
    """One int32 array, in which each part is padded to its size with its fill."""
    packed = np.repeat(np.array(fills, np.int32), [size + -size % _ALIGNMENT for size in sizes])
    for start, part in zip(_starts(sizes), parts, strict=False):
        packed[start : start + len(part)] = part  # type: ignore[arg-type]
    return packed


def unpack(packed: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [
        packed[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)
    ]


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
