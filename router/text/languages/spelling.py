"""Writes expressions in llguidance's Lark, and in the regex syntax that it shares with Rust."""

import functools

from router.text.languages import characters
from router.text.languages.expressions import (
    EMPTY,
    REPEAT_SIGNS,
    ROOT,
    Alternatives,
    BadGrammar,
    Character,
    Expression,
    Lexeme,
    Productions,
    Reference,
    Repeat,
    Series,
    Terminal,
    TokenSet,
    parts_of,
)

# Parts are shared, so one regex for the whole may be exponentially longer than the grammar.
_MOST_PARTS_IN_A_PATTERN = 200_000
# A larger expression gets a name, and is written once. Rust also limits how deep a regex nests.
_MOST_PARTS_IN_PLACE = 100
_PLAIN_SIGNS = " !%',:;<=>@_`"


def pattern(regular: Expression) -> str:
    if _size(regular) > _MOST_PARTS_IN_A_PATTERN:
        raise BadGrammar("it is too complex")
    return _pattern(regular)


def grammar(rules: Productions) -> str:
    return _Speller(rules).grammar()


class _Speller:
    def __init__(self, rules: Productions) -> None:
        self._rules = rules
        self._rule_names = {name: f"rule{number}" for number, name in enumerate(rules)}
        self._rule_names[ROOT] = "start"
        self._lines: list[str] = []
        self._terminal_names: dict[Expression, str] = {}

    def grammar(self) -> str:
        for name, body in self._rules.items():
            self._lines.append(f"{self._rule_names[name]}: {self._in_rule(body)}")
        return "\n".join(self._lines)

    def _in_rule(self, expression: Expression) -> str:
        match expression:
            case Reference(name):
                return self._rule_names[name]
            case Lexeme(TokenSet(ranges, is_negated)):
                listed = ",".join(f"{first}-{last}" for first, last in ranges)
                return f"<[^{listed}]>" if is_negated else f"<[{listed}]>"
            case Lexeme(body):
                return self._in_terminal(body)
        if expression is EMPTY:
            return '""'
        parts = [self._in_rule(part) for part in parts_of(expression)]
        return self._define("part", _joined(expression, parts))

    def _in_terminal(self, regular: Expression) -> str:
        if regular is EMPTY:
            return '""'
        is_flat = all(isinstance(part, Character) for part in parts_of(regular))
        if regular not in self._terminal_names:
            if is_flat or _size(regular) <= _MOST_PARTS_IN_PLACE:
                body = f"/{_pattern(regular)}/"
            else:
                body = _joined(regular, [self._in_terminal(part) for part in parts_of(regular)])
            self._terminal_names[regular] = self._define("TEXT", body)
        return self._terminal_names[regular]

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def _joined(expression: Expression, parts: list[str]) -> str:
    if isinstance(expression, Repeat):
        return parts[0] + _counts(expression)
    separator = " | " if isinstance(expression, Alternatives) else " "
    return separator.join(parts)


def _counts(repeat: Repeat) -> str:
    for sign, counts in REPEAT_SIGNS.items():
        if counts == (repeat.least, repeat.most):
            return sign
    return f"{{{repeat.least},{repeat.most or ''}}}"


@functools.cache
def _size(expression: Expression) -> int:
    return 1 + sum(map(_size, parts_of(expression)))


@functools.cache
def _pattern(regular: Expression) -> str:
    match regular:
        case Character(members):
            return _class(members)
        case Series(parts):
            return "".join(map(_pattern, parts)) or "(?:)"
        case Alternatives(()):
            return r"[^\x00-\x{10FFFF}]"
        case Alternatives(parts):
            return f"(?:{'|'.join(map(_pattern, parts))})"
        case Repeat(Character() | Alternatives() as body):
            return _pattern(body) + _counts(regular)
        case Repeat(body):
            return f"(?:{_pattern(body)}){_counts(regular)}"
    assert isinstance(regular, Terminal)
    return _pattern(regular.body)


def _class(members: int) -> str:
    if members == characters.ANY:
        return "(?s:.)"
    is_negated = members <= 0
    if not is_negated and members.bit_count() == 1:
        return _escaped(members.bit_length() - 1)
    listed = ~members & characters.ANY if is_negated else members
    ranges = [
        _escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}"
        for first, last in characters.ranges(listed)
    ]
    opener = "[^" if is_negated else "["
    return f"{opener}{''.join(ranges)}]"


def _escaped(point: int) -> str:
    text = chr(point)
    return text if text.isalnum() or text in _PLAIN_SIGNS else f"\\x{{{point:X}}}"
