"""Compiles a grammar in a process of its own, before any process that matters does.

llguidance recurses along a schema's references, so a long chain of them overflows the stack and
kills the process. Nor can it be interrupted, and some schemas take it minutes.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_STACK_BYTES = 1 << 20  # well below that of any thread in the router or a worker
_CPU_S = 0.5


def compiles(grammars: list[str]) -> list[bool] | None:
    """Whether each compiles. None if together they kill the compiler, or take it too long."""
    command, asked = [sys.executable, "-P", __file__], json.dumps(grammars).encode()
    trial = subprocess.run(command, input=asked, stdout=subprocess.PIPE, check=False)
    return None if trial.returncode else json.loads(trial.stdout)


def _try() -> None:
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    grammars = json.load(sys.stdin.buffer)
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # Its signal ends the process.
    with ThreadPoolExecutor(1) as thread:
        checks = thread.map(LLMatcher.validate_grammar_with_warnings, grammars)
        print(json.dumps([not is_error for is_error, _ in checks]))


if __name__ == "__main__":
    _try()
