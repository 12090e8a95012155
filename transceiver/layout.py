"""The layout of the KV cache and recurrent state: where each piece lies in an arena."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import numpy.typing as npt
from msgspec import Struct

Integers = npt.NDArray[np.int64]

# Page 0 of every pool is scratch memory. In a block table it marks a position that has no block.
SCRATCH = 0


class Part(Struct, frozen=True):
    """One array of a layer's state, such as its keys."""

    name: str
    heads: int
    head_bytes: int


class Group(Struct, frozen=True):
    """Layers whose state is kept alike, in one pool.

    A page is ordered by layer, part and head. It is a KV block or, if the group is recurrent, a
    slot with one sequence's recurrent state.
    """

    layers: tuple[int, ...]
    parts: tuple[Part, ...]
    window: int | None = None
    recurrent: bool = False

    @property
    def page_bytes(self) -> int:
        return len(self.layers) * sum(part.heads * part.head_bytes for part in self.parts)

    def needed(self, tokens: int, block_tokens: int) -> range:
        """The positions in a block table that a sequence needs to go on after `tokens`."""
        if self.recurrent:
            return range(1)
        oldest = max(0, tokens + 1 - self.window) if self.window else 0
        return range(oldest // block_tokens, -(-tokens // block_tokens))


class Shard(Struct, frozen=True):
    """One rank's share of the state: a run of layers, and one of `count` slices of their heads."""

    first_layer: int = 0
    end_layer: int = 2**31
    index: int = 0
    count: int = 1

    def layers(self, group: Group) -> list[int]:
        return [layer for layer in group.layers if self.first_layer <= layer < self.end_layer]

    def heads(self, total: int) -> range:
        """Where there are fewer heads than slices, neighbouring slices hold the same head."""
        first = total * self.index // self.count
        return range(first, max(first + 1, total * (self.index + 1) // self.count))


class Layout(Struct, frozen=True, dict=True):
    """An arena is a row of equal extents, each holding whole pages of one pool at a time.

    A page's number names its extent, so an extent can change pools and no address changes.
    Page numbers do not depend on the shard, only bytes do, so all ranks share one block table.
    """

    groups: tuple[Group, ...]
    block_tokens: int
    shard: Shard = Shard()

    @cached_property
    def pages_per_extent(self) -> tuple[int, ...]:
        largest = max(group.page_bytes for group in self.groups)
        return tuple(largest // group.page_bytes for group in self.groups)

    @cached_property
    def page_bytes(self) -> tuple[int, ...]:
        return tuple(len(self.shard.layers(g)) * sum(self._part_bytes(g)) for g in self.groups)

    @cached_property
    def extent_bytes(self) -> int:
        sizes = zip(self.pages_per_extent, self.page_bytes, strict=True)
        return max(count * size for count, size in sizes)

    @cached_property
    def alignment(self) -> int:
        """Every page starts at a multiple of this many bytes."""
        return math.gcd(*self.page_bytes) or 1

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)

    def offsets(self, group: int, pages: Sequence[int] | Integers) -> Integers:
        """Where these pages start, in bytes from the start of the arena."""
        extents, places = np.divmod(np.asarray(pages, np.int64), self.pages_per_extent[group])
        return extents * self.extent_bytes + places * self.page_bytes[group]

    def within_page(self, group: int, layer: int, part: int) -> int:
        """Where this shard's first head of a part starts, in bytes from the start of a page."""
        sizes = self._part_bytes(self.groups[group])
        return self.shard.layers(self.groups[group]).index(layer) * sum(sizes) + sum(sizes[:part])

    def _part_bytes(self, group: Group) -> list[int]:
        return [len(self.shard.heads(part.heads)) * part.head_bytes for part in group.parts]
