"""What the loaded mixers have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Spans


class Batch:
    """What the layers of one step share."""

    def __init__(self, spans: Sequence[Spans], rows: Tensor | None) -> None:
        self.spans = spans  # for each group
        # Under attention data parallelism, this DP rank's rows. Padding is one past the last row.
        self.rows = rows
        self._angles: dict[tuple[float, ...], Tensor] = {}

    def angles(self, key: tuple[float, ...], frequencies: Tensor) -> Tensor:
        if (known := self._angles.get(key)) is None:
            radians = self.spans[0].positions[:, None] * frequencies
            known = self._angles[key] = torch.cat([radians.cos(), radians.sin()], dim=1)
        return known


class Layer:
    def bind(self, arena: Arena, layer: int) -> None:
        """Find its KV cache or recurrent state, if any. The arena is made after the weights."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's partial result, which the caller all-reduces."""
        raise NotImplementedError


class StatefulLayer(Layer):
    """Under attention data parallelism, it mixes only the rows whose state is on this rank."""

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.rows is None:
            return self.mix(x, batch)
        out = x.new_zeros(len(x) + 1, x.shape[1])
        if len(batch.rows):
            out[batch.rows] = self.mix(x[batch.rows.clamp(max=len(x) - 1)], batch).to(x.dtype)
        return out[:-1]
