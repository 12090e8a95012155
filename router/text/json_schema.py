"""Turns a client's JSON schema into one that llguidance enforces exactly.

A node is the schema or any schema within it. The functions here change nodes in place.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

from router.conversation import Json
from router.text.grammar_trial import Translation
from router.text.schema_branches import TYPES, target

# llguidance holds numbers as doubles, and counts in 32 bits.
_LARGEST_NUMBER = 2**53
_LARGEST_COUNT = 2**31 - 1
_LARGEST_EXACT_POWER = 22  # of ten, in a double

# Each bound, with the sign of the direction in which it limits numbers.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_INCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_MAX_COUNTS = {"maxLength", "maxItems", "maxProperties"}
_COUNTS = _MAX_COUNTS | {"minLength", "minItems", "minProperties"}

_HOLD_NAMED_SCHEMAS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
}
_HOLD_SCHEMAS = {  # one, or a list
    "items", "prefixItems", "additionalItems", "additionalProperties", "contains", "propertyNames",
    "not", "anyOf", "allOf", "oneOf", "if", "then", "else",
}  # fmt: skip
_HOLD_PATTERNS = ("pattern", "patternProperties")
# Even when it is told to be lenient, llguidance fails on some values of these.
_DOUBTFUL = ("pattern", "patternProperties", "multipleOf", "$id", "$schema", "required", "enum")

_CompileCheck = Callable[[list[Json]], list[bool]]
_Translator = Callable[[list[str]], list[Translation]]


class Unenforceable(ValueError):
    pass


def prepare(
    schemas: list[Json], strict: bool, check: _CompileCheck, translate: _Translator
) -> list[Json]:
    """A strict schema is narrowed or refused. Any other loses the keywords that cannot be kept.

    `check` says of each small schema whether it compiles. `translate` rewrites patterns.
    """
    schemas = msgspec.json.decode(msgspec.json.encode(schemas))  # a deep copy
    nodes = []
    for root in schemas:
        for node in _nodes(root):
            _narrow(node)
            if strict:
                _check_numbers(node)
            else:
                _drop_unusable_keywords(node, root)
            nodes.append(node)
    _rewrite_patterns(nodes, strict, translate)
    if not strict:
        _drop_what_does_not_compile(nodes, check)
    return schemas


def _nodes(root: Json) -> list[Json]:
    found: dict[int, Json] = {}  # by identity, since references may form a cycle
    unvisited: list[object] = [root]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, list):
            unvisited += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            for keyword, value in node.items():
                if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    unvisited += value.values()
                elif keyword in _HOLD_SCHEMAS:
                    unvisited.append(value)
                elif keyword == "$ref":
                    unvisited.append(target(value, root))
    return list(found.values())


def _narrow(node: Json) -> None:
    """Brings its numbers within llguidance's range. It then allows no value that it did not."""
    for keyword, value in list(node.items()):
        if value is None and keyword != "const":
            del node[keyword]
        elif type(value) in (int, float):
            _narrow_number(node, keyword, value)
    for keyword in _INCLUSIVE_BOUNDS:
        _narrow_exclusive_bound(node, keyword)


def _narrow_number(node: Json, keyword: str, number: float) -> None:
    if keyword in _BOUNDS and number * _BOUNDS[keyword] > _LARGEST_NUMBER:
        node[keyword] = _LARGEST_NUMBER * _BOUNDS[keyword]
    elif keyword in _MAX_COUNTS and number >= _LARGEST_COUNT:
        del node[keyword]  # No answer is so long.
    elif keyword in _COUNTS and 0 <= number < _LARGEST_COUNT and number == int(number):
        node[keyword] = int(number)


def _narrow_exclusive_bound(node: Json, keyword: str) -> None:
    """llguidance lets a whole number through its own exclusive bound if the other bound is near.

    So such a bound moves inwards, by one unit of its 14th digit.
    """
    inclusive = _INCLUSIVE_BOUNDS[keyword]
    is_draft_4_flag = node.get(keyword) is True and inclusive in node
    if is_draft_4_flag:
        node[keyword] = node.pop(inclusive)
    bound = node.get(keyword)
    if bound is False or not isinstance(bound, int | float):
        return
    is_small_and_whole = abs(bound) < 10**12 and bound % 1 == 0
    if is_small_and_whole and node.get("type") != "integer":
        places = 14 - len(str(abs(int(bound))))
        node[keyword] = round(bound - _BOUNDS[keyword] * 10**-places, places)


def _check_numbers(node: Json) -> None:
    for keyword, value in node.items():
        if not _is_exact(keyword, value):
            raise Unenforceable(f"{keyword} has a number with too many digits to keep exactly")


def _drop_unusable_keywords(node: Json, root: Json) -> None:
    for keyword, value in list(node.items()):
        if not (_is_exact(keyword, value) and _is_well_formed(keyword, value, root)):
            del node[keyword]


def _is_exact(keyword: str, value: object) -> bool:
    if keyword in _BOUNDS and isinstance(value, int | float):
        return abs(value) <= _LARGEST_NUMBER
    if keyword in ("const", "enum"):
        return all(map(_survives_a_double, _numbers(value)))
    return True


def _numbers(value: object) -> Iterator[float]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _numbers(each)
    elif isinstance(value, int | float):
        yield value


def _survives_a_double(number: float) -> bool:
    """llguidance reads a float exactly only if its digits and its power of ten each fit one."""
    if isinstance(number, int):
        return abs(number) <= _LARGEST_NUMBER
    _, digits, power = Decimal(repr(number)).as_tuple()
    if not isinstance(power, int):  # It is infinite or NaN.
        return False
    whole = int("".join(map(str, digits)))
    return whole <= _LARGEST_NUMBER and abs(power) <= _LARGEST_EXACT_POWER


def _is_well_formed(keyword: str, value: Any, root: Json) -> bool:
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        return all(name in TYPES for name in names)
    if keyword == "$ref":
        return _may_resolve(str(value), root)
    if keyword in _COUNTS:
        return type(value) is int and value >= 0
    if keyword in _BOUNDS:
        return isinstance(value, int | float)
    return True


def _may_resolve(reference: str, root: Json) -> bool:
    """We follow only pointers. llguidance also follows a reference to an anchor or to an id."""
    is_pointer = reference.startswith("#/")
    may_name_anchor_or_id = reference.startswith("#") or "$id" in root
    if may_name_anchor_or_id and not is_pointer:
        return True
    return target(reference, root) is not None


def _rewrite_patterns(nodes: list[Json], strict: bool, translate: _Translator) -> None:
    """llguidance would read patterns as Rust does, which is not how their authors mean them."""
    uses = [(node, keyword) for node in nodes for keyword in _HOLD_PATTERNS if keyword in node]
    given = [pattern for node, keyword in uses for pattern in _patterns(node, keyword) or ()]
    distinct = list(dict.fromkeys(given))
    translations = dict(zip(distinct, translate(distinct), strict=True)) if distinct else {}
    for node, keyword in uses:
        if error := _pattern_error(node, keyword, translations):
            if strict:
                raise Unenforceable(error)
            _drop(node, keyword)
        elif keyword == "pattern":
            node[keyword] = translations[node[keyword]].text
        else:
            node[keyword] = _with_translated_keys(node[keyword], translations)


def _patterns(node: Json, keyword: str) -> list[str] | None:
    """None if the keyword's value has the wrong type."""
    value = node[keyword]
    if keyword == "pattern":
        return [value] if isinstance(value, str) else None
    return list(value) if isinstance(value, dict) else None


def _pattern_error(node: Json, keyword: str, translations: dict[str, Translation]) -> str | None:
    patterns = _patterns(node, keyword)
    if patterns is None:
        return f"{keyword} has the wrong type"
    for pattern in patterns:
        if error := translations[pattern].error:
            return f"in the pattern {pattern[:100]}: {error}"
    return None


def _with_translated_keys(schemas: Json, translations: dict[str, Translation]) -> Json:
    """If two patterns have one translation, both of their schemas apply."""
    translated: Json = {}
    for pattern, schema in schemas.items():
        text = translations[pattern].text
        translated[text] = {"allOf": [translated[text], schema]} if text in translated else schema
    return translated


def _drop_what_does_not_compile(nodes: list[Json], check: _CompileCheck) -> None:
    doubts = [(node, key) for node in nodes for key in _DOUBTFUL if _is_doubtful(node, key)]
    if not doubts:
        return
    verdicts = check([_schema_of_only(keyword, node[keyword]) for node, keyword in doubts])
    for (node, keyword), compiles in zip(doubts, verdicts, strict=True):
        if not compiles:
            _drop(node, keyword)


def _is_doubtful(node: Json, keyword: str) -> bool:
    """A check starts a process, so an ordinary `required` or `enum` is taken on trust."""
    value = node.get(keyword)
    if keyword == "required" and isinstance(value, list):
        return False
    if keyword == "enum" and isinstance(value, list):
        return not value
    return value is not None


def _schema_of_only(keyword: str, value: object) -> Json:
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    return {keyword: value}


def _drop(node: Json, keyword: str) -> None:
    del node[keyword]
    if keyword == "patternProperties":
        # Otherwise `additionalProperties` would apply to the properties that the patterns matched.
        node.pop("additionalProperties", None)
