"""Finds a format's marks in text that comes in pieces.

A mark is a text of a `Format`, such as `~<function=NAME>`, with its placeholders.
"""

import functools
import re
from typing import NamedTuple

import regex

# What the placeholders stand for.
SPACE = r"[ \t\r\n]{0,12}"
GAP = r"[ \n]?"
ID = "[a-zA-Z0-9]{1,16}"
KEY = r'[^<>"\n]{1,256}'
_NAME = r"[a-zA-Z0-9_.:/-]{1,128}"
_PATTERNS = {
    "~": SPACE,
    "^": GAP,
    "ID": ID,
    "NAME": f"(?P<word>{_NAME})",
    "KEY": f"(?P<word>{KEY})",
}

_PLACEHOLDER = re.compile(r"([~^]|NAME|KEY|(?<!_)ID)")  # Mistral's [CALL_ID] is plain text.
NO_MATCH = "(?!)"  # a pattern that matches nothing


class MarkPart(NamedTuple):
    text: str
    is_placeholder: bool


def parts(mark: str) -> list[MarkPart]:
    """A mark's runs of plain text and its placeholders, in order."""
    pieces = _PLACEHOLDER.split(mark)  # Every second piece is a placeholder.
    return [MarkPart(text, index % 2 == 1) for index, text in enumerate(pieces) if text]


class Found(NamedTuple):
    start: int  # of a mark, or of what may yet turn out to be one, or else the text's length
    end: int = 0
    mark: str | None = None  # None unless a whole mark was found
    word: str = ""  # what stood for NAME or KEY


class Marks:
    def __init__(self, marks: tuple[str, ...]) -> None:
        self._marks_by_group = {f"m{index}": mark for index, mark in enumerate(marks)}
        options = [f"(?P<{group}>{_pattern(mark)})" for group, mark in self._marks_by_group.items()]
        self._pattern = regex.compile("|".join(options) or NO_MATCH)

    def find(self, text: str, start: int = 0, anywhere: bool = True) -> Found:
        look = self._pattern.search if anywhere else self._pattern.match
        match = look(text, start, partial=True)
        if not match:
            return Found(len(text))
        if match.partial:
            return Found(match.start())
        groups = match.groupdict()
        mark = next(mark for key, mark in self._marks_by_group.items() if groups[key] is not None)
        return Found(match.start(), match.end(), mark, groups.get("word") or "")


@functools.cache
def marks(*texts: str) -> Marks:
    """A finder for any of these. Empty ones are left out."""
    return Marks(tuple(filter(None, texts)))


def _pattern(mark: str) -> str:
    """A match must not depend on how much text has come, so it cannot end in an open run.

    White space at the mark's end is left out, and a name there must be followed by a sign.
    """
    pattern = "".join(
        _PATTERNS[part.text] if part.is_placeholder else regex.escape(part.text)
        for part in parts(mark.rstrip("~^"))
    )
    if mark.endswith("NAME"):
        pattern += r"(?=[\s<{])"
    return pattern
