"""Parses JSON that a client sent, without pausing the other clients.

A parser holds the GIL from start to end, for a time that grows with the number of values. So we
count those first, a slice at a time, and refuse too many.
"""

import itertools
from typing import Any

from pydantic_core import from_json

MAX_DEPTH = 64
MAX_VALUES = 1 << 20
MAX_HEAVY_VALUES = 1 << 16  # strings, arrays and objects, which cost far more than numbers

SLICE_BYTES = 1 << 16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def parse(raw: bytes) -> Any:
    """A ValueError's message lacks a subject, as in "is not valid JSON". The caller adds one."""
    _check_size(raw)
    try:
        return from_json(raw.removeprefix(_BYTE_ORDER_MARK))
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _check_size(raw: bytes) -> None:
    quotes = 0
    commas = 0
    containers = 0
    depth = 0
    open_escape = b""  # a backslash that ended the previous slice
    for start in range(0, len(raw), SLICE_BYTES):
        text = (open_escape + raw[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        # These are in turn outside and inside strings. After an odd count, the first is inside.
        parts = text.replace(b'\\"', b"").split(b'"')
        unquoted = b"".join(parts[quotes % 2 :: 2])
        brackets = unquoted.translate(None, _NOT_BRACKETS)
        steps = (1 if bracket in b"[{" else -1 for bracket in brackets)
        depths = list(itertools.accumulate(steps, initial=depth))
        depth = depths[-1]
        quotes += len(parts) - 1
        commas += unquoted.count(b",")
        containers += brackets.count(b"[") + brackets.count(b"{")
        if max(depths) > MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} deep")
        if commas >= MAX_VALUES:
            raise ValueError(f"has more than {MAX_VALUES} values")
        if quotes // 2 + containers > MAX_HEAVY_VALUES:
            raise ValueError(f"has more than {MAX_HEAVY_VALUES} strings, arrays and objects")
        if depth < 0:
            return  # The parser will stop here too, and say why.
