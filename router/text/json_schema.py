"""Turns a client's JSON schema into one that llguidance enforces exactly."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

Json = dict[str, Any]

# llguidance holds numbers as doubles, and counts in 32 bits.
_LARGEST = 2**53
_MOST = 2**31 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = ("Length", "Items", "Properties")

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
# Any other keyword may hold a schema, if only for a $ref to point at.
_DATA = {"const", "enum", "default", "example", "examples", "dependentRequired"}
# Even when it is told to be lenient, llguidance fails on some values of these.
_DOUBTFUL = ("pattern", "patternProperties", "multipleOf", "$id", "$schema", "required", "enum")


class Unenforceable(ValueError):
    pass


def prepare(schema: Json, strict: bool, check: Callable[[list[Json]], list[bool]]) -> Json:
    """A strict schema is narrowed or refused. Any other loses the keywords that cannot be kept.

    `check` says of each small schema whether it compiles.
    """
    schema = _copy(schema)
    nodes = list(_subschemas(schema))
    for node in nodes:
        _narrow(node)
        for keyword in [keyword for keyword in node if not _is_exact(keyword, node[keyword])]:
            if strict:
                raise Unenforceable(f"{keyword} has a number that a double cannot hold exactly")
            del node[keyword]
    doubts = [(node, key) for node in nodes for key in _DOUBTFUL if _is_doubtful(key, node)]
    if doubts and not strict:
        verdicts = check([_alone(keyword, node[keyword]) for node, keyword in doubts])
        for (node, keyword), compiles in zip(doubts, verdicts, strict=True):
            if not compiles:
                del node[keyword]
                if keyword == "patternProperties":  # It would now apply to those properties.
                    node.pop("additionalProperties", None)
    return schema


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return [_copy(each) for each in value] if isinstance(value, list) else value


def _subschemas(schema: object) -> Iterator[Json]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword not in _DATA:
                yield from _subschemas(value)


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
    # llguidance lets 0 through an exclusive bound of 0 if the other bound is within 1 of it.
    for side, other in (("Minimum", "Maximum"), ("Maximum", "Minimum")):
        end = node.get(other.lower(), node.get(f"exclusive{other}"))
        from_zero = node.get(f"exclusive{side}") == 0 and side.lower() not in node
        if from_zero and isinstance(end, float) and 0 < end * _BOUNDS[other.lower()] < 1:
            node[f"exclusive{side}"] = float(f"{end / 1e6:.0e}")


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
