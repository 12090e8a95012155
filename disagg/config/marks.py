"""What `keys.py` declares its settings with: sections, and the marks that a key may carry.

A mark is a plain value in a key's `Annotated[...]`. pydantic ignores it, and `walk` finds it.
"""

import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import pydantic
from pydantic.fields import FieldInfo

_Mark = TypeVar("_Mark")


class Section(pydantic.BaseModel):
    """A mapping in the config file. Each field is one of its keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )
    # Maps what vLLM, or an older TensorRT-LLM, calls a key to the key's name here.
    OTHER_NAMES: ClassVar[dict[str, str]] = {}

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _no_bool_for_a_number(cls, value: object, convert: Callable[[object], object]) -> object:
        """YAML reads `no` and `off` as false, which must not pass for 0."""
        converted = convert(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise ValueError("it should be a number")
        return converted


def _unchanged(value: object) -> object:
    return value


@dataclass(frozen=True)
class Flag:
    """The key is also a flag of `disagg serve`, and so an option of `disagg.serve`."""

    name: str  # such as "--block-size"
    help: str
    metavar: str | None = None
    short: str | None = None  # such as "-c"
    parse: Callable[[str], object] | None = None  # reads a word, if the key's type cannot
    most: int | None = None  # the flag takes a whole number from 0 to this
    takes_json: bool = False
    convert: Callable[[Any], object] = _unchanged  # from the flag's value to the key's


@dataclass(frozen=True)
class Variable:
    """While the environment variable `name` is 1, the key has this value."""

    name: str
    value: object


@dataclass(frozen=True)
class Destination:
    """The key's value goes into the field `name` of a dataclass, which the subclass names."""

    name: str
    convert: Callable[[Any], object] = _unchanged  # from the key's value to the field's


class WorkerField(Destination):
    """A field of `WorkerSettings`."""


class RouterField(Destination):
    """A field of `RouterSettings`."""


class TextField(Destination):
    """A field of `TextSettings`."""


class ConfigField(Destination):
    """A field of `Config`."""


def mark_of(field: FieldInfo, kind: type[_Mark]) -> _Mark | None:
    for mark in field.metadata:
        if isinstance(mark, kind):
            return mark
    return None


def type_of(field: FieldInfo) -> Any:
    """A key's type, without any `| None`."""
    is_union = typing.get_origin(field.annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(field.annotation)
    if is_union and types.NoneType in members:
        return members[0]
    return field.annotation


def subsection(field: FieldInfo) -> type[Section] | None:
    """The section that a key holds, if it holds one."""
    kind = type_of(field)
    if isinstance(kind, type) and issubclass(kind, Section):
        return kind
    return None


def walk(
    section: type[Section], kind: type[_Mark], at: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], FieldInfo, _Mark]]:
    """Yields the path, the field and the mark of each key that has a mark of this kind."""
    for key, field in section.model_fields.items():
        if mark := mark_of(field, kind):
            yield (*at, key), field, mark
        elif inner := subsection(field):
            yield from walk(inner, kind, (*at, key))


def fields_from(keys: Section, kind: type[Destination]) -> dict[str, Any]:
    """The keyword arguments that these keys give to one of the dataclasses.

    A key that is None gives nothing. Of two keys that set one field, the later one wins.
    """
    fields = {}
    for key, field in type(keys).model_fields.items():
        value = getattr(keys, key)
        destination = mark_of(field, kind)
        if isinstance(value, Section):
            fields.update(fields_from(value, kind))
        elif destination and value is not None:
            fields[destination.name] = destination.convert(value)
    return fields
