"""Keeps a client's text from becoming the control tokens that a chat template writes.

Before the template runs, a guard goes after each of the client's characters that could begin a
control token, so that none can form even if the template cuts or joins the text. The tokens that
are whole afterwards are the template's own. They are swapped for secret names, the guards come out,
and the result goes to a tokenizer that knows the control tokens only by those names.
"""

import itertools
import secrets
import string
from collections.abc import Collection, Iterable
from typing import Any

import msgspec
import regex
import tokenizers

from router.errors import ApiError

MAX_GUARDS = 1 << 20


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, controls: Collection[int]) -> None:
        added = tokenizer.get_added_tokens_decoder()
        # A guard goes inside a token, so it cannot protect a token of one character.
        self._controls = {token for token in controls if len(added[token].content) > 1}
        secret = secrets.token_hex(8)
        self._guard = f"g{secrets.token_hex(6)}"
        self._names = {added[token].content: f"{secret}{token}z" for token in self._controls}
        self._whole = regex.compile(_any_of(self._names))
        # Guarding a letter would also change the roles and keys that a template looks for.
        self._starts = {name[0] if name[0] in string.punctuation else name for name in self._names}
        self._renamed = renamed = tokenizers.Tokenizer(tokenizer.model)  # They share the model.
        renamed.normalizer, renamed.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        names = {token: self._names.get(a.content, a.content) for token, a in added.items()}
        states = (added[token].__getstate__() | {"content": name} for token, name in names.items())
        renamed.add_tokens([tokenizers.AddedToken(**state) for state in states])
        self._ids = {renamed.token_to_id(name): token for token, name in names.items()}
        self._lookalikes = self._controls - self._ids.keys()

    def check_size(self, value: object) -> None:
        """Each guard lengthens the text, so their number has a limit."""
        encoded = msgspec.json.encode(value)
        if sum(encoded.count(start.encode()) for start in self._starts) > MAX_GUARDS:
            raise ApiError(f"messages have over {MAX_GUARDS} characters such as <.", "messages")

    def guard(self, value: Any, but: Collection[str] = ()) -> Any:
        """A copy of a JSON value, in which no string or key can become a control token."""
        if isinstance(value, list):
            return [self.guard(each, but) for each in value]
        if isinstance(value, dict):
            return {self._guard_key(key): self.guard(each, but) for key, each in value.items()}
        if isinstance(value, str):
            for start in self._starts:
                value = value.replace(start, start[0] + self._guard + start[1:])
            for tag in filter(None, but):
                value = value.replace(self.guard(tag), tag)
        return value

    def _guard_key(self, key: str) -> str:
        """Some templates write a schema's keys between angle brackets."""
        is_tag = not key.isidentifier() and (f"<{key}>" in self._names or ">" in key)
        return self._guard * is_tag + self.guard(key)

    def unguard(self, text: str) -> str:
        return text.replace(self._guard, "")

    def encode(self, guarded: str) -> list[int]:
        text = self._whole.sub(lambda match: self._names[match[0]], guarded, concurrent=True)
        text = self.unguard(text)
        (encoding,) = self._renamed.encode_batch_fast([text], add_special_tokens=False)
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
