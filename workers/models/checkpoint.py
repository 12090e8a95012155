"""Reads weights by name, and refuses a checkpoint that is not exactly what the config says."""

import hashlib
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.models.catalog import weight_files
from workers.settings import SetupError

_SAMPLED_VALUES = 1024
_FLOATS = ("F16", "BF16", "F32", "F64")


class Checkpoint:
    def __init__(self, folder: Path, trunk: str) -> None:
        self._folder, self._trunk = folder, trunk
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that the file uses
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._samples: dict[str, bytes] = {}
        for path in weight_files(folder):
            try:
                self._list(path)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    def read(self, name: str, *shape: int) -> Tensor:
        """The result is mapped from its file, and costs memory only for as long as it is kept."""
        if name not in self:
            raise SetupError(f"the checkpoint in {self._folder} lacks the weight {name}.")
        if self._shapes[name] != shape:
            raise SetupError(
                f"the weight {name} has shape {list(self._shapes[name])}, "
                f"but config.json calls for {list(shape)}."
            )
        path, stored_name = self._files[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
        values = tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
        self._samples[name] = values.to(torch.float32).numpy().tobytes()
        return tensor

    def finish(self) -> str:
        """Check that nothing was left over. Returns a digest of a sample of every weight."""
        if extra := sorted(self._files.keys() - self._samples.keys()):
            more = f", and {len(extra) - 1} more" if extra[1:] else ""
            raise SetupError(
                f"the checkpoint in {self._folder} has a weight that config.json "
                f"does not call for: {extra[0]}{more}."
            )
        samples = (self._samples[name] for name in sorted(self._samples))
        return hashlib.sha256(b"".join(samples)).hexdigest()

    def _list(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for stored_name in file.keys():  # noqa: SIM118
                # Older checkpoints store this buffer, which follows from the config.
                if stored_name.endswith("rotary_emb.inv_freq"):
                    continue
                header, name = file.get_slice(stored_name), self._rename(stored_name)
                if header.get_dtype() not in _FLOATS:
                    raise SetupError(f"the weight {name} is quantized, which is not supported.")
                if name in self:
                    raise SetupError(f"the checkpoint in {self._folder} has {name} twice.")
                self._files[name] = path, stored_name
                self._shapes[name] = tuple(header.get_shape())

    def _rename(self, name: str) -> str:
        """transformers calls a model's trunk `model`, whatever its makers called it."""
        return self._trunk + name.removeprefix("model") if name.startswith("model.") else name
