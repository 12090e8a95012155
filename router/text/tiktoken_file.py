"""Reads Kimi's tokenizer, a tiktoken.model that is published with code which we never run."""

import base64
import json
from pathlib import Path
from typing import Any

# The file has only the tokens. How text is split first is a fact of the model.
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_RESERVED_TOKENS = 256  # Their ids follow the file's own.


def read(folder: Path) -> Any:
    """Returns one of transformers' tokenizers."""
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _read_ranks(folder / "tiktoken.model")
    converter = TikTokenConverter(pattern=PATTERN)
    converter.load_tiktoken_bpe = lambda _: (
        ranks
    )  # Its own loader would cache the file by its path.
    core = converter.converted()

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    for token in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        described = config["added_tokens_decoder"].get(str(token), {})
        text = described.get("content", f"<|reserved_token_{token}|>")
        is_special = described.get("special", True)
        core.add_tokens([AddedToken(text, special=is_special, normalized=False)])

    settings = {key: config.get(key) for key in ("bos_token", "eos_token", "chat_template")}
    template = folder / "chat_template.jinja"
    if template.exists():
        settings["chat_template"] = template.read_text("utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=core, **settings)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Each line has a token's bytes, in Base64, and its rank."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    return {base64.b64decode(token): int(rank) for token, rank in lines}
