"""A place in a text that is being parsed."""

import re

from router.text.languages.expressions import BadGrammar

_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEXADECIMAL = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


class Scanner:
    """`sees` only looks at what comes next, and `take` also moves past it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    @property
    def is_done(self) -> bool:
        return self._at == len(self._text)

    def sees(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := self.sees(pattern):
            self._at = found.end()
        return found

    def take_character(self, unclosed: str) -> str:
        """`unclosed` names what is open, should the text end here."""
        if self.is_done:
            raise self.error(f"{unclosed} is not closed")
        self._at += 1
        return self._text[self._at - 1]

    def take_escape(self) -> str:
        """The character that follows a backslash, in the ways that GBNF and regexes share."""
        if pair := self.take(_SURROGATE_PAIR):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if digits := self.take(_HEXADECIMAL):
            return self.code_point(digits[0][1:], 16)
        escaped = self.take_character("an escape")
        if escaped in _CONTROLS:
            return _CONTROLS[escaped]
        if escaped.isascii() and escaped.isalnum():
            raise self.error(f"\\{escaped} is an unknown or incomplete escape")
        return escaped

    def code_point(self, digits: str, base: int) -> str:
        try:
            return chr(int(digits, base))
        except (ValueError, OverflowError):
            raise self.error(f"Unicode has no character {digits}") from None

    def error(self, cause: str) -> BadGrammar:
        line = self._text.count("\n", 0, self._at) + 1
        column = self._at - self._text.rfind("\n", 0, self._at)
        return BadGrammar(f"{cause}, at line {line}, column {column}")
