"""Blocks from a peer: the context worker of a split request computes all that are missing."""

from workers.kv.connectors import Block


class PeerConnector:
    """For one prompt. It notes the pages, and `workers/kv/inbound.py` grants them all at once."""

    def __init__(self, groups: int) -> None:
        self.pages: tuple[dict[int, int], ...] = tuple({} for _ in range(groups))  # as in `Grant`

    @property
    def first_place(self) -> int:
        return min(place for pages in self.pages for place in pages)

    def has(self, block: Block) -> bool:
        return True

    def claim(self, block: Block) -> None:
        """A peer computes whatever it lacks, so there is nothing to keep."""

    def fill(self, block: Block, page: int) -> None:
        self.pages[block.group][block.place] = page
