"""What a user can say on the command line, or to `disagg.serve`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flags:
    """The options of `disagg serve` and `disagg.serve`. None leaves the choice to the file."""

    model: str | os.PathLike[str] | None = None
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None
    context: int | None = None
    generation: int | None = None
    host: str | None = None
    port: int | None = None
    dtype: str | None = None
    device: str | None = None
    transfer: str | None = None
    split: str | None = None
    ray_address: str | None = None
    api_key: str | None = None
