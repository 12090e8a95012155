"""Connectors: the places, other than the device itself, that a sequence's KV blocks can come from.

A connector answers two questions: whether it has a block, and to fill a page with it. When the KV
cache manager reserves pages for a sequence, it asks the connectors in turn for each block that the
device lacks. `host.py` has the blocks that were evicted to host memory. `peer.py` has all of a
prompt's blocks, since its worker computes them. `load.py` has those that a peer's cache or the disk
is thought to have.
"""

from typing import NamedTuple, Protocol


class Block(NamedTuple):
    """One entry of a sequence's block tables."""

    group: int
    place: int  # in the group's block table
    key: bytes | None  # None if it cannot be shared, as a block that is not full cannot


class Connector(Protocol):
    def has(self, block: Block) -> bool: ...

    def claim(self, block: Block) -> None:
        """Keep a block that it has until `fill` is called, whatever is evicted meanwhile."""

    def fill(self, block: Block, page: int) -> None:
        """Begin to put the block into this page, which the caller holds."""
