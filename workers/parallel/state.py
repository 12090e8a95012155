"""What each rank holds under tensor, pipeline and data parallelism."""

from dataclasses import dataclass

from transceiver.layout import Shard
from workers.settings import WorkerSettings


@dataclass(frozen=True)
class ParallelState:
    rank: int
    settings: WorkerSettings
    sublayers: int

    @property
    def stage(self) -> int:
        return self.rank // self.settings.tensor_parallel

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.settings.pipeline_parallel - 1

    @property
    def index(self) -> int:
        """Among the ranks of its stage."""
        return self.rank % self.settings.tensor_parallel

    @property
    def dp_rank(self) -> int:
        return self.index % self.settings.dp_size

    @property
    def layers(self) -> range:
        return cut(self.sublayers, self.stage, self.settings.pipeline_parallel)

    @property
    def shard(self) -> Shard:
        """Its share of attention and Mamba. A DP rank has all the heads, for its own sequences."""
        slices = self.settings.tensor_parallel // self.settings.dp_size
        end = Shard().end_layer if self.is_last_stage else self.layers.stop  # A drafter is last.
        return Shard(self.layers.start, end, self.index % slices, slices)

    def share(self, total: int) -> range:
        """Its share of the vocabulary, of an MLP's width, or of the experts."""
        return cut(total, self.index, self.settings.tensor_parallel)


def cut(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
