"""Blocks that a load is to bring, from a peer's cache or from disk."""

from workers.kv.connectors import Block


class LoadConnector:
    """For one load. It notes the pages. Any of the blocks may turn out not to be there."""

    def __init__(self) -> None:
        self.pages: dict[Block, int] = {}

    def has(self, block: Block) -> bool:
        return True

    def claim(self, block: Block) -> None:
        """Another process decides what it evicts, so nothing can be kept."""

    def fill(self, block: Block, page: int) -> None:
        self.pages[block] = page
