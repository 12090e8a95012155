"""Keeps a client's text from becoming the control tokens that a chat template writes.

Before the template runs, a guard goes inside every control token that the client spelled. Those
that are whole afterwards are the template's own. They are swapped for secret names, the guards come
out, and the result goes to a tokenizer that knows the control tokens only by those names.
"""

import itertools
import secrets
from collections.abc import Collection, Iterable
from typing import Any

import regex
import tokenizers

from router.errors import ApiError

MAX_SPELLED = 1 << 16


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, controls: Collection[int]) -> None:
        added = tokenizer.get_added_tokens_decoder()
        # One character has no inside for a guard.
        self._controls = {token for token in controls if len(added[token].content) > 1}
        secret = secrets.token_hex(8)
        self._guard = f"g{secrets.token_hex(6)}"
        self._names = {added[token].content: f"{secret}{token}z" for token in self._controls}
        self._whole = regex.compile(_any_of(self._names))
        self._start = regex.compile(f"(?=({_any_of(self._names)})).", regex.DOTALL)
        self._renamed = renamed = tokenizers.Tokenizer(tokenizer.model)  # They share the model.
        renamed.normalizer, renamed.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        names = {token: self._names.get(a.content, a.content) for token, a in added.items()}
        renamed.add_tokens(
            [
                tokenizers.AddedToken(**added[token].__getstate__() | {"content": name})
                for token, name in names.items()
            ]
        )
        self._ids = {renamed.token_to_id(name): token for token, name in names.items()}
        self._lookalikes = self._controls - self._ids.keys()

    def guard(self, value: Any, but: Collection[str] = ()) -> Any:
        """A copy of a JSON value, in which no string or key has a whole control token."""
        count = itertools.count(1)

        def insert(match: regex.Match[str]) -> str:
            if next(count) > MAX_SPELLED:
                raise ApiError(f"messages spell over {MAX_SPELLED} special tokens.", "messages")
            return match[0] if match[1] in but else match[0] + self._guard

        def copy(item: Any) -> Any:
            match item:
                case str():
                    return self._start.sub(insert, item, concurrent=True)
                case list():
                    return [copy(each) for each in item]
                case dict():
                    return {copy(key): copy(each) for key, each in item.items()}
            return item

        return copy(value)

    def unguard(self, text: str) -> str:
        return text.replace(self._guard, "")

    def encode(self, guarded: str) -> list[int]:
        text = self._whole.sub(lambda match: self._names[match[0]], guarded, concurrent=True)
        (encoding,) = self._renamed.encode_batch_fast(
            [self.unguard(text)], add_special_tokens=False
        )
        tokens = []
        for token in encoding.ids:
            if token in self._lookalikes:  # Some models can also reach one by merging pieces.
                letters = map(self._renamed.model.tokenize, self._renamed.id_to_token(token) or "")
                tokens += [piece.id for pieces in letters for piece in pieces]
            else:
                tokens.append(self._ids.get(token, token))
        return tokens


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these. Shared beginnings stand once, or 1,000 would be slow."""
    ordered = sorted(words)
    branches = [
        regex.escape(first) + _any_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
