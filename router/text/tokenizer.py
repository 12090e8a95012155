"""Text to tokens and back, by the model's own tokenizer and chat template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from router.settings import TextSettings
from router.text import tiktoken_file
from router.text.chat_template import ChatTemplate
from router.text.grammar import GrammarWriter
from workers.vocabulary import Vocabulary

_SLICE_CHARS = 1 << 15
_CUT_TOKENS = 32  # more than cutting a text in two adds to its count
_MANY_TOKENS = 4096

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
    def __init__(self, folder: Path, settings: TextSettings | None = None) -> None:
        """`settings.chat_template` is the template itself."""
        # transformers takes seconds to import, and the launcher overlaps that with other work.
        from transformers import AutoTokenizer

        settings = settings or TextSettings()
        if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
            self._full = tiktoken_file.read(folder)
        else:
            # Some Mistral files split words otherwise than the model was trained to. The flag mends
            # those alone, and also keeps transformers from choosing its mistral-common back end.
            options = {"trust_remote_code": False, "fix_mistral_regex": True}
            self._full = AutoTokenizer.from_pretrained(folder, config=_config(folder), **options)
        # A multimodal checkpoint may have its template only in its processor's file.
        if not self._full.chat_template and (path := folder / "chat_template.json").exists():
            self._full.chat_template = json.loads(path.read_bytes())["chat_template"]
        self._full.chat_template = settings.chat_template or self._full.chat_template
        self._fast = self._full.backend_tokenizer
        self._fast.no_truncation()
        self._fast.no_padding()
        self._added = self._fast.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(self._fast.decoder)
        self._is_context_free = repr(self._fast.decoder).startswith("ByteLevel(")
        self._fixed_texts: dict[int, str] = {}
        self.eos: int | None = self._full.eos_token_id
        self.template = template = ChatTemplate(self._full, settings)
        form, thoughts = template.format, template.thoughts
        special = {added.content: token for token, added in self._added.items() if added.special}
        self._skipped = frozenset(special.values())

        def within(*texts: str) -> dict[str, int]:
            return {name: token for name, token in special.items() if name in "\0".join(texts)}

        # The parser reads text, so the marks that it looks for stay in that even if special.
        turns = form.boundary, *form.text_heads, *(vars(thoughts).values() if thoughts else ())
        self.thinking_marks = frozenset(within(*turns).values())
        self.all_marks = frozenset((marks := within(*turns, *form.texts)).values())
        self.thinking_closer = self.encode(thoughts.closer, False).tokens if thoughts else []
        count = max(self._fast.get_vocab().values()) + 1
        written = "\0".join([*turns, *form.texts])
        tags = {each.content: token for token, each in self._added.items() if each.content.strip()}
        mark_tokens = frozenset(token for tag, token in tags.items() if tag in written)
        spellings = list(map(self._spell, range(count)))
        self.vocabulary = Vocabulary(spellings, self._skipped, mark_tokens)
        self.grammars = GrammarWriter(self.vocabulary, form, thoughts, marks)

    def encode(self, text: str, add_special_tokens: bool, offsets: bool = False) -> Prompt:
        # Only the batch calls let other threads run meanwhile.
        encode = self._fast.encode_batch if offsets else self._fast.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=add_special_tokens)
        starts = [start for start, _ in encoding.offsets] if offsets else ()
        return Prompt(encoding.ids, text, starts)

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether the text surely has more tokens than that. It reads no further than it must."""
        count = 0
        for stop in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            count += len(self.encode(text[stop - _SLICE_CHARS : stop], False).tokens) - _CUT_TOKENS
            if count > tokens:
                return True
        return False

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self._skipped]
        if len(tokens) > _MANY_TOKENS:
            return self._fast.decode_batch([tokens], skip_special_tokens=False)[0]
        return self._fast.decode(tokens, skip_special_tokens=False)

    def is_silent(self, token: int, skip_special_tokens: bool) -> bool:
        """A model may have more tokens than its tokenizer."""
        skipped = skip_special_tokens and token in self._skipped
        return skipped or self._fast.id_to_token(token) is None

    def fixed_text(self, token: int) -> str:
        """The token's text if it reads the same wherever it stands, and otherwise nothing."""
        if token not in self._fixed_texts:
            text = self.decode([token], True) if self._is_context_free else ""
            self._fixed_texts[token] = "" if "\ufffd" in text else text
        return self._fixed_texts[token]

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be only part of a character."""
        tokens = self.vocabulary.tokens
        return tokens[token] if token < len(tokens) else b""

    def _spell(self, token: int) -> bytes:
        """The decoder treats added tokens as it does the others."""
        piece = self._fast.id_to_token(token) or ""
        if self._byte_level:
            is_spelled = set(piece) <= _SPELLED_BYTES.keys()
            return bytes(map(_SPELLED_BYTES.__getitem__, piece)) if is_spelled else piece.encode()
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()


def _config(folder: Path) -> Any:
    """None lets transformers read the model's config, which it cannot do for Kimi's."""
    from transformers import AutoConfig

    path = folder / "config.json"
    is_kimi = path.exists() and json.loads(path.read_bytes()).get("model_type") == "kimi_k2"
    return AutoConfig.for_model("deepseek_v3") if is_kimi else None
