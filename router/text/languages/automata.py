"""Answers questions about regular expressions by following them a character at a time.

A state is the expressions that are left to match, one for each way of reading the text so far.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from router.text.languages.characters import ANY
from router.text.languages.expressions import (
    EMPTY,
    NOTHING,
    Character,
    Expression,
    Repeat,
    Series,
    character,
    either,
    mapped,
    may_be_empty,
    parts_of,
    remaining,
    repeat,
    series,
)

# A count takes a state for each round, or far more, so larger ones are taken as unbounded.
_LARGEST_EXACT_COUNT = 8

Graph = Mapping[Any, Mapping[Any, Expression]]  # the text of each edge, by its two nodes
_State = frozenset[Expression]
_Ranking = tuple[Expression, ...]  # a state, in the order in which `re` would try its parts


class _Step(NamedTuple):
    members: int
    rest: Expression


_STOP = _Step(0, NOTHING)  # The match may end here.


@dataclass(frozen=True)
class Contest:
    """What happens when two lexemes begin at the same place. It errs towards more."""

    may_tie: bool  # Some text matches both.
    overrun: int  # the characters with which the second can go on, where the first can end


@functools.cache
def contest(first: Expression, second: Expression) -> Contest:
    may_tie = False
    overrun = 0
    for ours, theirs in _joint_states(_start(first), _start(second)):
        if _accepts(ours):
            may_tie |= _accepts(theirs)
            overrun |= _next_characters(theirs)
    return Contest(may_tie, overrun)


@functools.cache
def first_characters(expression: Expression) -> int:
    return _next_characters(frozenset([expression]))


@functools.cache
def may_run_into(expression: Expression, follower: Expression) -> bool:
    """Whether a match might have a longer one, which takes in some of the follower's text."""
    ends = frozenset[Expression]().union(*_accepting_states(expression))
    pairs = _joint_states(ends, _start(follower))
    return any(_accepts(ours) or _accepts(theirs) for ours, theirs in pairs)


@functools.cache
def always_absorbed(expression: Expression) -> int:
    """Characters that make a longer match of every match. It errs towards fewer."""
    if _loosened(expression) is not expression:
        return 0
    absorbed = ANY
    for state in _accepting_states(expression):
        absorbed &= sum(members for members, after in _transitions(state) if _accepts(after))
    return absorbed


@functools.cache
def absorbs_itself(expression: Expression) -> bool:
    """Whether two matches in a row are one, if the first can go on into the second at all.

    It errs towards no.
    """
    if isinstance(expression, Repeat) and expression.most is None:
        return True
    if _loosened(expression) is not expression:
        return False
    return all(
        not (_next_characters(second) & ~_next_characters(first))
        and (_accepts(first) or not _accepts(second))
        for end in _accepting_states(expression)
        for first, second in _joint_states(end, _start(expression))
    )


@functools.cache
def preferred(expression: Expression) -> Expression:
    """The texts that `re.match` would take whole. For `a|ab` that is only `a`."""
    rankings = _ranked_graph(_loosened(expression))
    if all(_ranked_steps(ranking)[-1:] == _all_steps(ranking)[-1:] for ranking in rankings):
        return expression
    graph = _ranked_graph(expression)
    ends = [ranking for ranking in graph if any(map(may_be_empty, ranking))]
    return paths(graph, (expression,), ends)


def paths(graph: Graph, start: Hashable, ends: Iterable[Hashable]) -> Expression:
    """The texts along a graph's edges, found by taking out one node after another."""
    source = object()
    sink = object()
    edges = {node: dict(targets) for node, targets in graph.items()} | {source: {start: EMPTY}}
    for end in ends:
        edges[end][sink] = EMPTY
    origins: dict[Hashable, dict[Hashable, None]] = {node: {} for node in [*graph, sink]}
    for node, targets in edges.items():
        for target in targets:
            origins[target][node] = None

    left = list(reversed(list(graph)))
    while left:
        node = min(left, key=lambda each: len(origins[each]) * len(edges[each]))
        left.remove(node)
        loop = repeat(edges[node].pop(node, NOTHING), 0, None)
        origins[node].pop(node, None)
        for origin in origins[node]:
            way_in = edges[origin].pop(node)
            for target, way_out in edges[node].items():
                known = edges[origin].get(target, NOTHING)
                edges[origin][target] = either(known, series(way_in, loop, way_out))
                origins[target][origin] = None
        for target in edges[node]:
            del origins[target][node]
    return edges[source].get(sink, NOTHING)


@functools.cache
def _steps(expression: Expression) -> tuple[_Step, ...]:
    """The ways to read one character, or to stop, in the order in which `re` tries them."""
    steps: list[_Step] = []
    match expression:
        case Character(members):
            steps = [_Step(members, EMPTY)]
        case Series(()):
            steps = [_STOP]
        case Series(parts):
            tail = series(*parts[1:])
            for step in _steps(parts[0]):
                steps += _steps(tail) if step is _STOP else [_followed(step, tail)]
        case Repeat(body, least, _, is_lazy):
            tail = remaining(expression)
            steps = [step if step is _STOP else _followed(step, tail) for step in _steps(body)]
            if least == 0:
                steps.insert(0 if is_lazy else len(steps), _STOP)
        case _:
            steps = [step for part in parts_of(expression) for step in _steps(part)]
    return tuple(dict.fromkeys(steps))


def _followed(step: _Step, tail: Expression) -> _Step:
    return _Step(step.members, series(step.rest, tail))


def _all_steps(state: Iterable[Expression]) -> list[_Step]:
    return list(dict.fromkeys(step for expression in state for step in _steps(expression)))


def _ranked_steps(ranking: _Ranking) -> list[_Step]:
    """Once `re` has a match, it tries nothing that ranks lower."""
    steps = _all_steps(ranking)
    return steps[: steps.index(_STOP) + 1] if _STOP in steps else steps


def _ranked_graph(expression: Expression) -> dict[_Ranking, dict[Hashable, Expression]]:
    graph: dict[_Ranking, dict[Hashable, Expression]] = {}
    unvisited: list[_Ranking] = [(expression,)]
    while unvisited:
        ranking = unvisited.pop()
        if ranking not in graph:
            moves = _disjoint(_ranked_steps(ranking))
            graph[ranking] = {after: character(members) for members, after in moves}
            unvisited += [after for _, after in moves]
    return graph


def _disjoint(steps: list[_Step]) -> list[tuple[int, _Ranking]]:
    """Sets of characters that share none, each with all that is left after it, in order."""
    sets: list[int] = []
    for members in dict.fromkeys(step.members for step in steps):
        pieces = [piece for known in sets for piece in (known & members, known & ~members)]
        sets = [piece for piece in [*pieces, members & ~sum(sets)] if piece]
    moves: dict[_Ranking, int] = {}
    for members in sets:
        rests = tuple(dict.fromkeys(step.rest for step in steps if step.members & members))
        moves[rests] = moves.get(rests, 0) | members
    return [(members, rests) for rests, members in moves.items()]


@functools.cache
def _transitions(state: _State) -> list[tuple[int, _State]]:
    return [(members, frozenset(rests)) for members, rests in _disjoint(_all_steps(state))]


def _joint_states(first: _State, second: _State) -> Iterator[tuple[_State, _State]]:
    """The pairs of states to which one text, of a character or more, leads from these."""
    seen = set()
    unvisited = [(first, second)]
    while unvisited:
        ours, theirs = unvisited.pop()
        for our_members, our_next in _transitions(ours):
            for their_members, their_next in _transitions(theirs):
                pair = (our_next, their_next)
                if our_members & their_members and pair not in seen:
                    seen.add(pair)
                    unvisited.append(pair)
                    yield pair


@functools.cache
def _accepting_states(expression: Expression) -> list[_State]:
    match expression:
        case Series(parts) if all(isinstance(part, Character) for part in parts):
            # Grammars have thousands of plain strings, which need not be followed.
            return [frozenset([EMPTY])]
    start = _start(expression)
    states = [start, *(state for state, _ in _joint_states(start, start))]
    return [state for state in states if _accepts(state)]


def _start(expression: Expression) -> _State:
    return frozenset([_loosened(expression)])


def _accepts(state: _State) -> bool:
    return any(map(may_be_empty, state))


def _next_characters(state: _State) -> int:
    return sum(members for members, _ in _transitions(state))


@functools.cache
def _loosened(expression: Expression) -> Expression:
    match expression:
        case Repeat(body, least, most, is_lazy) if (most or least) > _LARGEST_EXACT_COUNT:
            return repeat(_loosened(body), min(least, 1), None, is_lazy)
    return mapped(expression, _loosened)
