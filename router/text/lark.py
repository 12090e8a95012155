"""Builds a grammar in llguidance's Lark from a format's marks, schemas and free text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from router.conversation import Json
from router.text import marks

ANY_TEXT = "/(?s:.+)/"
EMPTY_TEXT = '""'
# Left free, a model that is denied the token it wants may write white space for ever.
_JSON_SPACE = r" |\n[ \t]{0,40}"
_PLACEHOLDERS = {
    "~": f"/{marks.SPACE}/",
    "^": f"/{marks.GAP}/",
    "ID": f"/{marks.ID}/",
    "KEY": f"/{marks.KEY}/",
}


def json_rule(definition: Json, strict: bool) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict}
    return "%json " + msgspec.json.encode(definition | {"x-guidance": options}).decode()


def choice_rule(texts: list[str]) -> str:
    """The choices are one lexeme, since the parser can weigh only 2,000 lexemes at once."""
    choices = " | ".join(map(quoted, texts))
    return nested_grammar(f"start: CHOICE\nCHOICE: {choices}")


def nested_grammar(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"


def any_of(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def quoted(text: str) -> str:
    # JSON allows a bare DEL in a string, and llguidance does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class LarkRules:
    """Each method returns an expression, and keeps the rules that it needs for `grammar`."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """No text matches a special token, so those in marks have to be named by number."""
        self.special_tokens = special_tokens
        any_special = "|".join(map(re.escape, special_tokens)) or marks.NO_MATCH
        self._split_at_special = re.compile(f"({any_special})").split
        # Each definition's name, by what stands between its name and its colon, and by its body.
        self._names: dict[tuple[str, str], str] = {}
        self._recursive_bodies: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        lines = [f"start: {start}"]
        lines += [f"{name}{suffix}: {body}" for (suffix, body), name in self._names.items()]
        lines += [f"{name}: {body}" for name, body in self._recursive_bodies.items()]
        return "\n".join(lines)

    def rule(self, body: str, lazy: bool = False) -> str:
        """A lazy rule ends as soon as it can, and then no other reading of the text goes on."""
        suffix = "[lazy]" if lazy else ""
        return self._names.setdefault((suffix, body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        # The space keeps a terminal apart from a rule that has the same body.
        return self._names.setdefault((" ", body), f"T{len(self._names)}")

    def recursive(self, name: str, body: str) -> str:
        """A rule whose body uses its name."""
        self._recursive_bodies[name] = body
        return name

    def mark(self, text: str, words: Sequence[str] = (), lazy: bool = False) -> str:
        """One of a format's marks, with any of the `words` for its NAME or KEY.

        If it is `lazy`, text that begins with this mark cannot also be read as free text.
        """
        # The lexer never goes back, so marks that may follow white space must all begin after it.
        core = text.rstrip("~") if lazy else text.strip("~")
        expressions = []
        if core and text.startswith("~") and not lazy:
            expressions.append(self._spelled("~"))
        pieces = self._split_at_special(core)  # Every second piece is a special token.
        for index, piece in enumerate(pieces):
            if index % 2:
                expressions.append(f"<[{self.special_tokens[piece]}]>")
            elif piece and lazy and len(pieces) == 1:
                expressions.append(self.rule(self._spelled(piece, words), lazy=True))
            elif piece:
                expressions.append(self._spelled(piece, words))
        if text.endswith("~"):
            expressions.append(self._spelled("~"))
        return " ".join(expressions) or EMPTY_TEXT

    def first_of(self, texts: Iterable[str], words: Sequence[str]) -> str:
        """Any of these marks, which have no special token, as one lazy lexeme. Space may follow."""
        options = [self._spelled(text.rstrip("~"), words) for text in texts]
        return f"{self.rule(' | '.join(options), lazy=True)} {self._spelled('~')}"

    def without(self, mark: str) -> str:
        """A terminal for any text that does not contain this mark."""
        return self.terminal(f"~(/(?s:.*)/ {self._spelled(mark)} /(?s:.*)/)")

    def plain_start(self, mark: str) -> str:
        """A mark's text up to its first special token or placeholder."""
        first = marks.parts(mark)[0]
        return "" if first.is_placeholder else self._split_at_special(first.text)[0]

    def until(self, mark: str, before: str = "") -> str:
        """Any text, or what the terminal `before` matches, and then this mark.

        A special token in the mark may come as that token, or spelled out as text.
        """
        before = before or self.terminal("/(?s:.*)/")
        as_text = self.rule(f"{before} {self._spelled(mark)}", lazy=True)
        plain_start, *from_special = self._split_at_special(mark, maxsplit=1)
        if not from_special:
            return as_text
        if plain_start:
            before = self.terminal(f"{before} {self._spelled(plain_start)}")
        return self.rule(f"{as_text} | {before} {self.mark(''.join(from_special))}")

    def _spelled(self, mark: str, words: Sequence[str] = ()) -> str:
        """A terminal that matches the mark as text."""
        meanings = _PLACEHOLDERS
        if words:
            any_word = self.terminal(" | ".join(map(quoted, words)))
            meanings = meanings | dict.fromkeys(("NAME", "KEY"), any_word)
        parts = [
            meanings[part.text] if part.is_placeholder else quoted(part.text)
            for part in marks.parts(mark)
        ]
        return self.terminal(" ".join(parts))
