"""The program that `grammar_trial` starts for each job. The job comes on standard input.

A request with a new grammar waits for it to start several times, so it imports little.
"""

import contextlib
import importlib.util
import json
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import Any

MAX_TRANSLATION_S = 2

_STACK_BYTES = 1 << 20  # well below that of any thread in the router or a worker
_COMPILE_S = 0.5
_TRANSLATION_BYTES = 1 << 30
_TRANSLATION_DEPTH = 4000


def _reply() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The router may be killed at any moment. This process then ends with no traceback in the log.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        job, texts, options = json.load(sys.stdin.buffer)
    except json.JSONDecodeError:
        sys.exit(1)
    replies = _compile(texts) if job == "compile" else _translate(job, texts, options)
    print(json.dumps(replies))


def _compile(grammars: list[str]) -> list[bool]:
    _leave_out_llguidances_python()
    from llguidance._lib import LLMatcher

    compiles: list[bool] = []

    def check_each() -> None:
        for grammar in grammars:
            is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
            compiles.append(not is_error)

    threading.stack_size(_STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_S)  # Its signal ends the process.
    thread = threading.Thread(target=check_each)
    thread.start()
    thread.join()
    if len(compiles) < len(grammars):
        sys.exit("llguidance failed on a grammar.")
    return compiles


def _leave_out_llguidances_python() -> None:
    """Only its compiled library is needed. The rest would take a third of this process's time."""
    package = importlib.util.find_spec("llguidance")
    assert package is not None
    sys.modules[package.name] = importlib.util.module_from_spec(package)


def _translate(job: str, texts: list[Any], options: Any) -> list[tuple[str, str | None]]:
    # The router may run from a checkout that is not installed.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from router.text.languages import translate
    from router.text.languages.expressions import BadGrammar
    from router.text.languages.gbnf import TokenNames

    def translated(text: Any) -> str:
        if job == "argument":
            return translate.argument(*text, **options)
        if job == "grammar":
            return translate.grammar(text, TokenNames(**options))
        return translate.regex(text) if job == "regex" else translate.schema_pattern(text)

    sys.setrecursionlimit(_TRANSLATION_DEPTH)
    with contextlib.suppress(ValueError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_TRANSLATION_BYTES, _TRANSLATION_BYTES))
    signal.setitimer(signal.ITIMER_PROF, MAX_TRANSLATION_S)
    results: list[tuple[str, str | None]] = []
    for text in texts:
        try:
            results.append((translated(text), None))
        except BadGrammar as error:
            results.append(("", str(error)))
        except (RecursionError, MemoryError):
            results.append(("", "it is too complex"))
    return results


if __name__ == "__main__":
    _reply()
