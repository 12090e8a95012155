"""The process that `disagg.serve` starts.

It reads its flags from standard input, as one line of JSON. It answers with one line on a pipe,
which holds the server's URL or an error. It stops when standard input closes.
"""

import json
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import TextIO

from disagg.config.merge import load
from disagg.config.options import UnknownOption
from disagg.flags import Flags
from workers.settings import SetupError


def run(reply_descriptor: int) -> None:
    os.set_inheritable(reply_descriptor, False)
    flags = Flags(**json.loads(sys.stdin.buffer.readline()))
    with open(reply_descriptor, "w") as replies:
        try:
            config = load(flags)
            config = replace(config, log_level=config.log_level or "warning")
            from disagg import launch  # It is slow to import, and a wrong option need not wait.

            threading.Thread(target=_stop_with_parent, daemon=True).start()
            launch.run(config, ready=lambda url: _reply(replies, url=url))
        except UnknownOption as error:
            _reply(replies, unknown_option=str(error))
        except SetupError as error:
            has_served = replies.closed
            if has_served:
                sys.exit(f"disagg: {error}")
            _reply(replies, error=str(error))


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _reply(replies: TextIO, **content: str) -> None:
    with replies:
        print(json.dumps(content), file=replies)
