"""Reads the config file, and says what is wrong with it, in one line for each key."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from disagg.config import vllm
from disagg.config.foreign import IDLE_VALUES, MEANINGLESS, STAND_INS
from disagg.config.keys import File
from disagg.config.marks import Section, subsection
from workers.settings import SetupError

log = logging.getLogger(__name__)

# Any other key that has no value counts as left out.
_OFF_WHEN_EMPTY = ("cuda_graph_config", "speculative_config")
# What these hold may be an API key, which must stay out of logs.
_SECRET_KEYS = ("tenants", "admin")


class _StrictLoader(yaml.SafeLoader):
    """PyYAML would let the second of two equal keys silently win."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return node


def read(path: Path) -> object:
    try:
        # Given bytes, PyYAML follows the byte order mark.
        return yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise SetupError(_syntax_error(path, error)) from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{path} is not UTF-8 text, at byte {error.position}.") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    place = f"{path}, line {mark.line + 1}" if mark else str(path)
    problem = " ".join(part for part in (error.context, error.problem) if part)
    if "'\\t'" in str(error.problem):
        problem += " (YAML is indented with spaces)"
    if mark and "\xa0" in (mark.buffer or ""):
        problem += " (the file has no-break spaces, which YAML does not take for spaces)"
    return f"{place}: {problem}"


def check(content: object, source: str) -> File:
    """`source` is what an error or a warning calls the content, such as the file's path."""
    file, _ = check_with_api_key(content, source)
    return file


def check_with_api_key(content: object, source: str) -> tuple[File, str | None]:
    """vLLM's files may hold the key that we otherwise take only as a flag."""
    if not isinstance(content, Mapping | None):
        raise SetupError(f"{source} should hold keys and values, such as `model: NAME`.")
    translated = vllm.translate_file(content or {})
    sieve = _Sieve()
    known = sieve.known_keys(translated.keys, File, at="")
    if refusals := translated.refusals + sieve.refusals:
        raise SetupError("\n".join(f"{source}: {refusal}" for refusal in refusals))
    if ignored := translated.ignored + sieve.ignored:
        log.warning("%s: ignoring what has no meaning here: %s", source, ", ".join(ignored))
    try:
        return File.model_validate(known), translated.api_key
    except ValidationError as invalid:
        raise SetupError(f"{source}: {_wrong_value(invalid)}") from None


def _wrong_value(invalid: ValidationError) -> str:
    error = invalid.errors()[0]
    # In a union, pydantic adds the member that it tried to the path, as "literal['auto']".
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    wanted = "It should hold keys and values" if error["type"] == "model_type" else error["msg"]
    given = "what it is" if key.startswith(_SECRET_KEYS) else repr(error["input"])
    return f"{key} cannot be {given}. {wanted}."


class _Sieve:
    """Keeps the keys that we declare, and notes those that mean nothing here or are unknown."""

    def __init__(self) -> None:
        self.ignored: list[str] = []
        self.refusals: list[str] = []

    def known_keys(
        self, content: Mapping[Any, object], section: type[Section], at: str
    ) -> dict[str, object]:
        """`at` is the section's path, such as "context_servers.", or empty at the top."""
        known = {}
        for spelling, written in content.items():
            key = section.OTHER_NAMES.get(spelling, spelling)
            if key in section.model_fields:
                value = self._known_value(section, at, key, written)
                if key in _OFF_WHEN_EMPTY:
                    known[key] = None if value == "None" else value
                elif value is not None:
                    known[key] = value
            elif key in MEANINGLESS or written in IDLE_VALUES.get(key, ()):
                self.ignored.append(f"{at}{key}")
            else:
                path = f"{at}{key}"
                hint = _nearest(str(key), section, at)
                self.refusals.append(f"{path!r} is not a supported key.{hint}")
        return known

    def _known_value(self, section: type[Section], at: str, key: str, written: object) -> object:
        inner = subsection(section.model_fields[key])
        if inner and isinstance(written, Mapping):
            return self.known_keys(written, inner, f"{at}{key}.")
        if stand_in := STAND_INS.get((key, str(written).lower())):
            self.ignored.append(f"{at}{key} {written} (read as {stand_in})")
            return stand_in
        return written


def _nearest(unknown: str, section: type[Section], at: str) -> str:
    """A sentence that suggests a key, or nothing. One in this section comes before any other."""
    path_by_name: dict[str, str] = {}
    for path in (*_paths(section, at), *_paths(File, "")):
        name = path.rpartition(".")[2]
        path_by_name.setdefault(name, path)
    matches = difflib.get_close_matches(unknown, path_by_name, n=1, cutoff=0.75)
    return f" The nearest is {path_by_name[matches[0]]}." if matches else ""


def _paths(section: type[Section], at: str) -> Iterator[str]:
    """Every key in a section. Each level comes before those inside it."""
    for key in section.model_fields:
        yield at + key
    for key, field in section.model_fields.items():
        if inner := subsection(field):
            yield from _paths(inner, f"{at}{key}.")
