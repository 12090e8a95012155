"""Translates a client's grammar, and tries compiling it, in a process that can safely die.

llguidance recurses along a schema's references, so a long chain of them overflows the stack and
kills the process. Nor can it be interrupted, and some schemas take it minutes. A translation can
take exponential time and memory, and would hold the router's GIL meanwhile.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_TRANSLATION_S = 2

_STACK_BYTES = 1 << 20  # well below that of any thread in the router or a worker
_COMPILE_S = 0.5
_TRANSLATION_BYTES = 1 << 30
_TRANSLATION_DEPTH = 4000


class TooComplex(Exception):
    """The work killed its process, or took too long."""


@dataclass(frozen=True)
class Translation:
    text: str
    error: str | None  # why the text is empty, if the translation failed


def compiles(grammars: list[str]) -> list[bool]:
    """Whether each compiles."""
    return _ask("compile", grammars)


def translate_regex(pattern: str) -> Translation:
    (reply,) = _ask("regex", [pattern])
    return Translation(*reply)


def translate_schema_patterns(patterns: list[str]) -> list[Translation]:
    return [Translation(*each) for each in _ask("schema_pattern", patterns)]


def translate_grammar(text: str, token_ids: Mapping[str, int], special: list[int]) -> Translation:
    """`token_ids` has the tokens that GBNF may name, and `special` the ids of special ones."""
    (reply,) = _ask("grammar", [text], ids=token_ids, special=special)
    return Translation(*reply)


def translate_arguments(
    sources: Sequence[tuple[str, str]], is_escaped: bool, after: str
) -> list[Translation]:
    """Each source is a kind of pattern and its text. See `translate.argument`."""
    replies = _ask("argument", sources, is_escaped=is_escaped, after=after)
    return [Translation(*each) for each in replies]


def _ask(job: str, texts: Sequence[object], **options: object) -> Any:
    command = [sys.executable, "-P", __file__]
    question = json.dumps([job, texts, options]).encode()
    trial = subprocess.run(command, input=question, stdout=subprocess.PIPE, check=False)
    if trial.returncode:
        raise TooComplex
    return json.loads(trial.stdout)


def _reply() -> None:
    """Runs in the process that `_ask` starts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job, texts, options = json.load(sys.stdin.buffer)
    replies = _compile(texts) if job == "compile" else _translate(job, texts, options)
    print(json.dumps(replies))


def _compile(grammars: list[str]) -> list[bool]:
    from llguidance import LLMatcher

    threading.stack_size(_STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_S)  # Its signal ends the process.
    with ThreadPoolExecutor(1) as thread:
        checks = thread.map(LLMatcher.validate_grammar_with_warnings, grammars)
        return [not is_error for is_error, _ in checks]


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
