"""The batch, as the layers of a model see it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from workers.kernels import Spans
from workers.models.rope import Rope

# By sublayer: what to call once it has been launched.
Hooks = Mapping[int, Callable[[], None]]


class Batch:
    """What the layers of one step share."""

    def __init__(self, spans: Sequence[Spans], rows: Tensor | None, hooks: Hooks) -> None:
        self.spans = spans  # for each group
        # Under attention data parallelism, this DP rank's rows. Padding is one past the last row.
        self.rows = rows
        self.hooks = hooks
        self.tokens = self.embedded = torch.empty(0)  # The first stage sets them.
        self.chosen = torch.empty(0)  # for each of this rank's rows, by the last indexer
        self.angles: dict[Rope, Tensor] = {}
