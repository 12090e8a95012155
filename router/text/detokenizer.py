"""Incremental detokenizing, which gives only text that never has to be taken back.

The tokenizers library's DecodeStream does not serve: it holds back a run of stray bytes without
bound, at a cost that grows with each token. A test shows that.
"""

import itertools
from collections.abc import Container, Sequence

from router.text.tokenizer import BROKEN_CHARACTER, Prompt, Tokenizer

_CONTEXT_TOKENS = 6
_CHARACTER_TOKENS = 4  # No character has more bytes.
_MOST_PENDING_TOKENS = 4 * _CHARACTER_TOKENS


class Detokenizer:
    """How a token reads depends on the tokens before it, and a character may span several.

    So new tokens are decoded after a few earlier ones, the context, whose own text is then removed.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        skip_special: bool,
        kept: Container[int] = (),
    ) -> None:
        """The special tokens in `kept` are never skipped."""
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._kept = kept
        audible = (token for token in before[-_CONTEXT_TOKENS:] if not self._is_silent(token))
        # A context that starts inside a character would garble the byte tokens after it.
        self._context = list(itertools.dropwhile(self._starts_inside_character, audible))
        self._context_text = self._decode(self._context)
        self._pending: list[int] = []  # the tokens whose text is held back

    @property
    def is_holding(self) -> bool:
        return bool(self._pending)

    def add(self, token: int) -> str:
        if not self._pending and (text := self._tokenizer.fixed_text(token)):
            self._context = [token]
            self._context_text = text
            return text
        if self._is_silent(token):
            return ""
        self._pending.append(token)
        text = self.rest()
        may_end_inside_character = text.endswith(BROKEN_CHARACTER)
        if may_end_inside_character and len(self._pending) > _MOST_PENDING_TOKENS:
            # Only the last character can still change, and holding more would take ever longer.
            self._context = []
            self._pending = self._pending[-_CHARACTER_TOKENS:]
            self._context_text = self._decode(self._pending)[:-1]
            return text[:-1]
        if may_end_inside_character or not text:
            return ""
        self._context = self._pending
        self._context_text = self._decode(self._context)
        self._pending = []
        return text

    def rest(self) -> str:
        """The text of the tokens that `add` has held back."""
        whole = self._decode(self._context + self._pending)
        if whole.startswith(self._context_text):
            return whole[len(self._context_text) :]
        return self._decode(self._pending)  # A stray byte spoiled the character before it.

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _is_silent(self, token: int) -> bool:
        return self._tokenizer.is_silent(token, self._skip_special and token not in self._kept)

    def _starts_inside_character(self, token: int) -> bool:
        """Whether its first byte is one of UTF-8's continuation bytes."""
        spelling = self._tokenizer.token_bytes(token)
        return bool(spelling) and 0x80 <= spelling[0] < 0xC0


def prompt_with_text(tokenizer: Tokenizer, tokens: list[int], skip_special: bool) -> Prompt:
    """The text of a prompt that came as tokens, and where each of them starts in it."""
    detokenizer = Detokenizer(tokenizer, [], skip_special)
    pieces = [detokenizer.add(token) for token in tokens]
    offsets = list(itertools.accumulate(map(len, pieces[:-1]), initial=0))
    return Prompt(tokens, "".join(pieces) + detokenizer.rest(), offsets)
