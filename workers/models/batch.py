"""The batch, as the layers of a model see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.adapters.bank import BatchAdapters
from workers.kernels import Spans
from workers.models.rope import Rope

# By sublayer: what to call once it has been launched.
Hooks = Mapping[int, Callable[[], None]]


@dataclass(frozen=True)
class ImageRows:
    """A step's placeholder tokens. Such a step never runs from a graph."""

    rows: Tensor  # int64 indices into the step's tokens
    features: Tensor  # a row for each of them
    # Each run of placeholders in this rank's own spans: its span, its first row, and its length.
    runs: list[tuple[int, int, int]]


class Batch:
    """What the layers of one step share."""

    def __init__(self, spans: Sequence[Spans], rows: Tensor | None, hooks: Hooks) -> None:
        self.spans = spans  # for each group
        # Under attention data parallelism, this DP rank's rows. Padding is one past the last row.
        self.rows = rows
        self.hooks = hooks
        self.tokens = torch.empty(0)
        self.embedded = torch.empty(0)  # Only the first stage sets it.
        self.chosen = torch.empty(0)  # for each of this rank's rows, by the last indexer
        self.read_rows: Tensor | None = None  # if only these rows' hidden states will be read
        self.images: ImageRows | None = None
        self.adapters: BatchAdapters | None = None  # if any row has one
        self.rope_positions: Tensor | None = None  # with M-RoPE: [this rank's row, axis]
        self.angles: dict[Rope, Tensor] = {}
