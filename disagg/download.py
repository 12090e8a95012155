"""Finds a model's folder, and fetches it from the hub if it is not on this machine."""

import importlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from enum import Flag, auto
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from workers.models.catalog import check_supported, identify, weight_files
from workers.settings import SetupError

log = logging.getLogger(__name__)

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "tiktoken.model")
_SETTINGS = ("*config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_INDEX = "model.safetensors.index.json"
_PARALLEL_DOWNLOADS = 8


class Parts(Flag):
    """What is wanted of a checkpoint, beside its config."""

    CONFIG = 0  # nothing else
    WEIGHTS = auto()  # This is all that a drafter's head has.
    TOKENIZER = auto()
    MODEL = WEIGHTS | TOKENIZER


def find(model: str, revision: str | None = None, parts: Parts = Parts.MODEL) -> Path:
    """`model` is a folder or a hub name."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        is_a_path = folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1
        if is_a_path:
            raise SetupError(f"there is no model folder at {model}.")
        folder = _from_hub(model, revision, parts)
    if parts is Parts.MODEL:
        check_supported(folder / "config.json")
    if missing := _missing(folder, parts):
        raise SetupError(f"the model {model} lacks {missing}.")
    return folder.absolute()


def _missing(folder: Path, parts: Parts) -> str | None:
    if Parts.WEIGHTS in parts:
        for path in weight_files(folder):
            if not path.exists():
                return f"{path.name} (weights are read only from safetensors files)"
    if Parts.TOKENIZER in parts and not any((folder / name).exists() for name in _TOKENIZERS):
        return "tokenizer.json"
    return None


def _from_hub(name: str, revision: str | None, parts: Parts) -> Path:
    # The hub's library reads its environment when it is imported, so it is imported after this.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # It is outside the `try`, so that a broken installation is not blamed on the name.
    importlib.import_module("huggingface_hub")

    try:
        return _already_here(name, revision, parts) or _download(name, revision, parts)
    except (SetupError, ImportError, MemoryError):  # The library imports its parts on first use.
        raise
    except Exception as error:  # The hub, its HTTP client and the disk each have their own kinds.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{name} is not a folder, and the hub did not give it. Check the name, and for a "
            f"private or gated model run `hf auth login`. ({reason})"
        ) from None


def _patterns(parts: Parts) -> list[str]:
    """The small files. Which files hold the weights is for the checkpoint's index to say."""
    patterns = list(_SETTINGS)
    if parts is not Parts.CONFIG:
        patterns += [*_TOKENIZERS, "merges.txt"]
    return patterns


def _already_here(name: str, revision: str | None, parts: Parts) -> Path | None:
    """A model that has been downloaded starts with no network at all."""
    import huggingface_hub as hub

    try:
        found = hub.snapshot_download(
            name,
            revision=revision,
            local_files_only=True,
            allow_patterns=_patterns(parts),
            # A pattern also matches in folders such as Llama's `original`, with other formats.
            ignore_patterns=["*/*"],
        )
        folder = Path(found)
        lacks_config = parts is not Parts.TOKENIZER and not (folder / "config.json").exists()
        return None if lacks_config or _missing(folder, parts) else folder
    except FileNotFoundError:
        return None


def _download(name: str, revision: str | None, parts: Parts) -> Path:
    """Small files come first, so that a model which we cannot serve is refused early."""
    import huggingface_hub as hub

    fetch = partial(hub.hf_hub_download, name, revision=revision)
    config = Path(fetch("tokenizer_config.json" if parts is Parts.TOKENIZER else "config.json"))
    if parts is Parts.MODEL:
        identify(config.parent)
    log.info("Downloading %s", name)

    # `snapshot_download` needs the listing of a commit's tree, which a mirror may lack.
    listed = [file.rfilename for file in hub.model_info(name, revision=revision).siblings or ()]
    small_files = [file for file in listed if _is_wanted(file, parts)]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, small_files))
        if parts is Parts.MODEL:
            check_supported(config)  # ModelOpt names its scheme in a file of its own.
        # The weights must come last, since a folder that has them counts as complete.
        if Parts.WEIGHTS in parts:
            if _INDEX in listed and "model.safetensors" not in listed:
                fetch(_INDEX)
            named = {os.path.relpath(path, config.parent) for path in weight_files(config.parent)}
            list(pool.map(fetch, [file for file in listed if file in named]))
    return config.parent


def _is_wanted(file: str, parts: Parts) -> bool:
    is_in_a_folder = "/" in file
    return not is_in_a_folder and any(fnmatch(file, pattern) for pattern in _patterns(parts))
