"""Text to tokens and back, by the model's own tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from router.errors import ApiError

# Byte-level vocabularies spell a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLED_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str = ""
    offsets: Sequence[int] = ()  # where each token starts in the text, if there is text


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # transformers takes seconds to import, and the launcher overlaps that with other work.
        from transformers import AutoTokenizer

        self._full = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._fast = self._full.backend_tokenizer
        self._fast.no_truncation()
        self._fast.no_padding()
        self._added = self._fast.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._fast.decoder)
        self.longest_token_chars = max(map(len, self._fast.get_vocab()))
        self.eos: int | None = self._full.eos_token_id

    def encode(self, text: str, add_special_tokens: bool) -> Prompt:
        # Only the batch call lets other threads run meanwhile.
        (encoding,) = self._fast.encode_batch([text], add_special_tokens=add_special_tokens)
        return Prompt(encoding.ids, text, [start for start, _ in encoding.offsets])

    def render_chat(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        if not self._full.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            return self._full.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"The model's chat template refused: {error}", "messages") from None

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return self._fast.decode(tokens, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be only part of a character."""
        piece = self._fast.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level and set(piece) <= _SPELLED_BYTES.keys():
            return bytes(_SPELLED_BYTES[char] for char in piece)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()
