"""Keeps a client's text from becoming the control tokens that a chat template writes.

Before the template runs, a guard goes after each of the client's characters that could begin a
control token, so that none can form even if the template cuts or joins the text. The tokens that
are whole afterwards are the template's own. They are swapped for secret names, the guards come out,
and the result goes to a tokenizer that knows the control tokens only by those names.
"""

import itertools
import secrets
import string
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
import regex
import tokenizers

from router.errors import ApiError
from router.text.marks import NO_MATCH

MAX_GUARDS = 1 << 20


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, controls: Collection[int]) -> None:
        added = tokenizer.get_added_tokens_decoder()
        # A guard goes inside a token, so it cannot protect a token of one character.
        guardable = {token for token in controls if len(added[token].content) > 1}
        secret = secrets.token_hex(8)
        self._guard = f"g{secrets.token_hex(6)}"
        self._secret_names = {added[token].content: f"{secret}{token}z" for token in guardable}
        self._any_control = regex.compile(_any_of(self._secret_names))
        # The texts that get a guard after their first character. For a token that begins with a
        # letter it is the whole token. Guarding the letter would change a turn's roles and keys.
        self._starts = {
            text[0] if text[0] in string.punctuation else text for text in self._secret_names
        }

        names = {
            token: self._secret_names.get(each.content, each.content)
            for token, each in added.items()
        }
        self._renamed = _with_added_tokens_renamed(tokenizer, names)
        self._original_ids = {
            self._renamed.token_to_id(name): token for token, name in names.items()
        }
        # Control tokens that are in the model's own vocabulary too, so that merges can reach them.
        self._mergeable = guardable - self._original_ids.keys()

    def check_size(self, value: object, field: str) -> None:
        """Each guard lengthens the text, so their number has a limit."""
        encoded = msgspec.json.encode(value)
        guards = sum(encoded.count(start.encode()) for start in self._starts)
        if guards > MAX_GUARDS:
            raise ApiError(f"{field}: there are over {MAX_GUARDS} characters such as <.", field)

    def guard(self, value: Any, but: Collection[str] = ()) -> Any:
        """A copy of a JSON value in which no text can become a control token, `but` for these."""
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

    def unguard(self, text: str) -> str:
        return text.replace(self._guard, "")

    def encode(self, guarded: str) -> list[int]:
        """The tokens of a rendered template, in which only its own text forms control tokens."""
        names = self._secret_names
        renamed = self._any_control.sub(lambda match: names[match[0]], guarded, concurrent=True)
        text = self.unguard(renamed)
        (encoding,) = self._renamed.encode_batch_fast([text], add_special_tokens=False)
        tokens = []
        for token in encoding.ids:
            if token in self._mergeable:
                tokens += self._spelled_by_letter(token)
            else:
                tokens.append(self._original_ids.get(token, token))
        return tokens

    def _guard_key(self, key: str) -> str:
        """Some templates write a schema's keys between angle brackets, which could form a token."""
        may_complete_tag = f"<{key}>" in self._secret_names or ">" in key
        if may_complete_tag and not key.isidentifier():
            return self._guard + self.guard(key)
        return self.guard(key)

    def _spelled_by_letter(self, token: int) -> list[int]:
        text = self._renamed.id_to_token(token) or ""
        return [piece.id for letter in text for piece in self._renamed.model.tokenize(letter)]


def _with_added_tokens_renamed(
    tokenizer: tokenizers.Tokenizer, names: Mapping[int, str]
) -> tokenizers.Tokenizer:
    """The new tokenizer shares the old one's model, so it takes little memory."""
    renamed = tokenizers.Tokenizer(tokenizer.model)
    renamed.normalizer = tokenizer.normalizer
    renamed.pre_tokenizer = tokenizer.pre_tokenizer
    added = tokenizer.get_added_tokens_decoder()
    states = [added[token].__getstate__() | {"content": name} for token, name in names.items()]
    renamed.add_tokens([tokenizers.AddedToken(**state) for state in states])
    return renamed


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words.

    A beginning that words share is written once, since a list of 1,000 words is slow to match.
    """
    ordered = sorted(words)
    branches = [
        regex.escape(first) + _any_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    may_end_here = "" in ordered
    if not branches:
        return "" if may_end_here else NO_MATCH
    any_branch = f"(?:{'|'.join(branches)})"
    if may_end_here:
        return f"{any_branch}?"
    return branches[0] if len(branches) == 1 else any_branch
