"""Cuts a grammar into lexemes that are long, but never read past the place where one should end.

Each regular part begins as one lexeme. Those in conflict are split into their parts, until none is.
At worst, the parts are single characters, which cannot read on.
"""

from router.text.languages import conflicts
from router.text.languages.expressions import (
    EMPTY,
    NOTHING,
    Alternatives,
    Character,
    Expression,
    Lexeme,
    Productions,
    Repeat,
    Series,
    Terminal,
    TokenSet,
    character,
    either,
    in_runs,
    is_regular,
    mapped,
    repeat,
    series,
    substituted,
    terminal,
)

# Longer lists of alternatives are halved, so that those outside the conflict stay together.
_MOST_PIECES = 8


def cut(rules: Productions) -> Productions:
    rules = {name: _longest(body) for name, body in rules.items()}
    while overlong := conflicts.overlong(rules):
        pieces: dict[Expression, Expression] = {
            lexeme: _split(lexeme.body, culprits) for lexeme, culprits in overlong.items()
        }
        rules = {name: substituted(body, pieces) for name, body in rules.items()}
    return rules


def _longest(expression: Expression) -> Expression:
    """The same expression, with each run of regular parts as one lexeme."""
    if is_regular(expression) or isinstance(expression, TokenSet):
        return _lexeme(expression)
    match expression:
        case Series(parts):
            return series(*map(_longest, in_runs(parts)))
        case Alternatives(parts):
            return _longest_alternatives(parts, is_looped=False)
        case Repeat(Alternatives(parts), 0 | 1 as least, None):
            return repeat(_longest_alternatives(parts, is_looped=True), least, None)
        case Lexeme(body, is_greedy):
            return Lexeme(body, is_greedy)
    return mapped(expression, _longest)


def _longest_alternatives(parts: tuple[Expression, ...], is_looped: bool) -> Expression:
    """The regular parts become one lexeme. In a loop, that lexeme takes all the rounds it can."""
    regular = either(*filter(is_regular, parts))
    others = [_longest(part) for part in parts if not is_regular(part)]
    return either(*others, _lexeme(repeat(regular, 1, None) if is_looped else regular))


def _lexeme(body: Expression) -> Expression:
    return body if body in (EMPTY, NOTHING) else Lexeme(body)


def _split(body: Expression, culprits: int) -> Expression:
    """Smaller lexemes for the same texts. `culprits` are the characters at which it overran."""
    match body:
        case Repeat(Character(members), 0 | 1 as least, None) if members & ~culprits:
            # Only the culprits need come one at a time, which is slow.
            run = Lexeme(repeat(character(members & ~culprits), 1, None))
            return repeat(either(run, Lexeme(character(members & culprits))), least, None)
        case Terminal(Series(parts)):
            # What is left of a terminal may have to stay whole, so take off no more than its head.
            return series(Lexeme(terminal(parts[0])), Lexeme(terminal(series(*parts[1:]))))
        case Terminal(inner):
            return mapped(inner, lambda part: _lexeme(terminal(part)))
        case Alternatives(parts) if len(parts) > _MOST_PIECES:
            middle = len(parts) // 2
            return either(Lexeme(either(*parts[:middle])), Lexeme(either(*parts[middle:])))
    return mapped(body, _lexeme)
