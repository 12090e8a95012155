"""Says which tokens would write one of a request's `bad_words`, however the word is cut up.

The ban is on the answer's bytes. A ban on runs of tokens would miss most spellings: a tab is also
in the tokens for two tabs, and for a newline and a tab.

One kind of occurrence is let through. A single token may go on with the word's letters or digits,
before or after it, since that token is another word. So a ban on "cat" forbids " cat", "cat," and
"c" followed by "at", and allows the token " category".

A control token, such as `<|im_end|>` or `</think>`, is no text of the answer. Only a word that has
the whole of it bans it, so a ban on "end" still lets the answer end.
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
_NOT_UTF8 = b"\xff"  # No word has this byte.
# Each range of bytes is from its first, up to but not including its second.
_NOT_ALPHANUMERIC = ((b"", b"0"), (b":", b"A"), (b"[", b"a"), (b"{", _NOT_UTF8))
_ANYTHING = ((b"", _NOT_UTF8),)
_REMEMBERED_BEGINNINGS = 256

Tokens = NDArray[np.int32]


def _tails(text: bytes) -> list[bytes]:
    """The text from each of its pieces on. The first is the whole text."""
    return [text[piece.start() :] for piece in _PIECE.finditer(text)]


class TokenIndex:
    """Finds the tokens that have a given text in them, and do not go on with its letters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.longest = max(map(len, vocabulary.tokens))
        self.controls = vocabulary.special | vocabulary.marks
        self._control_by_text = {vocabulary.tokens[token]: token for token in self.controls}
        texts = [
            b"" if token in self.controls else text for token, text in enumerate(vocabulary.tokens)
        ]
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self._ordered_tokens = np.array(order, np.int32)
        self._ordered_texts = [texts[token] for token in order]
        # All the texts in a row, each with a separator after it.
        self._bytes = np.frombuffer(_NOT_UTF8.join(texts) + _NOT_UTF8, np.uint8)
        self._token_ends = np.cumsum([len(text) + 1 for text in texts])
        is_alphanumeric = np.array([bytes([byte]).isalnum() for byte in range(256)])[self._bytes]
        # An edge is any place but between two letters or digits.
        self._is_edge = ~(is_alphanumeric & np.roll(is_alphanumeric, 1))
        edges = np.flatnonzero(self._is_edge).astype(np.int32)
        edges = edges[np.argsort(self._bytes[edges], kind="stable")]
        self._edges_by_byte = np.split(edges, np.searchsorted(self._bytes[edges], range(1, 256)))

    def containing(self, texts: list[bytes]) -> list[Tokens]:
        """Texts that begin alike share the search for that beginning."""
        found = []
        ends_of: dict[bytes, NDArray[np.int32]] = {}  # of each beginning's occurrences
        for text in texts:
            ends = self._edges_by_byte[text[0]] + 1
            for length in range(2, len(text) + 1):
                if (beginning := text[:length]) not in ends_of:
                    ends_of[beginning] = ends[self._bytes[ends] == beginning[-1]] + 1
                ends = ends_of[beginning]
                if not len(ends):
                    break
            ends = ends[self._is_edge[ends]]
            found.append(np.searchsorted(self._token_ends, ends, side="right").astype(np.int32))
            found += self._control(text)
        return found

    def starting_with(self, text: bytes) -> list[Tokens]:
        if not _has_prefix(self._ordered_texts, text):
            return self._control(text)
        followers = _NOT_ALPHANUMERIC if text[-1:].isalnum() else _ANYTHING
        return self._control(text) + [
            self._ordered_tokens[_between(self._ordered_texts, text + low, text + high)]
            for low, high in followers
        ]

    def _control(self, text: bytes) -> list[Tokens]:
        """The control token that is this very text, if there is one."""
        token = self._control_by_text.get(text)
        return [] if token is None else [np.array([token], np.int32)]


class BadWords:
    """One list of words. Every row that has the list shares this."""

    def __init__(self, words: Iterable[bytes], index: TokenIndex) -> None:
        self._words = sorted(words)
        self._index = index
        self.always_banned = _joined(index.containing(self._words))
        self.completing = functools.lru_cache(_REMEMBERED_BEGINNINGS)(self._completing)

    def advance(self, begun: frozenset[bytes], token: int) -> frozenset[bytes]:
        """`begun` has the beginnings of words that the answer ends with. Add a token to it."""
        vocabulary = self._index.vocabulary
        if token >= len(vocabulary.tokens):
            return begun  # The model has more tokens than its tokenizer, and these write nothing.
        text = vocabulary.tokens[token]
        is_control = token in self._index.controls
        endings = [beginning + text for beginning in begun]
        endings += [text] if is_control else _tails(text)
        after = frozenset(ending for ending in endings if _has_prefix(self._words, ending))
        # A control token may be left out of the answer, so a word could go on across it.
        return after | begun if is_control else after

    def _completing(self, beginning: bytes) -> Tokens:
        """The tokens that would end a word, after this beginning of it."""
        found: list[Tokens] = []
        for word in self._words[_between(self._words, beginning, beginning + _NOT_UTF8)]:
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
