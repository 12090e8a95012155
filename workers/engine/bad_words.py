"""Says which tokens would write one of a request's `bad_words`, however the word is cut up.

The ban is on the answer's bytes. A ban on runs of tokens would miss most spellings: a tab is also
in the tokens for two tabs, and for a newline and a tab.

One kind of occurrence is let through. A single token may go on with the word's letters or digits,
before or after it, since that token is another word. So a ban on "cat" forbids " cat", "cat," and
"c" followed by "at", and allows the token " category".
"""

import bisect
import functools
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from workers.vocabulary import Vocabulary

# A word may begin or end only at the edge of a piece. A piece is a run of ASCII letters and
# digits, or any other character.
_PIECE = re.compile(rb"[0-9A-Za-z]+|.[\x80-\xbf]*", re.DOTALL)
# Each range of bytes is from its first, up to but not including its second.
_NOT_ALPHANUMERIC = ((b"", b"0"), (b":", b"A"), (b"[", b"a"), (b"{", b"\xff"))
_ANYTHING = ((b"", b"\xff"),)  # No UTF-8 has this byte.
_REMEMBERED_BEGINNINGS = 256

Tokens = NDArray[np.int32]


def _tails(text: bytes) -> list[bytes]:
    """The text from each of its pieces on. The first is the whole text."""
    return [text[piece.start() :] for piece in _PIECE.finditer(text)]


class TokenIndex:
    """Finds the tokens that have a given text in them, by bisecting every token's sorted tails."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.longest = max(map(len, vocabulary.tokens))
        tails: list[bytes] = []
        owners: list[int] = []
        for token, text in enumerate(vocabulary.tokens):
            own = _tails(text)
            tails += own
            owners += [token] * len(own)
        order = sorted(range(len(tails)), key=tails.__getitem__)
        self._tails = [tails[at] for at in order]
        self._owners = np.array(owners, np.int32)[order]
        self._is_whole = (np.diff(owners, prepend=-1) != 0)[order]

    def containing(self, text: bytes) -> list[Tokens]:
        return [self._owners[found] for found in self._find(text)]

    def starting_with(self, text: bytes) -> list[Tokens]:
        return [self._owners[found][self._is_whole[found]] for found in self._find(text)]

    def _find(self, text: bytes) -> list[slice]:
        """The tails that start with the text, and do not go on with its letters or digits."""
        if not _has_prefix(self._tails, text):
            return []
        followers = _NOT_ALPHANUMERIC if text[-1:].isalnum() else _ANYTHING
        return [_between(self._tails, text + low, text + high) for low, high in followers]


class BadWords:
    """One list of words. Every row that has the list shares this."""

    def __init__(self, words: Iterable[bytes], index: TokenIndex) -> None:
        self._words = sorted(words)
        self._index = index
        found = [tokens for word in self._words for tokens in index.containing(word)]
        self.always_banned = _joined(found)
        self.completing = functools.lru_cache(_REMEMBERED_BEGINNINGS)(self._completing)

    def advance(self, begun: frozenset[bytes], token: int) -> frozenset[bytes]:
        """`begun` has the beginnings of words that the answer ends with. Add a token to it."""
        vocabulary = self._index.vocabulary
        if token >= len(vocabulary.tokens):
            return begun  # The model has more tokens than its tokenizer, and these write nothing.
        text = vocabulary.tokens[token]
        endings = [beginning + text for beginning in begun] + _tails(text)
        after = frozenset(ending for ending in endings if _has_prefix(self._words, ending))
        # A special token may be left out of the answer, so a word could go on across it.
        return after | begun if token in vocabulary.special else after

    def _completing(self, beginning: bytes) -> Tokens:
        """The tokens that would end a word, after this beginning of it."""
        found: list[Tokens] = []
        for word in self._words[_between(self._words, beginning, beginning + b"\xff")]:
            if 0 < len(word) - len(beginning) <= self._index.longest:
                found += self._index.starting_with(word[len(beginning) :])
        return _joined(found)


def _has_prefix(ordered: list[bytes], prefix: bytes) -> bool:
    at = bisect.bisect_left(ordered, prefix)
    return at < len(ordered) and ordered[at].startswith(prefix)


def _between(ordered: list[bytes], low: bytes, high: bytes) -> slice:
    return slice(bisect.bisect_left(ordered, low), bisect.bisect_left(ordered, high))


def _joined(found: list[Tokens]) -> Tokens:
    return np.unique(np.concatenate(found)) if found else np.zeros(0, np.int32)
