"""Turns a client's JSON schema into one that llguidance enforces exactly."""

import itertools
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import msgspec

from router.request import Json
from router.text.grammar_trial import Translation

# llguidance holds numbers as doubles, and counts in 32 bits.
_LARGEST = 2**53
_MOST = 2**31 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = ("Length", "Items", "Properties")

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = dict(zip((type(None), bool, int, float, str, list, dict), _TYPES, strict=True))
_CHOICES, _MOST_BRANCHES, _DEEPEST = ("$ref", "anyOf", "oneOf", "allOf"), 32, 6

# The keywords that hold schemas: by name, or else one or a list.
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties", "contains", "not"}
_NESTED |= {"anyOf", "allOf", "oneOf", "if", "then", "else", "propertyNames", "$ref"}
_WITH_PATTERNS = ("pattern", "patternProperties")
# Even when it is told to be lenient, llguidance fails on some values of these.
_DOUBTFUL = ("pattern", "patternProperties", "multipleOf", "$id", "$schema", "required", "enum")


class Unenforceable(ValueError):
    pass


def prepare(
    schemas: list[Json],
    strict: bool,
    check: Callable[[list[Json]], list[bool]],
    translate: Callable[[list[str]], list[Translation]],
) -> list[Json]:
    """A strict schema is narrowed or refused. Any other loses the keywords that cannot be kept.

    `check` says of each small schema whether it compiles. `translate` rewrites patterns.
    """
    schemas = msgspec.json.decode(msgspec.json.encode(schemas))
    nodes = [(node, root) for root in schemas for node in _subschemas(root)]
    for node, root in nodes:
        _narrow(node)
        for keyword, value in list(node.items()):
            is_exact = _is_exact(keyword, value)
            if strict and not is_exact:
                raise Unenforceable(f"{keyword} has a number with too many digits to keep exactly")
            if not (strict or (is_exact and _is_well_formed(keyword, value, root))):
                del node[keyword]
    _rewrite_patterns([node for node, _ in nodes], strict, translate)
    doubts = [(node, key) for node, _ in nodes for key in _DOUBTFUL if _is_doubtful(key, node)]
    if doubts and not strict:
        verdicts = check([_alone(keyword, node[keyword]) for node, keyword in doubts])
        for (node, keyword), compiles in zip(doubts, verdicts, strict=True):
            if not compiles:
                _drop(node, keyword)
    return schemas


def branches(schema: object, root: Json, depth: int = 0) -> list[Json]:
    """Its alternatives, with references followed. Each has one type, or none if any will do."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return [{}]
    rest = {key: value for key, value in schema.items() if key not in _CHOICES}
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if options := [_target(schema["$ref"], root)] if "$ref" in schema else options:
        inner = options[:_MOST_BRANCHES] if isinstance(options, list) else [{}]
        found = (rest | each for option in inner for each in branches(option, root, depth + 1))
        return list(itertools.islice(found, _MOST_BRANCHES))
    values = [rest["const"]] if "const" in rest else rest.get("enum")
    names = [_PYTHON_TYPES[type(value)] for value in values] if isinstance(values, list) else []
    given = rest.get("type") or list(dict.fromkeys(names))
    kinds = [name for name in (given if isinstance(given, list) else [given]) if name in _TYPES]
    return [rest | {"type": name} for name in kinds[: len(_TYPES)]] or [rest | {"type": None}]


def types_of_property(root: Json, key: str) -> set[str]:
    """None at all if the schema does not say."""
    properties = branches(root, root)[0].get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    return {each["type"] for each in branches(schema, root) if each.get("type")}


def _rewrite_patterns(
    nodes: list[Json], strict: bool, translate: Callable[[list[str]], list[Translation]]
) -> None:
    """llguidance would read them as Rust does, which is not how their authors do."""
    uses = [(node, key) for node in nodes for key in _WITH_PATTERNS if key in node]
    given = list(dict.fromkeys(each for node, key in uses for each in _patterns(node, key) or ()))
    translations = dict(zip(given, translate(given), strict=True)) if given else {}
    for node, keyword in uses:
        patterns = _patterns(node, keyword)
        errors = [f"{keyword} has the wrong type"] if patterns is None else []
        for pattern in patterns or ():
            if error := translations[pattern].error:
                errors.append(f"in the pattern {pattern[:100]}: {error}")
        if errors and strict:
            raise Unenforceable(errors[0])
        if errors:
            _drop(node, keyword)
        elif keyword == "pattern":
            node[keyword] = translations[node[keyword]].text
        else:
            rewritten: Json = {}
            for pattern, schema in node[keyword].items():
                text = translations[pattern].text
                is_repeated = text in rewritten
                rewritten[text] = {"allOf": [rewritten[text], schema]} if is_repeated else schema
            node[keyword] = rewritten


def _patterns(node: Json, keyword: str) -> list[str] | None:
    """None if the keyword's value has the wrong type."""
    value = node[keyword]
    if keyword == "pattern":
        return [value] if isinstance(value, str) else None
    return list(value) if isinstance(value, dict) else None


def _drop(node: Json, keyword: str) -> None:
    del node[keyword]
    if keyword == "patternProperties":
        # Or it would apply to the properties that the patterns matched.
        node.pop("additionalProperties", None)


def _subschemas(root: Json) -> list[Json]:
    found: dict[int, Json] = {}
    unvisited: list[object] = [root]
    while unvisited:
        if isinstance(node := unvisited.pop(), list):
            unvisited += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            for keyword, value in node.items():
                if keyword in _BY_NAME and isinstance(value, dict):
                    unvisited += value.values()
                elif keyword in _NESTED:
                    unvisited.append(_target(value, root) if keyword == "$ref" else value)
    return list(found.values())


def _target(reference: object, root: Json) -> object:
    """What a pointer within the schema leads to, or None."""
    start, *steps = unquote(str(reference)).split("/")
    node: Any = root if start == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _is_well_formed(keyword: str, value: Any, root: Json) -> bool:
    if keyword == "type":
        return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
    if keyword == "$ref":  # One that is not a pointer may name an anchor or an id.
        is_named = not str(value).startswith("#/") and (str(value).startswith("#") or "$id" in root)
        return is_named or _target(value, root) is not None
    if keyword[:3] in ("min", "max") and keyword[3:] in _COUNTS:
        return type(value) is int and value >= 0
    return keyword not in _BOUNDS or isinstance(value, int | float)


def _narrow(node: Json) -> None:
    """Whatever the result allows, the original does too."""
    for keyword, value in list(node.items()):
        if value is None and keyword != "const":
            del node[keyword]
        elif type(value) not in (int, float):
            continue
        elif keyword in _BOUNDS and value * _BOUNDS[keyword] > _LARGEST:
            node[keyword] = _LARGEST * _BOUNDS[keyword]
        elif keyword[3:] in _COUNTS and keyword.startswith("max") and value >= _MOST:
            del node[keyword]  # No answer is so long.
        elif keyword[3:] in _COUNTS and 0 <= value < _MOST and value == int(value):
            node[keyword] = int(value)
    # llguidance lets a whole number through its own exclusive bound if the other bound is near.
    for keyword, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(keyword) is True and inclusive in node:  # as draft 4 has it
            node[keyword] = node.pop(inclusive)
        bound = node.get(keyword)
        is_whole = isinstance(bound, int | float) and abs(bound) < 10**12 and bound % 1 == 0
        if is_whole and bound is not False and node.get("type") != "integer":
            places = 14 - len(str(abs(int(node[keyword]))))
            node[keyword] = round(node[keyword] - _BOUNDS[keyword] * 10**-places, places)


def _is_exact(keyword: str, value: object) -> bool:
    if keyword in _BOUNDS and isinstance(value, int | float):
        return abs(value) <= _LARGEST
    return keyword not in ("const", "enum") or all(map(_survives_a_double, _numbers(value)))


def _numbers(value: object) -> Iterator[float]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _numbers(each)
    elif isinstance(value, int | float):
        yield value


def _survives_a_double(number: float) -> bool:
    """llguidance reads a float exactly only if its digits and its power of ten each fit one."""
    if isinstance(number, int):
        return abs(number) <= _LARGEST
    _, digits, power = Decimal(repr(number)).as_tuple()
    whole = int("".join(map(str, digits)) or 0)
    return isinstance(power, int) and whole <= _LARGEST and abs(power) <= 22


def _is_doubtful(keyword: str, node: Json) -> bool:
    """A check takes a process, which the usual `required` and `enum` need not wait for."""
    value = node.get(keyword)
    if keyword in ("required", "enum") and isinstance(value, list):
        return keyword == "enum" and not value
    return value is not None


def _alone(keyword: str, value: object) -> Json:
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    return {keyword: value}
