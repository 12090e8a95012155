"""Where every process of ours starts, before it imports our other top-level packages."""

import os
import resource
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def prefer_own_packages() -> None:
    """A user's folder may have its own `router.py`. Drop it from the path, for children too."""
    home, listed = Path(__file__).parents[1], os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = {Path(entry).resolve() for entry in [*listed, sys.path[0]]} - {home.resolve()}
    shadowing = {
        folder
        for folder in folders
        for name in ("router", "workers", "transceiver")
        if PathFinder.find_spec(name, [str(folder)])
    }
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in shadowing]
    if "PYTHONPATH" in os.environ:
        kept = (entry for entry in listed if Path(entry).resolve() not in shadowing)
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)


def main() -> None:
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < 1 << 29:  # Importing NumPy would hang.
        sys.exit("disagg: too little memory: raise `ulimit -v` to unlimited.")
    prefer_own_packages()
    from disagg.cli.main import run

    run()


if __name__ == "__main__":
    main()
