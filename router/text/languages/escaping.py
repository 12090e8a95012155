"""Turns a grammar of texts into the grammar of those texts as they stand in a JSON string."""

import functools
import json

from router.text.languages import characters
from router.text.languages.expressions import (
    Character,
    Expression,
    Lexeme,
    Productions,
    character,
    either,
    literal,
    mapped,
)

_SPECIAL = [*map(chr, range(0x20)), '"', "\\"]
_SPECIAL_SET = characters.of("".join(_SPECIAL))


def as_in_json(rules: Productions) -> Productions:
    return {name: _escaped(body) for name, body in rules.items()}


@functools.cache
def _escaped(expression: Expression) -> Expression:
    match expression:
        case Character(members):
            present = [each for each in _SPECIAL if members & characters.of(each)]
            escapes = [literal(json.dumps(each)[1:-1]) for each in present]
            return either(character(members & ~_SPECIAL_SET), *escapes)
        case Lexeme(body):
            # All escapes begin alike, so a greedy lexeme would read into one that is not its own.
            return _escaped(body)
    return mapped(expression, _escaped)
