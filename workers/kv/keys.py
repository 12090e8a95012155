"""A sequence's block keys, by which its blocks are found in any cache.

`workers/protocol.py` defines a key, since routers compute the same ones. The first key follows from
`root_key`, and each later one from the key before it. So a key covers all the tokens up to its
block's end, and everything else that decides the block's bytes.
"""

from workers.protocol import block_key


class Prefix:
    """A sequence's tokens, which only ever grow, and the keys of their blocks."""

    def __init__(self, tokens: list[int], block_tokens: int, root: bytes) -> None:
        self.tokens = tokens
        self._block_tokens = block_tokens
        self._chain = [root]

    def key(self, place: int) -> bytes:
        """The key of a full block, and of a recurrent state that is taken at its end."""
        chain = self._chain
        while len(chain) <= place + 1:
            stop = len(chain) * self._block_tokens
            assert stop <= len(self.tokens)
            chain.append(block_key(chain[-1], self.tokens[stop - self._block_tokens : stop]))
        return chain[place + 1]

    def copy(self) -> "Prefix":
        other = Prefix(self.tokens.copy(), self._block_tokens, self._chain[0])
        other._chain = self._chain.copy()
        return other
