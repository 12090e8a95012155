"""Reads a regular expression.

The syntax is that of Python's `re`, with what people bring from JavaScript and Rust where Python
has no reading of it. `\\d`, `\\w`, `\\s`, `\\b` and `$` mean what they do in a JSON schema.
"""

import contextlib
import unicodedata

from router.text.languages import characters
from router.text.languages.characters import (
    ANY,
    ANY_OR_EDGE,
    DIGIT,
    EDGE,
    LOWER,
    NEWLINE,
    UPPER,
    of,
    span,
)
from router.text.languages.expressions import (
    REPEAT_SIGNS,
    Expression,
    assertion,
    character,
    either,
    repeat,
    series,
)
from router.text.languages.reader import ExpressionReader

_START = assertion(EDGE, ANY_OR_EDGE)
_END = assertion(ANY_OR_EDGE, EDGE)
_COUNTS = r"\{(?=[0-9,])([0-9]{0,20})(,?)([0-9]{0,20})\}"
_COMMENTS = r"(\(\?#[^)]*\))*"
_VERBOSE_COMMENTS = r"(?a:\(\?#[^)]*\)|\s|#.*)*"
_UNENFORCEABLE = {
    r"\(\?<?[=!]": "look-around",
    r"\(\?P=|\\k<|\\(?![0-7]{3})[1-9]": "a backreference",
    r"\(\?>": "an atomic group",
    r"\(\?\(": "a conditional group",
}
_VISIBLE = span(0x21, 0x7E)
_POSIX_CLASSES = {
    "alnum": DIGIT | LOWER | UPPER,
    "alpha": LOWER | UPPER,
    "ascii": characters.ASCII,
    "blank": of(" \t"),
    "cntrl": span(0, 0x1F) | of("\x7f"),
    "digit": DIGIT,
    "graph": _VISIBLE,
    "lower": LOWER,
    "print": _VISIBLE | of(" "),
    "punct": _VISIBLE & ~(DIGIT | LOWER | UPPER),
    "space": characters.ASCII_SPACE,
    "upper": UPPER,
    "word": characters.WORD,
    "xdigit": DIGIT | of("abcdefABCDEF"),
}


def read(pattern: str) -> Expression:
    return _PatternReader(pattern).whole()


class _PatternReader(ExpressionReader):
    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)
        self._flags = frozenset[str]()

    def whole(self) -> Expression:
        expression = self._alternatives()
        self._refuse_stray_bracket()
        return expression

    def _series(self) -> Expression:
        parts: list[Expression] = []
        while True:
            self._skip_comments()
            if self._scanner.sees(r"[|)]|\Z"):
                return series(*parts)
            if flags := self._scanner.take(r"\(\?(?=[a-z-])([a-z]*)(?:-([a-z]+))?\)"):
                self._set_flags(flags[1], flags[2] or "")
            else:
                parts.append(self._repeated(self._atom()))

    def _skip_comments(self) -> None:
        is_verbose = "x" in self._flags
        self._scanner.take(_VERBOSE_COMMENTS if is_verbose else _COMMENTS)

    def _set_flags(self, on: str, off: str) -> None:
        if unknown := set(on + off) - set("aimsux"):
            raise self._scanner.error(f"{min(unknown)} is an unknown flag")
        if "a" in on or "u" in on:  # ASCII and Unicode replace each other.
            self._flags -= set("au")
        self._flags |= set(on)
        self._flags -= set(off)

    def _repeated(self, body: Expression) -> Expression:
        self._skip_comments()
        least: int
        most: int | None
        if sign := self._scanner.take(r"[*+?]"):
            least, most = REPEAT_SIGNS[sign[0]]
        elif counts := self._scanner.take(_COUNTS):
            lower, comma, after_comma = counts.groups()
            upper = after_comma if comma else lower
            least = int(lower or 0)
            most = int(upper) if upper else None
        else:
            return body
        if self._scanner.sees(r"\+"):
            raise self._scanner.error("a possessive quantifier cannot be enforced")
        return repeat(body, least, most, is_lazy=bool(self._scanner.take(r"\?")))

    def _atom(self) -> Expression:
        scanner = self._scanner
        if letter := scanner.take(r"[^\\.^$*+?{(\[]"):
            return character(self._cased(of(letter[0])))
        for pattern, feature in _UNENFORCEABLE.items():
            if scanner.sees(pattern):
                raise scanner.error(f"{feature} cannot be enforced")
        if scanner.sees(r"[*+?]") or scanner.sees(_COUNTS):
            raise scanner.error("there is nothing to repeat")
        if anchor := scanner.take(r"[$^]|\\[AZzbB]"):
            return self._anchor(anchor[0])
        if scanner.take(r"\("):
            return self._group()
        if scanner.take(r"\["):
            return character(self._class())
        if scanner.take(r"\."):
            return character(ANY if "s" in self._flags else ~NEWLINE)
        member = self._member()
        return character(self._cased(of(member)) if isinstance(member, str) else member)

    def _anchor(self, text: str) -> Expression:
        if text == "^" and "m" in self._flags:
            return assertion(EDGE | NEWLINE, ANY_OR_EDGE)
        if text == "$" and "m" in self._flags:
            return assertion(ANY_OR_EDGE, EDGE | NEWLINE)
        if text in ("^", r"\A"):
            return _START
        if text in ("$", r"\Z", r"\z"):
            return _END
        word = self._shorthand("w")
        other = ANY_OR_EDGE & ~word
        if text == r"\b":
            return either(assertion(word, other), assertion(other, word))
        return either(assertion(word, word), assertion(other, other))

    def _group(self) -> Expression:
        scanner = self._scanner
        outer_flags = self._flags
        if flags := scanner.take(r"\?([a-z]*)(?:-([a-z]+))?:"):
            self._set_flags(flags[1], flags[2] or "")
        elif scanner.sees(r"\?") and not scanner.take(r"\?P?<\w+>"):
            raise scanner.error("this kind of group is unknown")
        body = self._rest_of_group()
        self._flags = outer_flags
        return body

    def _class(self) -> int:
        scanner = self._scanner
        is_negated = scanner.take(r"\^")
        # JavaScript's `[^]` is any character. To Python, that `]` is a member.
        if is_negated and scanner.take(r"\](?![^\]]*\])"):
            return ANY
        members = self._range()
        while not scanner.take(r"\]"):
            members |= self._range()
        return ~members if is_negated else members

    def _range(self) -> int:
        """Reads one entry of a class: a character, a range of them, or a named set."""
        scanner = self._scanner
        if scanner.sees(r"(&&|--)\["):
            raise scanner.error("an operation on classes is not supported")
        if posix := scanner.take(rf"\[:(\^?)({'|'.join(_POSIX_CLASSES)}):\]"):
            members = self._cased(_POSIX_CLASSES[posix[2]])
            return ~members if posix[1] else members
        first = self._member()
        if not isinstance(first, str):
            return first
        # As in JavaScript, a dash beside a set such as `\w` is only a dash.
        if not scanner.take(r"-(?!\]|\\[dDsSwWpP])"):
            return self._cased(of(first))
        last = self._member()
        assert isinstance(last, str)
        if last < first:
            raise scanner.error(f"the range from {first!r} to {last!r} runs backwards")
        return self._cased(span(ord(first), ord(last)))

    def _member(self) -> str | int:
        """One character, or the set that an escape names."""
        scanner = self._scanner
        if not scanner.take(r"\\"):
            return scanner.take_character("a class")
        if shorthand := scanner.take(r"[dDsSwW]"):
            members = self._shorthand(shorthand[0].lower())
            return ~members if shorthand[0].isupper() else members
        if named := scanner.take(r"([pP])(?:\{([\w =:&^-]+)\}|([A-Z]))"):
            members = self._cased(self._property(named[2] or named[3]))
            return ~members if named[1] == "P" else members
        if braced := scanner.take(r"[xu]\{([0-9a-fA-F]{1,8})\}"):
            return scanner.code_point(braced[1], 16)
        if octal := scanner.take(r"[0-7]{1,3}"):
            return scanner.code_point(octal[0], 8)
        if control := scanner.take(r"c([A-Za-z])"):
            return chr(ord(control[1]) % 32)
        if named := scanner.take(r"N\{([\w -]+)\}"):
            return self._named_character(named[1])
        return scanner.take_escape()

    def _named_character(self, name: str) -> str:
        with contextlib.suppress(KeyError):
            found = unicodedata.lookup(name)
            if len(found) == 1:
                return found
        raise self._scanner.error(f"Unicode has no character {name}")

    def _shorthand(self, letter: str) -> int:
        if letter == "s":
            return characters.ASCII_SPACE if "a" in self._flags else characters.SPACE
        if "u" not in self._flags:
            return DIGIT if letter == "d" else characters.WORD
        if letter == "d":
            return self._property("Nd")
        return self._property("L") | self._property("N") | of("_")

    def _property(self, name: str) -> int:
        members = characters.with_property(name)
        if members is None:
            raise self._scanner.error(f"Unicode has no property {name}")
        return members

    def _cased(self, members: int) -> int:
        """Adds the other case of each letter, if case is being ignored."""
        if "i" not in self._flags:
            return members
        return characters.in_both_cases(members, only_ascii="a" in self._flags)
