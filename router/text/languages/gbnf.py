"""Reads GBNF, which llama.cpp defines.

It also takes what vLLM's users write and llama.cpp refuses: underscores in names, left recursion,
any escaped punctuation, and a rule that goes on over several lines without parentheses.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from router.text.languages import characters
from router.text.languages.expressions import (
    ROOT,
    BadGrammar,
    Expression,
    Productions,
    TokenSet,
    character,
    either,
    literal,
    reference,
    repeat,
    series,
)
from router.text.languages.scanner import Scanner

_BLANK = r"(?:[ \t\r\n]|#[^\r\n]*+)*+"
_NAME = r"[A-Za-z0-9_-]++"
_DEFINITION = re.compile(rf"({_NAME}){_BLANK}::=")
_END_OF_SERIES = re.compile(rf"[|)]|\Z|{_DEFINITION.pattern}")
_COUNTS = re.compile(r"\{\s*([0-9]{1,20})\s*(?:(,)\s*([0-9]{0,20})\s*)?\}")
_TOKEN_RANGE = r"([0-9]{1,9})(?:-([0-9]{1,9}))?"
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class TokenNames:
    """What a grammar needs to know of the model's vocabulary."""

    ids: Mapping[str, int]  # of the tokens that are spelled `<...>`
    special: list[int]


def is_gbnf(text: str) -> bool:
    """Whether its first rule is defined with `::=`, which no Lark can begin with."""
    return bool(re.match(rf"(?:\s|#[^\r\n]*+|//[^\r\n]*+)*+[^\s:]*+{_BLANK}::=", text))


def read(text: str, tokens: TokenNames) -> Productions:
    return _GbnfReader(text, tokens).whole()


class _GbnfReader:
    def __init__(self, text: str, tokens: TokenNames) -> None:
        self._scanner = Scanner(text)
        self._tokens = tokens
        self._used: set[str] = set()

    def whole(self) -> Productions:
        rules: Productions = {}
        self._scanner.take(_BLANK)
        while not self._scanner.is_done:
            if self._scanner.sees(r"\)"):
                raise self._scanner.error("a ) closes no group")
            definition = self._scanner.take(_DEFINITION)
            if not definition:
                raise self._scanner.error("a rule must begin with its name and ::=")
            # As in llama.cpp, the last definition of a name holds.
            rules[definition[1]] = self._alternatives()
        if "root" not in rules:
            raise BadGrammar("it has no rule named root")
        if undefined := self._used.difference(rules):
            raise BadGrammar(f"the rule {min(undefined)} is used but not defined")
        return rules | {ROOT: reference("root")}

    def _alternatives(self) -> Expression:
        options = [self._series()]
        while self._scanner.take(r"\|"):
            options.append(self._series())
        return either(*options)

    def _series(self) -> Expression:
        parts = []
        self._scanner.take(_BLANK)
        while not self._scanner.sees(_END_OF_SERIES):
            parts.append(self._repeated(self._atom()))
        return series(*parts)

    def _repeated(self, body: Expression) -> Expression:
        while True:
            self._scanner.take(_BLANK)
            if sign := self._scanner.take(r"[*+?]"):
                body = repeat(body, *_SIGNS[sign[0]])
            elif counts := self._scanner.take(_COUNTS):
                upper = counts[3] if counts[2] else counts[1]
                body = repeat(body, int(counts[1]), int(upper) if upper else None)
            else:
                return body

    def _atom(self) -> Expression:
        scanner = self._scanner
        if scanner.take('"'):
            return self._literal()
        if scanner.take(r"\["):
            return self._class()
        if scanner.take(r"\."):
            return character(characters.ANY)
        if scanner.take(r"\("):
            body = self._alternatives()
            if not scanner.take(r"\)"):
                raise scanner.error("a group is not closed")
            return body
        if token := scanner.take(r"(!?)(<[^>]+>)"):
            return self._token(token[2], is_negated=bool(token[1]))
        if scanner.sees(rf"[?!]?{_NAME}[ \t]*:|%[a-z]"):
            raise scanner.error("Lark's syntax cannot be mixed with GBNF's ::=")
        if name := scanner.take(_NAME):
            self._used.add(name[0])
            return reference(name[0])
        if scanner.sees(r"\{"):
            raise scanner.error("a count must follow an item, as {2}, {2,} or {2,5}")
        raise scanner.error(f"{scanner.take_character('a rule')!r} is unexpected")

    def _literal(self) -> Expression:
        pieces = []
        while not self._scanner.take('"'):
            plain = self._scanner.take(r'[^"\\]+')
            pieces.append(plain[0] if plain else self._character("a string"))
        return literal("".join(pieces))

    def _class(self) -> Expression:
        scanner = self._scanner
        is_negated = scanner.take(r"\^")
        if scanner.sees(r"\]"):
            raise scanner.error("a class is empty")
        members = 0
        while not scanner.take(r"\]"):
            first = self._character("a class")
            last = self._character("a class") if scanner.take(r"-(?!\])") else first
            members |= characters.span(ord(first), ord(last))
        return character(~members if is_negated else members)

    def _character(self, unclosed: str) -> str:
        if self._scanner.take(r"\\"):
            return self._scanner.take_escape()
        return self._scanner.take_character(unclosed)

    def _token(self, name: str, is_negated: bool) -> Expression:
        if re.fullmatch(rf"<\[{_TOKEN_RANGE}(,{_TOKEN_RANGE})*\]>", name):
            found = re.findall(_TOKEN_RANGE, name)
            ranges = [(int(first), int(last or first)) for first, last in found]
        elif name in self._tokens.ids:
            ranges = [(self._tokens.ids[name], self._tokens.ids[name])]
        else:
            raise self._scanner.error(f"{name} is not one of this model's tokens")
        if is_negated:
            # Or the model could end its answer anywhere, with EOS as "any other token".
            ranges += characters.ranges(sum(1 << token for token in self._tokens.special))
        return TokenSet(tuple(ranges), is_negated)
