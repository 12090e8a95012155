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


class _Move(NamedTuple):
    """To read one of these characters, after which `rest` is left to match."""

    members: int
    rest: Expression


_STOP = _Move(0, NOTHING)  # The match may end here.


@dataclass(frozen=True)
class Contest:
    """What may happen when two lexemes begin at the same place. It may overstate, but not miss."""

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
    """The characters that turn any match into a longer match. It may miss some."""
    if _loosened(expression) is not expression:
        return 0
    absorbed = ANY
    for state in _accepting_states(expression):
        absorbed &= sum(members for members, after in _transitions(state) if _accepts(after))
    return absorbed


@functools.cache
def absorbs_itself(expression: Expression) -> bool:
    """Whether two matches in a row are one, if the first can go on into the second at all.

    When in doubt, it answers no.
    """
    if isinstance(expression, Repeat) and expression.most is None:
        return True
    if _loosened(expression) is not expression:
        return False
    for end in _accepting_states(expression):
        for first, second in _joint_states(end, _start(expression)):
            only_second_goes_on = _next_characters(second) & ~_next_characters(first)
            only_second_can_end = _accepts(second) and not _accepts(first)
            if only_second_goes_on or only_second_can_end:
                return False
    return True


@functools.cache
def preferred(expression: Expression) -> Expression:
    """The texts that `re.match` would take whole. For `a|ab` that is only `a`."""
    rankings = _ranked_graph(_loosened(expression))
    drops_no_move = all(_ranked_moves(each) == _all_moves(each) for each in rankings)
    if drops_no_move:
        return expression
    graph = _ranked_graph(expression)
    ends = [ranking for ranking in graph if any(map(may_be_empty, ranking))]
    return paths(graph, (expression,), ends)


def paths(graph: Graph, start: Hashable, ends: Iterable[Hashable]) -> Expression:
    """The texts along a graph's paths from `start` to any of `ends`, by state elimination."""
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
def _moves(expression: Expression) -> tuple[_Move, ...]:
    """The ways to read one character, or to stop, in the order in which `re` tries them."""
    moves: list[_Move] = []
    match expression:
        case Character(members):
            moves = [_Move(members, EMPTY)]
        case Series(()):
            moves = [_STOP]
        case Series(parts):
            tail = series(*parts[1:])
            for move in _moves(parts[0]):
                moves += _moves(tail) if move is _STOP else [_followed(move, tail)]
        case Repeat(body, least, _, is_lazy):
            tail = remaining(expression)
            moves = [move if move is _STOP else _followed(move, tail) for move in _moves(body)]
            if least == 0:
                moves.insert(0 if is_lazy else len(moves), _STOP)
        case _:
            moves = [move for part in parts_of(expression) for move in _moves(part)]
    return tuple(dict.fromkeys(moves))


def _followed(move: _Move, tail: Expression) -> _Move:
    return _Move(move.members, series(move.rest, tail))


def _all_moves(state: Iterable[Expression]) -> list[_Move]:
    return list(dict.fromkeys(move for expression in state for move in _moves(expression)))


def _ranked_moves(ranking: _Ranking) -> list[_Move]:
    """Once `re` has a match, it tries nothing that ranks lower."""
    moves = _all_moves(ranking)
    return moves[: moves.index(_STOP) + 1] if _STOP in moves else moves


def _ranked_graph(expression: Expression) -> dict[_Ranking, dict[Hashable, Expression]]:
    graph: dict[_Ranking, dict[Hashable, Expression]] = {}
    unvisited: list[_Ranking] = [(expression,)]
    while unvisited:
        ranking = unvisited.pop()
        if ranking not in graph:
            edges = _disjoint(_ranked_moves(ranking))
            graph[ranking] = {after: character(members) for members, after in edges}
            unvisited += [after for _, after in edges]
    return graph


def _disjoint(moves: list[_Move]) -> list[tuple[int, _Ranking]]:
    """Splits the moves' characters into disjoint sets, each with what may be left after it."""
    sets: list[int] = []
    for members in dict.fromkeys(move.members for move in moves):
        pieces = [piece for known in sets for piece in (known & members, known & ~members)]
        unseen = members & ~sum(sets)
        sets = [piece for piece in [*pieces, unseen] if piece]
    members_by_rests: dict[_Ranking, int] = {}
    for members in sets:
        rests = tuple(dict.fromkeys(move.rest for move in moves if move.members & members))
        members_by_rests[rests] = members_by_rests.get(rests, 0) | members
    return [(members, rests) for rests, members in members_by_rests.items()]


@functools.cache
def _transitions(state: _State) -> list[tuple[int, _State]]:
    return [(members, frozenset(rests)) for members, rests in _disjoint(_all_moves(state))]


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
    """With large counts made unbounded, so that it matches more texts but has few states."""
    match expression:
        case Repeat(body, least, most, is_lazy) if (most or least) > _LARGEST_EXACT_COUNT:
            return repeat(_loosened(body), min(least, 1), None, is_lazy)
    return mapped(expression, _loosened)
