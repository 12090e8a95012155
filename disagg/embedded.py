"""`disagg.serve`: a server for the length of a `with` block.

It runs in a process of its own, so it neither shares the caller's interpreter lock nor
disturbs the caller's environment, signals or Ray. The caller imports none of our other top-level
packages, so it may have its own of those names. `embedded_child.py` is the other process's side.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_CHILD = """
import sys
from disagg.import_path import prefer_own_packages
prefer_own_packages()
from disagg.embedded_child import run
run(int(sys.argv[1]))
"""


class SetupError(Exception):
    """The server cannot start. The message is one line that says why, and what would work."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


@contextlib.contextmanager
def serve(model: str | os.PathLike[str] | None = None, **options: Any) -> Iterator[Server]:
    """Start a server, and yield it once it can answer.

    The options are the flags of `disagg serve`. `config` is a file's path or a mapping of its
    keys, and `port=0` takes any free port. Raises `SetupError` if the server cannot start.
    """
    flags = json.dumps({"model": model, **options}, default=_plain)
    reading, writing = os.pipe()
    command = [sys.executable, "-P", "-c", _CHILD, str(writing)]
    # Leaving this block closes the child's input, which stops it, and waits for it.
    with (
        open(reading, "rb") as replies,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[writing], process_group=0
        ) as child,
    ):
        os.close(writing)
        assert child.stdin is not None
        child.stdin.write(flags.encode() + b"\n")
        child.stdin.flush()
        line = replies.readline()
        if not line:
            raise SetupError(f"the server exited with status {child.wait()} as it started.")
        reply = json.loads(line)
        if "unknown_option" in reply:
            raise TypeError(reply["unknown_option"])
        if "error" in reply:
            raise SetupError(reply["error"])
        yield Server(reply["url"], child.pid)


def _plain(value: Any) -> object:
    """A value as JSON can hold it. The child may not be able to import the caller's classes."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # such as a number of NumPy's
        return value.tolist()
    return str(value)
