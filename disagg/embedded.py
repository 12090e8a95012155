"""`disagg.serve`: a server for the length of a `with` block.

It runs in a process of its own, so it neither shares the caller's interpreter lock nor
disturbs the caller's environment, signals or Ray.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workers.settings import SetupError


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
    from disagg.config import Flags, load

    config = load(Flags(model, **options))
    reading, writing = os.pipe()
    code = f"from disagg.embedded import _child; _child({writing})"
    with (
        open(reading, "rb") as replies,
        # -P keeps a `router.py` or `workers.py` in the caller's folder from shadowing ours.
        subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            process_group=0,
        ) as process,
    ):
        # Leaving this block closes the child's input, which stops it, and waits for it.
        os.close(writing)
        assert process.stdin is not None
        pickle.dump(config, process.stdin)
        process.stdin.flush()
        if not replies.peek(1):
            raise SetupError(f"the server exited with status {process.wait()} as it started.")
        reply = pickle.load(replies)
        if isinstance(reply, SetupError):
            raise reply
        yield Server(reply, process.pid)


def _child(reply_to: int) -> None:
    from disagg import launch

    def reply(content: str | SetupError) -> None:
        with open(reply_to, "wb") as replies:
            pickle.dump(content, replies)

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    os.set_inheritable(reply_to, False)
    config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        launch.run(config, reply)
    except SetupError as error:
        reply(error)
