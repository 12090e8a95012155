"""Compiles a grammar in a process of its own, before any process that matters does.

llguidance recurses along a schema's references, so a long chain of them overflows the stack and
kills the process. Nor can it be interrupted, and some schemas take it minutes.
"""

import resource
import signal
import subprocess
import sys
import threading

_STACK_BYTES = 1 << 20  # well below that of any thread in the router or a worker
_CPU_S = 0.5


def survives(grammar: str) -> bool:
    """Whether compiling ends soon, be it in an error."""
    trial = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), check=False)
    return trial.returncode == 0


def _try() -> None:
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[grammar])
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # Its signal ends the process.
    compiling.start()
    compiling.join()


if __name__ == "__main__":
    _try()
