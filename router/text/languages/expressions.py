"""The parts of a grammar, whichever syntax it came in.

Build them with the functions here. Those give one object for equal parts, so `is` compares them.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from router.text.languages import characters

# llguidance counts in 32 bits.
_MOST_REPEATS = 10**9


class BadGrammar(ValueError):
    pass


class Expression:
    pass


@dataclass(frozen=True, eq=False)
class Character(Expression):
    members: int  # a set, as `characters` defines them


@dataclass(frozen=True, eq=False)
class Series(Expression):
    parts: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Alternatives(Expression):
    parts: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Repeat(Expression):
    body: Expression
    least: int
    most: int | None
    is_lazy: bool


@dataclass(frozen=True, eq=False)
class Reference(Expression):
    name: Hashable


@dataclass(frozen=True, eq=False)
class Assertion(Expression):
    """Matches no text. It holds between a character in `behind` and a character in `ahead`."""

    behind: int
    ahead: int


@dataclass(frozen=True, eq=False)
class Terminal(Expression):
    """What Lark matches with one regex."""

    body: Expression


@dataclass(frozen=True, eq=False)
class TokenSet(Expression):
    """One of the model's tokens, by id."""

    ranges: tuple[tuple[int, int], ...]
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Lexeme(Expression):
    """What llguidance's lexer reads as one. Each place in a grammar has an object of its own."""

    body: Expression
    is_greedy: bool = False  # Whether the grammar's author wants its longest match.


Productions = dict[Hashable, Expression]
ROOT = "<root>"  # the name of the whole text, to which nothing refers

EMPTY: Expression = Series(())  # It matches the empty text.
NOTHING: Expression = Alternatives(())  # It matches no text at all.

# The least and the most rounds that each sign allows.
REPEAT_SIGNS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}

reference = functools.cache(Reference)
assertion = functools.cache(Assertion)
_character = functools.cache(Character)
_series = functools.cache(Series)
_alternatives = functools.cache(Alternatives)
_repeat = functools.cache(Repeat)
_terminal = functools.cache(Terminal)


def character(members: int) -> Expression:
    members &= characters.ANY
    return _character(members) if members else NOTHING


def literal(text: str) -> Expression:
    return series(*map(_letter, text))


@functools.cache
def _letter(text: str) -> Expression:
    return character(characters.of(text))


def series(*parts: Expression) -> Expression:
    kept = tuple(part for part in parts if part is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    if not kept:
        return EMPTY
    return kept[0] if len(kept) == 1 else _series(kept)


def either(*parts: Expression) -> Expression:
    """The parts keep their order, since a regex prefers the first that matches."""
    kept = tuple(dict.fromkeys(part for part in parts if part is not NOTHING))
    if not kept:
        return NOTHING
    return kept[0] if len(kept) == 1 else _alternatives(kept)


def repeat(body: Expression, least: int, most: int | None, is_lazy: bool = False) -> Expression:
    if most is not None and most < least:
        raise BadGrammar(f"something is repeated at least {least} times, but at most {most}")
    if max(least, most or 0) > _MOST_REPEATS:
        raise BadGrammar(f"something is repeated more than {_MOST_REPEATS:,} times")
    if most == 0 or body is EMPTY:
        return EMPTY
    if body is NOTHING:
        return NOTHING if least else EMPTY
    if least == most == 1:
        return body
    if is_regular(body) and may_be_empty(body):
        least = 0
    return _repeat(body, least, most, is_lazy)


def remaining(whole: Repeat) -> Expression:
    """What is left of a repetition after one round."""
    most = None if whole.most is None else whole.most - 1
    return repeat(whole.body, max(0, whole.least - 1), most, whole.is_lazy)


def terminal(body: Expression) -> Expression:
    return body if body in (EMPTY, NOTHING) else _terminal(body)


def in_runs(parts: Iterable[Expression]) -> list[Expression]:
    """The parts of a series, with each run of regular ones joined."""
    runs: list[Expression] = []
    for is_run, group in itertools.groupby(parts, is_regular):
        members = list(group)
        runs += [series(*members)] if is_run else members
    return runs


def parts_of(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Series(parts) | Alternatives(parts):
            return parts
        case Repeat(body) | Terminal(body):
            return (body,)
    return ()


def mapped(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """The same kind of expression, with `change` applied to each of its direct parts."""
    match expression:
        case Series(parts):
            return series(*map(change, parts))
        case Alternatives(parts):
            return either(*map(change, parts))
        case Repeat(body, least, most, is_lazy):
            return repeat(change(body), least, most, is_lazy)
        case Terminal(body):
            return terminal(change(body))
    return expression


def substituted(
    expression: Expression, replacements: Mapping[Expression, Expression]
) -> Expression:
    """Replaces parts at any depth. It skips regular parts, so use it for references and lexemes."""

    @functools.cache
    def visit(part: Expression) -> Expression:
        if part in replacements:
            return replacements[part]
        return part if is_regular(part) else mapped(part, visit)

    return visit(expression)


def within(expressions: Iterable[Expression]) -> list[Expression]:
    """These expressions and their parts at any depth, each once."""
    found = list(dict.fromkeys(expressions))
    seen = set(found)
    for expression in found:
        for part in parts_of(expression):
            if part not in seen:
                seen.add(part)
                found.append(part)
    return found


@functools.cache
def is_regular(expression: Expression) -> bool:
    """Whether it is made of characters alone, so that it can be in a lexeme."""
    if isinstance(expression, Reference | Assertion | TokenSet | Lexeme):
        return False
    return all(map(is_regular, parts_of(expression)))


@functools.cache
def may_be_empty(regular: Expression) -> bool:
    match regular:
        case Series(parts):
            return all(map(may_be_empty, parts))
        case Repeat(least=least):
            return least == 0
    return any(map(may_be_empty, parts_of(regular)))
