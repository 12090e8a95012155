"""What a user has said on the command line, or to `disagg.serve`."""

import os
from typing import Any


class Flags:
    """The options of `disagg serve`, as given. One that is None leaves the choice to the file.

    An option's name is its flag's, with underscores: `--ray-address` is `ray_address`.
    `disagg/config/keys.py` declares them, and `disagg.config.merge.load` checks them.
    """

    def __init__(self, /, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self.given: dict[str, Any] = {"model": model, **options}
