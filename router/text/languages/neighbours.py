"""Finds which lexemes of a grammar may follow each other, and which may begin at the same place.

It does not track from where a rule was entered, so it may find too many, but never too few.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from router.text.languages import automata
from router.text.languages.expressions import (
    EMPTY,
    ROOT,
    Alternatives,
    Expression,
    Lexeme,
    Productions,
    Reference,
    Repeat,
    Series,
    is_regular,
    may_be_empty,
    parts_of,
)

END = Lexeme(EMPTY)  # It follows the last lexeme of the text.
_SKIPPED = Lexeme(EMPTY)  # Among an expression's first lexemes, it says that there may be none.


@dataclass(frozen=True, eq=False)
class _NextRound(Lexeme):
    """A follower that begins a loop's next round, and that may safely read on into itself.

    In `([a-z]+ | group)*`, two words in a row can as well be read as one.
    """

    original: Lexeme = END


_Lexemes = frozenset[Lexeme]


class Neighbours:
    def __init__(self, rules: Productions) -> None:
        """Every character in the rules must be within a lexeme."""
        self._rules = rules
        self._rule_firsts: dict[Hashable, _Lexemes] = dict.fromkeys(rules, frozenset())
        self._firsts: dict[Expression, _Lexemes] = {}
        self._find_firsts()

        self.followers: defaultdict[Lexeme, set[Lexeme]] = defaultdict(set)
        # The lexemes that can follow themselves where the two cannot be read as one.
        self._needs_itself: set[Lexeme] = set()
        self._next_rounds: dict[Repeat, _Lexemes] = {}
        self._rule_followers: dict[Hashable, _Lexemes] = dict.fromkeys(rules, frozenset())
        self._rule_followers[ROOT] = frozenset([END])
        self._unvisited: set[Hashable] = {ROOT}
        while self._unvisited:
            name = self._unvisited.pop()
            self._pass_down(rules[name], self._rule_followers[name])

    def distinct_followers(self, lexeme: Lexeme) -> set[Lexeme]:
        """The followers that the lexeme must not read on into."""
        followers = self.followers[lexeme]
        return followers if lexeme in self._needs_itself else followers - {lexeme}

    def rivals(self) -> dict[Lexeme, set[Lexeme]]:
        """For each lexeme, those that the lexer may be reading at the same time, and itself."""
        firsts = self._rule_firsts[ROOT] - {_SKIPPED}
        rivals = defaultdict(set, {lexeme: set(firsts) for lexeme in firsts})
        changed = set(firsts)
        while changed:
            lexeme = changed.pop()
            if self.followers[lexeme] == {END}:
                continue
            tied = [rival for rival in rivals[lexeme] if _may_tie(lexeme, rival)]
            together = set[Lexeme]().union(*(self.followers[rival] for rival in tied)) - {END}
            for follower in self.followers[lexeme] - {END}:
                if not together <= rivals[follower]:
                    rivals[follower] |= together
                    changed.add(follower)
        return rivals

    def _find_firsts(self) -> None:
        known = None
        while known != self._rule_firsts:
            known = dict(self._rule_firsts)
            self._firsts.clear()
            for name, body in self._rules.items():
                self._rule_firsts[name] = self._first(body)

    def _first(self, expression: Expression) -> _Lexemes:
        if isinstance(expression, Reference):
            return self._rule_firsts[expression.name]
        if expression not in self._firsts:
            self._firsts[expression] = self._find_first(expression)
        return self._firsts[expression]

    def _find_first(self, expression: Expression) -> _Lexemes:
        match expression:
            case Lexeme(body):
                is_optional = is_regular(body) and may_be_empty(body)
                return frozenset([expression, _SKIPPED] if is_optional else [expression])
            case Repeat(body, 0):
                return self._first(body) | {_SKIPPED}
            case Series(parts):
                firsts = frozenset([_SKIPPED])
                for part in reversed(parts):
                    firsts = self._first_before(part, firsts)
                return firsts
        return frozenset[Lexeme]().union(*map(self._first, parts_of(expression)))

    def _first_before(self, expression: Expression, after: _Lexemes) -> _Lexemes:
        """The first lexemes of the expression, if what follows it begins with one of `after`."""
        firsts = self._first(expression)
        if _SKIPPED in firsts:
            return (firsts - {_SKIPPED}) | after
        return firsts

    def _pass_down(self, expression: Expression, after: _Lexemes) -> None:
        """Records the followers of each lexeme within an expression that `after` may follow."""
        match expression:
            case Lexeme():
                originals = (
                    each.original if isinstance(each, _NextRound) else each for each in after
                )
                self.followers[expression].update(originals)
                if expression in after:
                    self._needs_itself.add(expression)
            case Reference(name) if not after <= self._rule_followers[name]:
                self._rule_followers[name] |= after
                self._unvisited.add(name)
            case Repeat(body, _, 1):
                self._pass_down(body, after)
            case Repeat(body):
                self._pass_down(body, after | self._next_round(expression))
            case Alternatives(parts):
                for part in parts:
                    self._pass_down(part, after)
            case Series(parts):
                for part in reversed(parts):
                    self._pass_down(part, after)
                    after = self._first_before(part, after)

    def _next_round(self, loop: Repeat) -> _Lexemes:
        """The lexemes that may begin another round of the loop."""
        if loop not in self._next_rounds:
            firsts = self._first(loop.body) - {_SKIPPED}
            can_lose_a_round = loop.least <= 1
            mergeable = set(filter(_absorbs_itself, firsts)) if can_lose_a_round else set()
            if mergeable:
                mergeable -= self._last_after_others(loop.body)
            again = {_NextRound(lexeme.body, original=lexeme) for lexeme in mergeable}
            self._next_rounds[loop] = (firsts - mergeable) | again
        return self._next_rounds[loop]

    def _last_after_others(self, whole: Expression) -> set[Expression]:
        """The parts that may end the `whole` after some other part of it has matched."""
        seen = set()
        unvisited = [(whole, False)]
        while unvisited:
            visit = unvisited.pop()
            if visit in seen:
                continue
            seen.add(visit)
            expression, is_preceded = visit
            match expression:
                case Reference(name):
                    unvisited.append((self._rules[name], is_preceded))
                case Repeat(body, _, most):
                    unvisited.append((body, is_preceded or most != 1))
                case Alternatives(parts):
                    unvisited += [(part, is_preceded) for part in parts]
                case Series(parts):
                    for at, part in reversed(list(enumerate(parts))):
                        unvisited.append((part, is_preceded or at > 0))
                        if _SKIPPED not in self._first(part):
                            break
        return {expression for expression, is_preceded in seen if is_preceded}


def initials(lexemes: set[Lexeme]) -> int:
    """The characters with which any of these lexemes can begin."""
    members = 0
    for body in {lexeme.body for lexeme in lexemes if is_regular(lexeme.body)}:
        members |= automata.first_characters(body)
    return members


def _absorbs_itself(lexeme: Lexeme) -> bool:
    return is_regular(lexeme.body) and automata.absorbs_itself(lexeme.body)


def _may_tie(first: Lexeme, second: Lexeme) -> bool:
    has_tokens = not (is_regular(first.body) and is_regular(second.body))
    return has_tokens or automata.contest(first.body, second.body).may_tie
