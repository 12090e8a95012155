"""Replaces assertions, which llguidance lacks, by the texts that satisfy them.

It follows each expression from a `_Place`, and sorts its texts by the place at which they end. So
`.*\\b` followed by `a` keeps only those texts of `.*` that do not end in a word character.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from router.text.languages import automata
from router.text.languages.characters import ANY, ANY_OR_EDGE, EDGE
from router.text.languages.expressions import (
    EMPTY,
    NOTHING,
    ROOT,
    Alternatives,
    Assertion,
    Character,
    Expression,
    Productions,
    Reference,
    Repeat,
    Series,
    Terminal,
    character,
    either,
    in_runs,
    is_regular,
    mapped,
    may_be_empty,
    parts_of,
    reference,
    remaining,
    repeat,
    series,
    terminal,
    within,
)


class _Place(NamedTuple):
    """What is known at a point between two characters of a text."""

    behind: int  # The last character is in this set, whose members no assertion tells apart.
    ahead: int  # The next character must be in this set.


_Outcomes = dict[_Place, Expression]  # an expression's texts, by the place at which they end


def resolved(rules: Productions) -> Productions:
    assertions = [part for part in within(rules.values()) if isinstance(part, Assertion)]
    return _Resolver(rules, assertions).resolved() if assertions else rules


def resolved_alone(expression: Expression) -> Expression:
    return resolved({ROOT: expression})[ROOT]


class _Resolver:
    def __init__(self, rules: Productions, assertions: list[Assertion]) -> None:
        self._rules = rules
        # Split the characters into kinds, such that each look behind takes a kind whole or not.
        self._kinds = [ANY]
        for each in assertions:
            halves = ((kind & each.behind, kind & ~each.behind) for kind in self._kinds)
            self._kinds = [half for half in itertools.chain(*halves) if half]
        self._rule_outcomes: dict[tuple[Hashable, _Place], _Outcomes] = {}
        self._outcomes = functools.cache(self._find_outcomes)

    def resolved(self) -> Productions:
        """Each rule becomes several: one for each pair of places where it can begin and end."""
        while True:
            known = self._count_known()
            self._outcomes.cache_clear()  # Outcomes grow as more is known of the rules.
            whole = self._outcomes(self._rules[ROOT], _Place(EDGE, ANY_OR_EDGE), False)
            for name, start in list(self._rule_outcomes):
                self._rule_outcomes[name, start] = self._outcomes(self._rules[name], start, True)
            has_settled = self._count_known() == known
            if has_settled:
                break
        complete_texts = [texts for end, texts in whole.items() if end.ahead & EDGE]
        rules: Productions = {ROOT: either(*complete_texts)}
        for (name, start), outcomes in self._rule_outcomes.items():
            rules |= {(name, start, end): body for end, body in outcomes.items()}
        return rules

    def _count_known(self) -> int:
        return sum(1 + len(outcomes) for outcomes in self._rule_outcomes.values())

    def _find_outcomes(self, expression: Expression, start: _Place, is_watched: bool) -> _Outcomes:
        """`is_watched` says whether anything later may look behind at the last character."""
        if is_regular(expression):
            return self._of_regular(expression, start, is_watched)
        match expression:
            case Assertion(behind, ahead):
                holds = start.behind & behind and start.ahead & ahead
                return {_Place(start.behind, start.ahead & ahead): EMPTY} if holds else {}
            case Reference(name):
                ends = self._rule_outcomes.setdefault((name, start), {})
                return {end: reference((name, start, end)) for end in ends}
            case Terminal(body):
                outcomes = self._outcomes(body, start, is_watched)
                return {end: terminal(texts) for end, texts in outcomes.items()}
            case Series(parts):
                return self._of_series(parts, start, is_watched)
            case Repeat(body, 0, None):
                return self._of_loop(body, start)
            case Repeat(body, least, None):
                return self._of_series([body] * least + [repeat(body, 0, None)], start, is_watched)
            case Repeat(body, least, int(most)):
                rounds = [body] * least + [either(body, EMPTY)] * (most - least)
                return self._of_series(rounds, start, is_watched)
        options = (self._outcomes(part, start, is_watched) for part in parts_of(expression))
        return _merged(outcome for option in options for outcome in option.items())

    def _of_regular(self, expression: Expression, start: _Place, is_watched: bool) -> _Outcomes:
        if start.ahead == ANY_OR_EDGE and not is_watched:
            return {start: expression} if expression is not NOTHING else {}
        outcomes = [(start, EMPTY)] if may_be_empty(expression) else []
        texts = _narrowed(expression, start.ahead, at_end=False)
        if not is_watched:
            return _merged([*outcomes, (_Place(ANY, ANY_OR_EDGE), texts)])
        for kind in self._kinds:
            outcomes.append((_Place(kind, ANY_OR_EDGE), _narrowed(texts, kind, at_end=True)))
        return _merged(outcomes)

    def _of_series(self, parts: Iterable[Expression], start: _Place, is_watched: bool) -> _Outcomes:
        runs = in_runs(parts)
        last_watcher = max((at for at, run in enumerate(runs) if _looks_behind(run)), default=0)
        outcomes = {start: EMPTY}
        for at, run in enumerate(runs):
            is_run_watched = is_watched or at < last_watcher
            outcomes = _merged(
                (end, series(before, texts))
                for middle, before in outcomes.items()
                for end, texts in self._outcomes(run, middle, is_run_watched).items()
            )
        return outcomes

    def _of_loop(self, body: Expression, start: _Place) -> _Outcomes:
        rounds: dict[_Place, _Outcomes] = {}
        unvisited = [start]
        while unvisited:
            place = unvisited.pop()
            if place not in rounds:
                rounds[place] = self._outcomes(body, place, True)
                unvisited += rounds[place]
        return {end: automata.paths(rounds, start, [end]) for end in rounds}


def _merged(outcomes: Iterable[tuple[_Place, Expression]]) -> _Outcomes:
    options: dict[_Place, list[Expression]] = {}
    for end, texts in outcomes:
        if texts is not NOTHING:
            options.setdefault(end, []).append(texts)
    return {end: either(*texts) for end, texts in options.items()}


@functools.cache
def _looks_behind(expression: Expression) -> bool:
    if isinstance(expression, Assertion):
        return expression.behind != ANY_OR_EDGE
    return isinstance(expression, Reference) or any(map(_looks_behind, parts_of(expression)))


@functools.cache
def _narrowed(regular: Expression, members: int, at_end: bool) -> Expression:
    """Only its texts whose first character is in `members`, or whose last is, if `at_end`."""

    def joined(outer: Expression, *inner: Expression) -> Expression:
        """`outer` is at the end that is narrowed, and `inner` runs inward from there."""
        return series(*reversed(inner), outer) if at_end else series(outer, *inner)

    match regular:
        case Character():
            return character(regular.members & members)
        case Repeat(body, least, most):
            narrowed = _narrowed(body, members, at_end)
            if narrowed is body:
                return repeat(body, max(least, 1), most)
            return joined(narrowed, remaining(regular))
        case Series(parts):
            inward = parts[::-1] if at_end else parts
            options = []
            for at, part in enumerate(inward):
                options.append(joined(_narrowed(part, members, at_end), *inward[at + 1 :]))
                if not may_be_empty(part):
                    break
            return either(*options)
    assert isinstance(regular, Alternatives | Terminal)
    return mapped(regular, lambda part: _narrowed(part, members, at_end))
