"""Reads GBNF, which llama.cpp defines.

It also takes what vLLM's users write and llama.cpp refuses: underscores in names, left recursion,
any escaped punctuation, and a rule that goes on over several lines without parentheses.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from router.text.languages import characters
from router.text.languages.expressions import (
    REPEAT_SIGNS,
    ROOT,
    BadGrammar,
    Expression,
    Productions,
    TokenSet,
    character,
    literal,
    reference,
    repeat,
    series,
)
from router.text.languages.reader import ExpressionReader

_BLANK = r"(?:[ \t\r\n]|#[^\r\n]*+)*+"
_NAME = r"[A-Za-z0-9_-]++"
_DEFINITION = re.compile(rf"({_NAME}){_BLANK}::=")
_END_OF_SERIES = re.compile(rf"[|)]|\Z|{_DEFINITION.pattern}")
_COUNTS = re.compile(r"\{\s*([0-9]{1,20})\s*(?:(,)\s*([0-9]{0,20})\s*)?\}")
_TOKEN_RANGE = r"([0-9]{1,9})(?:-([0-9]{1,9}))?"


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


class _GbnfReader(ExpressionReader):
    def __init__(self, text: str, tokens: TokenNames) -> None:
        super().__init__(text)
        self._tokens = tokens
        self._used_names: set[str] = set()

    def whole(self) -> Productions:
        rules: Productions = {}
        self._scanner.take(_BLANK)
        while not self._scanner.is_done:
            self._refuse_stray_bracket()
            definition = self._scanner.take(_DEFINITION)
            if not definition:
                raise self._scanner.error("a rule must begin with its name and ::=")
            # As in llama.cpp, the last definition of a name holds.
            rules[definition[1]] = self._alternatives()
        if "root" not in rules:
            raise BadGrammar("it has no rule named root")
        if undefined := self._used_names.difference(rules):
            raise BadGrammar(f"the rule {min(undefined)} is used but not defined")
        return rules | {ROOT: reference("root")}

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
                body = repeat(body, *REPEAT_SIGNS[sign[0]])
            elif counts := self._scanner.take(_COUNTS):
                lower, comma, after_comma = counts.groups()
                upper = after_comma if comma else lower
                body = repeat(body, int(lower), int(upper) if upper else None)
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
            return self._rest_of_group()
        if token := scanner.take(r"(!?)(<[^>]+>)"):
            return self._token(token[2], is_negated=bool(token[1]))
        if scanner.sees(rf"[?!]?{_NAME}[ \t]*:|%[a-z]"):
            raise scanner.error("Lark's syntax cannot be mixed with GBNF's ::=")
        if name := scanner.take(_NAME):
            self._used_names.add(name[0])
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
            token = self._tokens.ids[name]
            ranges = [(token, token)]
        else:
            raise self._scanner.error(f"{name} is not one of this model's tokens")
        if is_negated:
            # Special tokens are excluded too. Otherwise EOS would count as "any other token", and
            # the model could end its answer there.
            special = sum(1 << token for token in self._tokens.special)
            ranges += characters.ranges(special)
        return TokenSet(tuple(ranges), is_negated)
