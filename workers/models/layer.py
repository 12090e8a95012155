"""What the loaded mixers have in common."""

import torch
from torch import Tensor

from workers.arena import Arena
from workers.kernels import Spans
from workers.models.batch import Batch
from workers.models.loader import Loader
from workers.models.rope import Rope


def sigmoid(x: Tensor) -> Tensor:
    """In float32, torch's last bit depends on where in a tensor an element lies."""
    return x.double().sigmoid().float()


class Angles:
    """The cosines and sines of a step's positions. Layers with the same RoPE compute them once."""

    def __init__(self, rope: Rope, loader: Loader) -> None:
        is_long = loader.architecture.is_long(loader.parallel.settings.max_seq_len)
        frequencies = rope.long_frequencies if is_long else rope.frequencies
        self._rope = rope
        self._frequencies = torch.tensor(frequencies, device=loader.device)
        self._axes = torch.tensor(rope.axes, device=loader.device) if rope.axes else None

    def __call__(self, batch: Batch) -> Tensor:
        if self._rope not in batch.angles:
            if self._axes is None or batch.rope_positions is None:
                positions = batch.spans[0].positions[:, None]
            else:
                positions = batch.rope_positions.index_select(1, self._axes)
            batch.angles[self._rope] = self._at(positions)
        return batch.angles[self._rope]

    def of_runs(self, runs: Spans, run_tokens: int) -> Tensor:
        """Those of each run's first token. The positions of `runs` number the runs."""
        key = self._rope, run_tokens
        return runs.once(key, lambda: self._at(runs.positions[:, None] * run_tokens))

    def _at(self, positions: Tensor) -> Tensor:
        radians = positions * self._frequencies
        angles = torch.cat([radians.cos(), radians.sin()], dim=1)
        return angles if self._rope.gain == 1 else angles.mul_(self._rope.gain)


class Growth:
    """Queries grow by `rate` times the log of how many periods their position has begun."""

    def __init__(self, rate: float, period: int, loader: Loader, lead: int = 0) -> None:
        """Each period but the first begins `lead` positions early."""
        periods = torch.arange((loader.architecture.max_positions + lead) // period + 1)
        self._factors = (1 + rate * periods.log1p()).to(loader.device)[:, None]
        self._period = period
        self._lead = lead

    def __call__(self, queries: Tensor, positions: Tensor) -> None:
        queries.mul_(self._factors[(positions + self._lead) // self._period])


class ShardedNorm:
    """An RMS norm over a vector of which each rank has a part, or a copy of one."""

    def __init__(self, weight: Tensor, loader: Loader, vectors: int = 1) -> None:
        """With several `vectors`, each is shared by as many neighbouring ranks."""
        shard = loader.parallel.shard
        self._ranks = loader.ranks
        self._weight = weight
        self._eps = loader.architecture.eps
        self._is_shared = shard.count > 1
        self._ours = shard.heads(vectors).start
        self._spread = torch.eye(vectors, device=loader.device)[self._ours] * vectors / shard.count

    def __call__(self, x: Tensor) -> None:
        # On a GPU the sum's order depends on the batch. From float64, rounding hides that.
        means = x.double().square().mean(1, keepdim=True).float() * self._spread
        means = self._ranks.all_reduce(means) if self._is_shared else means
        x.mul_(self._weight / (means[:, self._ours, None] + self._eps).sqrt())


class Layer:
    def bind(self, arena: Arena, layer: int) -> None:
        """Find its KV cache or recurrent state, if any. The arena is made after the weights."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's partial result, which the caller all-reduces."""
        raise NotImplementedError

    def as_last(self, x: Tensor, batch: Batch) -> Tensor:
        """Run as a model's last sublayer. Rows outside `batch.read_rows` may be left as zeros."""
        return self(x, batch)


class StatefulLayer(Layer):
    """Under attention data parallelism, it mixes only the rows whose state is on this rank."""

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.rows is None:
            return self.mix(x, batch)
        out = x.new_zeros(len(x) + 1, x.shape[1])
        if len(batch.rows):
            rows = batch.rows.clamp(max=len(x) - 1)
            of_all_rows = batch.adapters
            batch.adapters = of_all_rows.of_rows(rows) if of_all_rows else None
            out[batch.rows] = self.mix(x[rows], batch).to(x.dtype)
            batch.adapters = of_all_rows
        return out[:-1]
