"""Reads weights by name, and refuses a checkpoint that is not exactly what the config says."""

import hashlib
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.models.catalog import weight_files
from workers.settings import CheckpointError

_SAMPLED_RUNS, _RUN_VALUES = 4, 256
_FLOATS = ("F16", "BF16", "F32", "F64")
# Buffers that follow from the config, which older tools saved, and parts that only training uses.
_BUFFERS = "inv_freq|position_ids|causal_mask|masked_bias|attn.bias|embed_scale|_extra_state"
_UNUSED = re.compile(rf"rotary_emb|({_BUFFERS})$|^mtp\.")


class Checkpoint:
    def __init__(self, folder: Path, trunk: str) -> None:
        self._folder, self._trunk = folder, trunk
        self._files: dict[str, tuple[Path, str]] = {}  # with the name that the file uses
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._read: set[str] = set()
        for path in weight_files(folder):
            try:
                self._list(path)
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read the weights in {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    @property
    def identity(self) -> str:
        """It changes whenever a file of weights is replaced or written."""
        stats = map(os.stat, sorted({path for path, _ in self._files.values()}))
        return str([(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])

    def read(self, name: str, *shape: int) -> Tensor:
        """The result is mapped from its file, and costs memory only for as long as it is kept."""
        return self.claim(name, *shape)()

    def claim(self, name: str, *shape: int) -> Callable[[], Tensor]:
        """Check a weight, and count it as read. Returns the function that reads it."""
        if name not in self:
            raise CheckpointError(f"the checkpoint in {self._folder} lacks the weight {name}.")
        if self._shapes[name] != shape:
            raise CheckpointError(
                f"the weight {name} has shape {list(self._shapes[name])}, "
                f"but config.json calls for {list(shape)}."
            )
        self._read.add(name)
        return lambda: self._map(name)

    def check_all_read(self, on_any_rank: Callable[[list[bool]], list[bool]]) -> None:
        names = sorted(self._files)
        read = on_any_rank([name in self._read for name in names])
        if extra := [name for name, used in zip(names, read, strict=True) if not used]:
            more = f", and {len(extra) - 1} more" if extra[1:] else ""
            raise CheckpointError(
                f"the checkpoint in {self._folder} has a weight that config.json "
                f"does not call for: {extra[0]}{more}."
            )

    def digest(self) -> str:
        """Of a few runs of values from every weight. Reading it all would take minutes."""
        digest = hashlib.sha256()
        for name in sorted(self._files):
            for part in self._map(name).flatten().chunk(_SAMPLED_RUNS):
                digest.update(part[:_RUN_VALUES].float().numpy().tobytes())
        return digest.hexdigest()

    def _map(self, name: str) -> Tensor:
        path, stored_name = self._files[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored_name)

    def _list(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for stored_name in file.keys():  # noqa: SIM118
                if _UNUSED.search(stored_name):
                    continue
                header, name = file.get_slice(stored_name), self._rename(stored_name)
                if header.get_dtype() not in _FLOATS:
                    message = f"the weight {name} is quantized, which is not supported."
                    raise CheckpointError(message)
                if name in self:
                    raise CheckpointError(f"the checkpoint in {self._folder} has {name} twice.")
                self._files[name] = path, stored_name
                self._shapes[name] = tuple(header.get_shape())

    def _rename(self, name: str) -> str:
        """transformers calls a model's trunk `model`, whatever its makers called it."""
        return self._trunk + name.removeprefix("model") if name.startswith("model.") else name
