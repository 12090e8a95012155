"""Cuts a grammar into lexemes that are long, but never read past the place where one should end.

The lexer ends a lexeme only at a character with which none of its rivals can go on. So a text is
lost if a lexeme can end, a rival can read on, and the next lexeme can begin with that character.
Such a rival is split into its parts, until that is so nowhere. At worst, the parts are single
characters, which cannot read on.
"""

from collections import defaultdict

from router.text.languages import automata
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
from router.text.languages.neighbours import Neighbours, first_characters

# Longer lists of alternatives are halved, so that those with no part in the trouble stay together.
_MOST_PIECES = 8


def cut(rules: Productions) -> Productions:
    rules = {name: _longest(body) for name, body in rules.items()}
    while overlong := _overlong(rules):
        pieces: dict[Expression, Expression] = {
            lexeme: _split(lexeme.body, culprits) for lexeme, culprits in overlong.items()
        }
        rules = {name: substituted(body, pieces) for name, body in rules.items()}
    return rules


def _longest(expression: Expression) -> Expression:
    """With each run of regular parts as one lexeme."""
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
    """The regular ones are one lexeme. In a loop, that takes as many rounds as it can."""
    regular = either(*filter(is_regular, parts))
    others = [_longest(part) for part in parts if not is_regular(part)]
    return either(*others, _lexeme(repeat(regular, 1, None) if is_looped else regular))


def _lexeme(body: Expression) -> Expression:
    return body if body in (EMPTY, NOTHING) else Lexeme(body)


def _overlong(rules: Productions) -> dict[Lexeme, int]:
    """The lexemes to split, each with the characters at which it would wrongly read on."""
    neighbours = Neighbours(rules)
    rivals = neighbours.rivals()
    culprits = defaultdict[Lexeme, int](int)
    for lexeme, others in rivals.items():
        upcoming = first_characters(neighbours.followers[lexeme])
        if not (upcoming and is_regular(lexeme.body)):
            continue
        distinct = first_characters(neighbours.distinct_followers(lexeme))
        for rival in others:
            if is_regular(rival.body):
                overrun = automata.contest(lexeme.body, rival.body).overrun
                culprits[rival] |= overrun & (distinct if rival.body is lexeme.body else upcoming)
    return {
        lexeme: members
        for lexeme, members in culprits.items()
        if members and not _must_stay_whole(lexeme, rivals[lexeme])
    }


def _must_stay_whole(lexeme: Lexeme, rivals: set[Lexeme]) -> bool:
    """A greedy name would read on past each piece of a keyword, so there the longest wins."""
    if lexeme.is_greedy:
        return True
    if not isinstance(lexeme.body, Terminal):
        return False
    greedy = first_characters({rival for rival in rivals if rival.is_greedy})
    return bool(greedy & automata.first_characters(lexeme.body))


def _split(body: Expression, culprits: int) -> Expression:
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
