"""Turns one rank's share of a checkpoint's weights into what the kernels take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.kernels import Kernels, Matrix
from workers.models.architecture import Architecture
from workers.models.checkpoint import Checkpoint
from workers.models.linear import Linear
from workers.parallel.state import ParallelState

_Read = Callable[[], Tensor]


@dataclass(frozen=True)
class Rows:
    """Some outputs of a projection that has `total`."""

    name: str
    total: int
    taken: slice


def elements(heads: range, size: int = 1, after: int = 0) -> slice:
    """The elements of some heads, in an array whose heads of `size` start at `after`."""
    return slice(after + heads.start * size, after + heads.stop * size)


@dataclass
class Loader:
    architecture: Architecture
    checkpoint: Checkpoint
    kernels: Kernels
    dtype: torch.dtype
    parallel: ParallelState
    device: torch.device
    place: Callable[[_Read], Tensor]  # It makes a packed matrix, or finds it made.
    matrix_bytes: int = 0

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.device, torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Tensor:
        return self.vector(f"{name}.weight", size) + self.architecture.norm_offset

    def column_parallel(self, parts: Sequence[Rows], bias: bool = False) -> Linear:
        """Stack rows of projections of the hidden state into a single product."""
        biases = [self.vector(f"{p.name}.bias", p.total)[p.taken] for p in parts if bias]
        return self._linear(
            [self._rows(parts)], _outputs(parts), torch.cat(biases) if bias else None
        )

    def row_parallel(self, name: str, inputs: int, taken: slice, bias: bool = False) -> Linear:
        """Take columns of a projection. The results are all-reduced, so one rank has the bias."""
        hidden = self.architecture.hidden
        added = self.vector(f"{name}.bias", hidden) if bias and taken.start == 0 else None
        return self._linear([self._columns(name, inputs, taken)], hidden, added)

    def experts(self, ups: list[list[Rows]], downs: list[str], width: int) -> tuple[Linear, Linear]:
        """The two products of whole experts, each stacked along a leading axis."""
        reads = [self._columns(name, width, slice(None)) for name in downs]
        up = self._linear(list(map(self._rows, ups)), _outputs(ups[0]), None, stacked=True)
        return up, self._linear(reads, self.architecture.hidden, None, stacked=True)

    def _rows(self, parts: Sequence[Rows]) -> _Read:
        hidden = self.architecture.hidden
        reads = [
            (self.checkpoint.claim(f"{p.name}.weight", p.total, hidden), p.taken) for p in parts
        ]

        def read_all() -> Tensor:
            weights = [read()[taken] for read, taken in reads]
            return torch.cat(weights) if weights[1:] else weights[0]  # `cat` would copy a lone one.

        return read_all

    def _columns(self, name: str, inputs: int, taken: slice) -> _Read:
        read = self.checkpoint.claim(f"{name}.weight", self.architecture.hidden, inputs)
        return lambda: read()[:, taken]

    def _linear(
        self, reads: list[_Read], outputs: int, bias: Tensor | None, stacked: bool = False
    ) -> Linear:
        def pack(read: _Read) -> Tensor:
            return self.kernels.pack(read().to(self.dtype).contiguous().to(self.device), None).data

        def make() -> Tensor:
            first = pack(reads[0])
            if not stacked:
                return first
            data = first.new_empty(len(reads), *first.shape)  # filled as the experts are read
            for index, read in enumerate(reads):
                data[index] = pack(read) if index else first
            return data

        data = self.place(make)
        self.matrix_bytes += data.nbytes
        bias = None if bias is None else bias.to(self.kernels.activation_dtype(self.dtype))
        return Linear(self.kernels, Matrix(data, outputs, bias))


def _outputs(parts: Sequence[Rows]) -> int:
    return sum(len(range(part.total)[part.taken]) for part in parts)
