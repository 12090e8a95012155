"""The flags that `keys.py` declares: how they are checked, and which keys they set."""

import json
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.fields import FieldInfo

from disagg.config.keys import File, KeylessFlags
from disagg.config.marks import Flag, Variable, type_of, walk
from disagg.flags import Flags
from workers.settings import SetupError


class UnknownOption(TypeError):
    """A program has passed an option that `disagg.serve` does not have."""


@dataclass(frozen=True)
class ServeOption:
    """A flag, with the key that it was declared on."""

    path: tuple[str, ...]  # such as ("kv_cache_config", "tokens_per_block")
    field: FieldInfo
    flag: Flag

    @property
    def name(self) -> str:
        """What `disagg.serve` calls it."""
        return self.flag.name.removeprefix("--").replace("-", "_")

    @property
    def choices(self) -> tuple[str, ...]:
        """Empty, unless it takes one of a few words."""
        kind = type_of(self.field)
        return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()

    def check(self, value: object) -> None:
        """Refuse a value in the flag's own name. The key's check would name the key."""
        refusal = f"{self.name} cannot be {value!r}."
        if self.choices and value not in self.choices:
            raise SetupError(f"{refusal} Choose from {', '.join(self.choices)}.")
        if self.flag.most is not None and value not in range(self.flag.most + 1):
            raise SetupError(f"{refusal} Choose from 0 to {self.flag.most}.")

    def key_value(self, value: object) -> object:
        """What the key holds when the flag has this value."""
        if self.flag.takes_json and isinstance(value, str):
            try:
                return json.loads(value)
            except ValueError as error:
                raise SetupError(f"{self.flag.name} is not JSON: {error}") from None
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return self.flag.convert(value)


_KEYED = [ServeOption(path, field, flag) for path, field, flag in walk(File, Flag)]
_KEYLESS = [ServeOption(path, field, flag) for path, field, flag in walk(KeylessFlags, Flag)]
OPTIONS = {option.name: option for option in _KEYLESS + _KEYED}
# The words that a flag may take, for the flags that have only a few.
CHOICES = {name: option.choices for name, option in OPTIONS.items() if option.choices}


def check_flags(flags: Flags) -> None:
    for name in flags.given:
        if name not in OPTIONS:
            raise UnknownOption(f"serve() got an unexpected keyword argument {name!r}")
    for name, value in flags.given.items():
        if value is not None:
            OPTIONS[name].check(value)


def keyless(flags: Flags) -> KeylessFlags:
    """Call `check_flags` first."""
    given = {}
    for option in _KEYLESS:
        if (value := flags.given.get(option.name)) is not None:
            given[option.name] = value
    return KeylessFlags.model_construct(**given)


def overrides(flags: Flags) -> dict[str, Any]:
    """The keys that the environment and the flags set, nested as in a file. The flags win."""
    keys: dict[str, Any] = {}
    for path, _, variable in walk(File, Variable):
        # The roles repeat the worker keys. An override stands at the top, and wins over both.
        is_under_a_role = path[0] in ("context_servers", "generation_servers")
        if os.environ.get(variable.name) == "1" and not is_under_a_role:
            put(keys, path, variable.value)
    for option in _KEYED:
        if (value := flags.given.get(option.name)) is not None:
            put(keys, option.path, option.key_value(value))
    return keys


def put(keys: dict[str, Any], path: tuple[str, ...], value: object) -> None:
    """Each section on the way is copied, since it may be a mapping that a program has passed."""
    *sections, key = path
    for section in sections:
        given = keys.get(section)
        keys[section] = dict(given) if isinstance(given, Mapping) else {}
        keys = keys[section]
    keys[key] = value
