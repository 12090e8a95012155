"""Writes a format's marks, and a schema's values in its syntax, as llguidance's Lark rules."""

import json
import re
from collections.abc import Mapping

import msgspec

from router.request import Json
from router.text import json_schema, marks
from router.text.formats import GEMMA_QUOTE, Syntax, Tags

TEXT = "/(?s:.+)/"
# Left free, a model that is denied the token it wants may write white space for ever.
_JSON_SPACE = r" |\n[ \t]{0,40}"
_PLACEHOLDERS = {"~": f"/{marks.SPACE}/", "ID": f"/{marks.ID}/", "KEY": r'/[^<>"\n]{1,256}/'}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/"
_PYTHON_STRING = r"""/"([^"\\\n]|\\["\\nrt])*"|'([^'\\\n]|\\['\\nrt])*'/"""
_DEEPEST = 6
# Only JSON's own rules can enforce these.
_NARROWING = {"format", "minItems", "maxItems", "prefixItems", "uniqueItems", "patternProperties"}
_NARROWING |= {"minProperties", "maxProperties", "contains", "propertyNames", "not", "if"}


def json_rule(definition: Json, strict: bool) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict}
    return "%json " + msgspec.json.encode(definition | {"x-guidance": options}).decode()


def choice_rule(texts: list[str]) -> str:
    """As one lexeme, since the parser can weigh only 2,000 at once."""
    return f"%lark {{\nstart: CHOICE\nCHOICE: {' | '.join(map(_quoted, texts))}\n}}"


class Rules:
    """Each method returns an expression, and keeps the rules that it needs for `grammar`."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """No text matches a special token, so those in marks have to be named by number."""
        self._special, self._names = special, dict[tuple[str, str], str]()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._recursive: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        rules = [f"{name}{kind}: {body}" for (kind, body), name in self._names.items()]
        more = [f"{name}: {body}" for name, body in self._recursive.items()]
        return "\n".join([f"start: {start}", *rules, *more])

    def rule(self, body: str, lazy: bool = False) -> str:
        """A lazy rule ends as soon as it can, and then no other reading of the text goes on."""
        return self._names.setdefault(("[lazy]" * lazy, body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((" ", body), f"T{len(self._names)}")

    def mark(self, text: str, word: str | None = None, lazy: bool = False) -> str:
        """With `lazy`, no free text can begin as it does."""
        # The lexer never goes back, so marks that may follow white space must all begin after it.
        core, spaces = text.rstrip("~") if lazy else text.strip("~"), text.endswith("~")
        out = [self._spelled("~")] * bool(core and text[0] != core[0])
        pieces = self._splitter.split(core)
        for number, piece in enumerate(pieces):
            if number % 2:
                out.append(f"<[{self._special[piece]}]>")
            elif piece:
                is_whole = lazy and len(pieces) == 1
                out.append(
                    self.rule(self._spelled(piece, word), True)
                    if is_whole
                    else self._spelled(piece, word)
                )
        return " ".join(out + [self._spelled("~")] * spaces) or '""'

    def until(self, text: str, before: str = "") -> str:
        """Any text, or what the terminal `before` matches, and then this mark."""
        before = before or self.terminal("/(?s:.*)/")
        start, *rest = self._splitter.split(text, maxsplit=1)
        spelled = self.rule(f"{before} {self._spelled(text)}", lazy=True)
        if not rest:
            return spelled
        leading = self.terminal(f"{before} {self._spelled(start)}") if start else before
        return self.rule(f"{spelled} | {leading} {self.mark(''.join(rest))}")

    def arguments(self, syntax: Syntax | Tags, schema: Json | None, strict: bool) -> str:
        """With no schema, any arguments."""
        if syntax is Syntax.JSON:
            return self.rule(json_rule(schema or {"type": "object"}, strict or not schema))
        values = _Values(self, syntax, schema or {}, strict)
        if isinstance(syntax, Tags):
            return f"{values.members(schema or {}, '', 0)} {self.mark(syntax.end)}"
        return (
            values.value(schema or {"type": "object"}, 0)
            if syntax is Syntax.GEMMA
            else (f'{values.members(schema or {}, ", ", 0)} ")"')
        )

    def recursive(self, name: str, body: str) -> str:
        self._recursive[name] = body
        return name

    def _spelled(self, text: str, word: str | None = None) -> str:
        words = _PLACEHOLDERS | dict.fromkeys(
            ["NAME", "KEY"] * (word is not None), _quoted(word or "")
        )
        parts = [words[p] if n % 2 else _quoted(p) for n, p in enumerate(marks.parts(text)) if p]
        return self.terminal(" ".join(parts))


class _Values:
    """A function's arguments, in a syntax that is not JSON. Only the named ones can be written."""

    def __init__(self, rules: Rules, syntax: Syntax | Tags, root: Json, strict: bool) -> None:
        self._rules, self._syntax, self._root, self._strict = rules, syntax, root, strict
        self._definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}

    def members(self, schema: Json, comma: str, depth: int) -> str:
        """In the schema's order. Rules are built from the last: with a comma first, and without."""
        rule, schema = self._rules.rule, json_schema.branches(schema, self._root)[0]
        self._check(schema)
        properties, required = schema.get("properties"), schema.get("required") or ()
        comma = _quoted(comma) if comma else ""
        if not isinstance(properties, dict):
            member = rule(self._member(None, schema.get("additionalProperties"), depth))
            return f"({member} ({comma} {member})*)?"
        first = later = '""'
        for key, inner in reversed(properties.items()):
            member, skips = rule(self._member(key, inner, depth)), key not in required
            first = rule(f"{member} {later}" + f" | {first}" * skips)
            later = rule(f"{comma} {member} {later}" + f" | {later}" * skips)
        return first

    def value(self, schema: object, depth: int) -> str:
        """In Gemma's syntax."""
        options = []
        for each in json_schema.branches(schema, self._root):
            self._check(each | {"$ref": 1} if depth > _DEEPEST else each)
            kind = each.get("type") if depth <= _DEEPEST else None
            if kind == "string":
                ending = self._rules.until(GEMMA_QUOTE, self._string([each]))
                options.append(f"{self._rules.mark(GEMMA_QUOTE)} {ending}")
            elif kind == "object":
                options.append(f'"{{" {self.members(each, ",", depth + 1)} "}}"')
            elif kind == "array":
                item = self.value(each.get("items"), depth + 1)
                options.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                options.append(self._json(each) if kind else self._any())
        return self._rules.rule(" | ".join(options))

    def _member(self, key: str | None, schema: object, depth: int) -> str:
        rules, tags = self._rules, self._syntax
        if tags is Syntax.GEMMA:
            name = _quoted(f"{key}:") if key else r"/[^:,{}\[\]<]{1,256}:/"
            return f"{name} {self.value(schema, depth)}"
        if not isinstance(tags, Tags):
            name = _quoted(f"{key}=") if key else "/[a-zA-Z_][a-zA-Z0-9_]{0,255}=/"
            return f"{name} {self._json(schema) if isinstance(schema, dict) else self._any()}"
        options, padding = json_schema.branches(schema, self._root), "\n" * tags.is_padded
        kinds = {each.get("type") for each in options}
        as_json = rules.mark((tags.json_head or tags.head) + padding, key)
        as_json += f" {self._json(schema)} {rules.mark(padding + tags.tail)}"
        if not kinds & {"string", None}:
            return as_json
        text = self._string(options, may_be_null="null" in kinds and not tags.json_head)
        if text and padding:
            text = rules.terminal(f'"\\n" {text} "\\n"')
        as_text = f"{rules.mark(tags.head, key)} {rules.until(tags.tail, text)}"
        return f"{as_text} | {as_json}" if tags.json_head and kinds != {"string"} else as_text

    def _string(self, options: list[Json], may_be_null: bool = False) -> str:
        """A terminal for the strings that they allow, or nothing if they allow any."""
        terminals = ['"null"'] * may_be_null
        for each in (each for each in options if each.get("type") in ("string", None)):
            self._check(each)
            values, limits = [each["const"]] if "const" in each else each.get("enum"), []
            if values:
                limits.append(" | ".join(_quoted(v) for v in values if isinstance(v, str)))
            if "minLength" in each or "maxLength" in each:
                limits.append(f"/(?s:.){{{each.get('minLength', 0)},{each.get('maxLength', '')}}}/")
            if pattern := each.get("pattern"):
                # `json_schema.prepare` has written it as `^...$`.
                limits.append(f"/{pattern[1:-1]}/")
            if not limits:
                return ""
            terminals.append(" & ".join(f"({limit})" for limit in limits))
        return self._rules.terminal(" | ".join(f"({each})" for each in terminals))

    def _json(self, schema: object) -> str:
        given = schema if isinstance(schema, dict) else {}
        return self._rules.rule(json_rule(given | self._definitions, self._strict))

    def _any(self) -> str:
        rules, words = self._rules, f'{_NUMBER} | "true" | "false" | "null"'
        if self._syntax is Syntax.GEMMA:
            text = f"{rules.mark(GEMMA_QUOTE)} {rules.until(GEMMA_QUOTE)}"
            pair, comma = r"/[^:,{}\[\]<]{1,256}:/ anything", '","'
        else:
            text = f'{_PYTHON_STRING} | "True" | "False" | "None"'
            pair, comma = f"{_PYTHON_STRING} /: ?/ anything", "/, ?/"
        lists = f'"[" (anything ({comma} anything)*)? "]" | "{{" ({pair} ({comma} {pair})*)? "}}"'
        return rules.recursive("anything", f"{words} | {text} | {lists}")

    def _check(self, schema: Json) -> None:
        if self._strict and (lost := sorted(schema.keys() & {*_NARROWING, "$ref"})):
            raise json_schema.Unenforceable(f"{lost[0]} cannot be kept in this model's tool calls")


def _quoted(text: str) -> str:
    # JSON allows a bare DEL in a string, and llguidance does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
