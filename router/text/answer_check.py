"""Checks a finished JSON answer against a schema that its grammar could not wholly enforce.

The check runs in a process of its own, since a client's patterns and references could take it any
amount of time.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import regex

_CPU_S = 1.0
_LONGEST_REASON = 300


def violation(schema: dict[str, Any], answer: str) -> str | None:
    """Why the answer is not a value of the schema, or None if it is one."""
    command = [sys.executable, "-P", __file__]
    question = json.dumps([json.dumps(schema), answer]).encode()
    try:
        reply = subprocess.check_output(command, input=question, stderr=subprocess.DEVNULL)
    except (subprocess.CalledProcessError, OSError):
        return "it could not be checked"
    return json.loads(reply)


def _reply() -> None:
    """Runs in the process that `violation` starts."""
    schema_text, answer_text = json.load(sys.stdin)
    # As floats, 0.3 would be no multiple of 0.1.
    schema = json.loads(schema_text, parse_float=Decimal)
    answer = json.loads(answer_text, parse_float=Decimal)
    print(json.dumps(_first_violation(schema, answer)))


def _first_violation(schema: dict[str, Any], answer: object) -> str | None:
    from jsonschema import Draft7Validator, Draft202012Validator, validators
    from referencing import Registry

    draft = validators.validator_for(schema, default=Draft202012Validator)
    # Schemas often use this older keyword without naming their draft.
    older = {"dependencies": Draft7Validator.VALIDATORS["dependencies"]}
    checks = older | dict(draft.VALIDATORS) | {"pattern": _check_pattern}
    keywords = {name: _unless_malformed(check) for name, check in checks.items()}
    # With an empty registry, no reference is fetched from the network.
    validator = validators.extend(draft, keywords)(schema, registry=Registry())
    meta = draft(draft.META_SCHEMA)
    signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # Its signal ends the process.
    for error in validator.iter_errors(answer):
        # The validator is None where the schema is `false`, which has no keyword.
        keyword = error.validator
        is_well_formed = keyword is None or meta.is_valid({keyword: error.validator_value})
        if is_well_formed:
            place = "/".join(map(str, error.absolute_schema_path))
            return f"it breaks {place}"[:_LONGEST_REASON]
    return None


def _check_pattern(validator: Any, pattern: str, text: object, schema: object) -> Iterator[Any]:
    r"""`regex` reads `\p{L}` and named groups. Validators differ on whether `\w` is ASCII."""
    from jsonschema import ValidationError

    flags = regex.ASCII, regex.UNICODE
    if isinstance(text, str) and not any(regex.search(pattern, text, each) for each in flags):
        yield ValidationError("no match")


def _unless_malformed(check: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
    """A keyword that is written wrongly means nothing, and the grammar ignores it too."""

    def tolerant(*arguments: object) -> Iterator[Any]:
        try:
            yield from check(*arguments) or ()
        except (re.error, regex.error):
            raise  # The pattern may be valid in another dialect, so it cannot be ignored.
        except Exception:
            return

    return tolerant


if __name__ == "__main__":
    _reply()
