"""The model registry. It recognizes a checkpoint's folder, without running any code in it."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.models.architecture import Architecture
from workers.settings import CheckpointError, SetupError

# To add a model, write `describe(config)` in a module of this folder, and register it here by its
# `model_type`. The modules import torch, which takes seconds, so they are imported on use.
FAMILIES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "qwen2": "llama",
    "qwen3": "llama",
    "qwen3_moe": "qwen3_moe",
    "gemma3_text": "gemma3",
    "nemotron_h": "nemotron_h",
}


@dataclass(frozen=True)
class Model:
    folder: Path
    architecture: Architecture
    dtype: str  # the one that its makers chose


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"cannot read {path}: it is not a JSON object")
    return content


def check_supported(config_file: Path) -> dict[str, Any]:
    """Refuse what we cannot run, from its config alone. Returns the config."""
    config = read_json(config_file)
    family, classes = config.get("model_type"), config.get("architectures") or []
    if str(family) not in FAMILIES or not all(name.endswith("ForCausalLM") for name in classes):
        raise SetupError(
            f"the architecture {', '.join(classes) or family} is not supported. "
            f"We serve causal language models of these types: {', '.join(FAMILIES)}."
        )
    if config.get("is_causal") is False:
        raise SetupError("config.json: is_causal of False is not supported.")
    if config.get("quantization_config"):
        raise SetupError("quantized checkpoints are not supported. Use the model's 16-bit one.")
    return config


def identify(folder: Path) -> Model:
    # transformers takes seconds to import, and a worker that is handed a Model never needs it.
    from transformers import AutoConfig

    raw = check_supported(folder / "config.json")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many kinds.
        raise SetupError(f"{folder / 'config.json'}: {' '.join(str(error).split())}") from None
    dtype = raw.get("dtype") or raw.get("torch_dtype")
    family = importlib.import_module(f"workers.models.{FAMILIES[config.model_type]}")
    architecture = family.describe(config)
    return Model(folder, architecture, dtype if dtype in ("bfloat16", "float16") else "float32")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should have."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
