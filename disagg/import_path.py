"""Keeps a user's modules from shadowing our top-level packages.

Each process of ours calls `prefer_own_packages` before it imports any of those packages.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_OUR_OTHER_PACKAGES = ("router", "workers", "transceiver")


def prefer_own_packages() -> None:
    """A user's folder may have its own `router.py`. Drop it from the path, for children too."""
    our_folder = Path(__file__).parents[1].resolve()
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    users_folders = {Path(entry).resolve() for entry in [*python_path, sys.path[0]]} - {our_folder}
    shadowing = {folder for folder in users_folders if _shadows(folder)}

    sys.path[:] = _without(sys.path, shadowing)
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(_without(python_path, shadowing))


def _shadows(folder: Path) -> bool:
    return any(PathFinder.find_spec(name, [str(folder)]) for name in _OUR_OTHER_PACKAGES)


def _without(entries: list[str], folders: set[Path]) -> list[str]:
    return [entry for entry in entries if Path(entry).resolve() not in folders]
