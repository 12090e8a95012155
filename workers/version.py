"""The weights' version: a hash of all in a checkpoint that decides the bytes of a KV block.

Block keys follow from it, and blocks on disk outlive a release. So a field that a later release
adds to a model's description changes the version only for the models that set it.
"""

import dataclasses
import hashlib
from enum import Enum

# As a field's metadata, it leaves the field out. Other facts must name all that the field decides.
UNVERSIONED = {"is_unversioned": True}


def version_of(facts: list[object]) -> str:
    return hashlib.sha256(_spelled(facts).encode()).hexdigest()[:16]


def _spelled(value: object) -> str:
    """Like `repr`, but without the fields of a dataclass that have their defaults."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, Enum):
        return value.name
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = []
    for field in sorted(dataclasses.fields(value), key=lambda field: field.name):
        content = getattr(value, field.name)
        if content != field.default and field.metadata != UNVERSIONED:
            fields.append(f"{field.name}={_spelled(content)}")
    return f"{type(value).__name__}({', '.join(fields)})"
