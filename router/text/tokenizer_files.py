"""Loads a checkpoint's tokenizer and chat template as one of transformers' tokenizers.

transformers is imported only on use. That takes seconds, which the launcher overlaps with other
work.
"""

import json
from pathlib import Path
from typing import Any

from router.text import tiktoken_file


def load(folder: Path, chat_template: str | None) -> Any:
    """`chat_template` replaces the checkpoint's own."""
    is_tiktoken = (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists()
    tokenizer = tiktoken_file.read(folder) if is_tiktoken else _load_usual(folder)
    tokenizer.chat_template = (
        chat_template or tokenizer.chat_template or _template_of_processor(folder)
    )
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_usual(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        folder,
        config=_stand_in_config(folder),
        trust_remote_code=False,
        # Some Mistral files split words otherwise than the model was trained to. This mends those
        # alone, and also keeps transformers from choosing its mistral-common back end.
        fix_mistral_regex=True,
    )


def _stand_in_config(folder: Path) -> Any:
    """transformers cannot read Kimi's config. For any other model, None lets it read the config."""
    from transformers import AutoConfig

    path = folder / "config.json"
    is_kimi = path.exists() and json.loads(path.read_bytes()).get("model_type") == "kimi_k2"
    return AutoConfig.for_model("deepseek_v3") if is_kimi else None


def _template_of_processor(folder: Path) -> str | None:
    """A multimodal checkpoint may have its template only in its processor's file."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.exists() else None
