"""Makes as much of a grammar regular as it readily can, since only that can be in lexemes."""

import functools
from collections import Counter
from collections.abc import Hashable

from router.text.languages.expressions import (
    EMPTY,
    NOTHING,
    ROOT,
    Alternatives,
    Expression,
    Productions,
    Reference,
    Repeat,
    Series,
    either,
    is_regular,
    parts_of,
    reference,
    repeat,
    series,
    substituted,
)


def pruned(rules: Productions) -> Productions:
    """Drops the rules that are never reached or can never end. The rest are `_in_order`."""
    names = _in_order(rules)
    # Take every rule to be endless, and clear each one that has a text without the endless ones.
    endless: dict[Expression, Expression] = {reference(name): NOTHING for name in names}
    count = 0
    while count != len(endless):
        count = len(endless)
        for name in names:
            if reference(name) not in endless:
                continue
            can_end = substituted(rules[name], endless) is not NOTHING
            if can_end:
                del endless[reference(name)]
    rules = {name: substituted(rules[name], endless) for name in names}
    return {name: rules[name] for name in _in_order(rules)}


def simplified(rules: Productions) -> Productions:
    """Turns recursion at a rule's ends into loops. Inlines rules that are regular or used once."""
    rules = pruned(rules)
    uses = Counter[Hashable]()
    for body in rules.values():
        uses.update(_references(body))
    inlined: dict[Expression, Expression] = {}
    kept: Productions = {}
    for name, given in rules.items():
        body = _with_loops(substituted(given, inlined), reference(name))
        is_used_once = uses[name] == 1
        if name != ROOT and (is_regular(body) or is_used_once):
            inlined[reference(name)] = body
        else:
            kept[name] = body
    return kept


def _in_order(rules: Productions) -> list[Hashable]:
    """The rules that are reached. Short of a cycle, each comes after those that it uses."""
    order: list[Hashable] = []
    seen = set[Hashable]()

    def visit(name: Hashable) -> None:
        seen.add(name)
        for used in _references(rules[name]):
            if used not in seen:
                visit(used)
        order.append(name)

    visit(ROOT)
    return order


@functools.cache
def _references(expression: Expression) -> Counter[Hashable]:
    if isinstance(expression, Reference):
        return Counter([expression.name])
    counts = Counter[Hashable]()
    if not is_regular(expression):
        for part in parts_of(expression):
            counts.update(_references(part))
    return counts


def _with_loops(body: Expression, itself: Expression) -> Expression:
    """`a: x a | y` becomes `a: x* y`, and `a: a x | y` becomes `a: y x*`."""
    before, others = _factored(body, itself, at_end=True)
    if before is not NOTHING:
        body = series(repeat(before, 0, None), others)
    after, others = _factored(body, itself, at_end=False)
    if after is not NOTHING:
        body = series(others, repeat(after, 0, None))
    return body


def _factored(body: Expression, itself: Expression, at_end: bool) -> tuple[Expression, Expression]:
    """Splits a rule's body by whether a text has the rule `itself` at its start, or `at_end`.

    Returns what stands beside `itself` in the texts that do, and the texts that do not.
    """
    if body is itself:
        return EMPTY, NOTHING
    if is_regular(body):
        return NOTHING, body
    match body:
        case Alternatives(parts):
            besides, rests = zip(*(_factored(part, itself, at_end) for part in parts), strict=True)
            return either(*besides), either(*rests)
        case Repeat(inner, 0, 1):
            beside, others = _factored(inner, itself, at_end)
            return beside, repeat(others, 0, 1)
        case Series(parts) if at_end:
            beside, others = _factored(parts[-1], itself, at_end)
            return series(*parts[:-1], beside), series(*parts[:-1], others)
        case Series(parts):
            beside, others = _factored(parts[0], itself, at_end)
            return series(beside, *parts[1:]), series(others, *parts[1:])
    return NOTHING, body
