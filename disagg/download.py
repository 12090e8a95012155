"""Finds a model's folder, and fetches it from the hub if it is not on this machine."""

import contextlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from workers.models.catalog import check_supported, weight_files
from workers.settings import SetupError

log = logging.getLogger(__name__)

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_SETTINGS = ("*config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_PATTERNS = [*_SETTINGS, *_TOKENIZERS, "merges.txt", "model*.safetensors*"]
# A pattern also matches in folders, such as Llama's `original`, which hold other formats.
_FILES: dict[str, Any] = {"allow_patterns": _PATTERNS, "ignore_patterns": ["*/*"]}


def find(model: str) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise SetupError(f"there is no model folder at {model}.")
        folder = _from_hub(model)
    check_supported(folder / "config.json")
    if missing := _missing(folder):
        raise SetupError(f"the model {model} lacks {missing}.")
    return folder.absolute()


def _missing(folder: Path) -> str | None:
    for path in weight_files(folder):
        if not path.exists():
            return f"{path.name} (weights are read only from safetensors files)"
    if not any((folder / name).exists() for name in _TOKENIZERS):
        return "tokenizer.json"
    return None


def _from_hub(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # The library reads its environment when it is imported.
    import huggingface_hub as hub

    try:
        # A model that is already here starts with no network at all.
        with contextlib.suppress(FileNotFoundError):
            folder = Path(hub.snapshot_download(name, local_files_only=True, **_FILES))
            if (folder / "config.json").exists() and not _missing(folder):
                return folder
        config = Path(hub.hf_hub_download(name, "config.json"))
        check_supported(config)
        log.info("Downloading %s", name)
        # `snapshot_download` needs the listing of a commit's tree, which a mirror may lack.
        listed = [file.rfilename for file in hub.model_info(name).siblings or ()]
        files = [f for f in listed if "/" not in f and any(fnmatch(f, p) for p in _PATTERNS)]
        fetch = partial(hub.hf_hub_download, name)
        with ThreadPoolExecutor(8) as pool:
            for are_weights in (False, True):  # Weights come last, since they mark it complete.
                list(pool.map(fetch, [f for f in files if ("safetensors" in f) == are_weights]))
        return config.parent
    except SetupError:
        raise
    except Exception as error:  # The hub, its HTTP client and the disk each have their own kinds.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{name} is not a folder, and the hub did not give it. Check the name, and for a "
            f"private or gated model run `hf auth login`. ({reason})"
        ) from None
