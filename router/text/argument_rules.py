"""Writes the Lark rules for a call's arguments, from its schema and in its model's syntax."""

from router.conversation import Json
from router.text.formats import GEMMA_QUOTE, Syntax, Tags
from router.text.json_schema import Unenforceable
from router.text.lark import EMPTY_TEXT, LarkRules, json_rule, quoted
from router.text.schema_branches import branches

_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/"
_PYTHON_STRING = r"""/"([^"\\\n]|\\["\\nrt])*"|'([^'\\\n]|\\['\\nrt])*'/"""
_PYTHON_KEY = "/[a-zA-Z_][a-zA-Z0-9_]{0,255}=/"
_GEMMA_KEY = r"/[^:,{}\[\]<]{1,256}:/"
_DEEPEST = 6  # Gemma's values that are nested deeper may be anything.
# Only JSON's own rules can enforce these.
_JSON_ONLY_KEYWORDS = {
    "format", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains", "not", "if",
    "patternProperties", "minProperties", "maxProperties", "propertyNames", "$ref",
}  # fmt: skip


def arguments_rule(
    rules: LarkRules, syntax: Syntax | Tags, schema: Json | None, strict: bool
) -> str:
    """With no schema, any arguments are allowed."""
    if syntax is Syntax.JSON:
        return rules.rule(json_rule(schema or {"type": "object"}, strict or not schema))
    writer = _ArgumentRules(rules, syntax, schema or {}, strict)
    if syntax is Syntax.GEMMA:
        return writer.gemma_value(schema or {"type": "object"}, depth=0)
    if isinstance(syntax, Tags):
        members = writer.members(schema or {}, separator="", depth=0)
        return f"{members} {rules.mark(syntax.end)}"
    members = writer.members(schema or {}, separator=", ", depth=0)
    return f'{members} ")"'


class _ArgumentRules:
    """For a syntax that is not JSON. If a schema names properties, only those can be written."""

    def __init__(self, rules: LarkRules, syntax: Syntax | Tags, root: Json, strict: bool) -> None:
        self._rules = rules
        self._syntax = syntax
        self._root = root
        self._strict = strict
        self._definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}

    def members(self, schema: Json, separator: str, depth: int) -> str:
        """An object's properties, in the schema's order."""
        rule = self._rules.rule
        schema = branches(schema, self._root)[0]
        self._check_keywords(schema)
        comma = quoted(separator) if separator else ""
        properties = schema.get("properties")
        if not isinstance(properties, dict):
            member = rule(self._member(None, schema.get("additionalProperties"), depth))
            return f"({member} ({comma} {member})*)?"

        # Going back from the last property, keep two rules for the properties from here on: one
        # for when no property has been written yet, and one for when a comma has to come first.
        required = schema.get("required") or ()
        as_first = EMPTY_TEXT
        as_later = EMPTY_TEXT
        for key, inner in reversed(properties.items()):
            member = rule(self._member(key, inner, depth))
            first_options = [f"{member} {as_later}"]
            later_options = [f"{comma} {member} {as_later}"]
            if key not in required:
                first_options.append(as_first)
                later_options.append(as_later)
            as_first = rule(" | ".join(first_options))
            as_later = rule(" | ".join(later_options))
        return as_first

    def gemma_value(self, schema: object, depth: int) -> str:
        options = [self._gemma_branch(each, depth) for each in branches(schema, self._root)]
        return self._rules.rule(" | ".join(options))

    def _gemma_branch(self, schema: Json, depth: int) -> str:
        if depth > _DEEPEST:
            self._check_keywords(schema | {"$ref": "#"})  # Such depth is usually from recursion.
            return self._any_value()
        self._check_keywords(schema)
        match schema.get("type"):
            case None:
                return self._any_value()
            case "string":
                text_and_quote = self._rules.until(GEMMA_QUOTE, self._string([schema]))
                return f"{self._rules.mark(GEMMA_QUOTE)} {text_and_quote}"
            case "object":
                members = self.members(schema, separator=",", depth=depth + 1)
                return f'"{{" {members} "}}"'
            case "array":
                item = self.gemma_value(schema.get("items"), depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(schema)

    def _member(self, key: str | None, schema: object, depth: int) -> str:
        """One property with its value. With no key, a property of any name."""
        if isinstance(self._syntax, Tags):
            return self._tagged_member(self._syntax, key, schema)
        if self._syntax is Syntax.GEMMA:
            name = quoted(f"{key}:") if key else _GEMMA_KEY
            return f"{name} {self.gemma_value(schema, depth)}"
        name = quoted(f"{key}=") if key else _PYTHON_KEY
        value = self._json(schema) if isinstance(schema, dict) else self._any_value()
        return f"{name} {value}"

    def _tagged_member(self, tags: Tags, key: str | None, schema: object) -> str:
        rules = self._rules
        options = branches(schema, self._root)
        types = {each.get("type") for each in options}
        padding = "\n" if tags.is_padded else ""
        json_head = rules.mark((tags.json_head or tags.head) + padding, key)
        as_json = f"{json_head} {self._json(schema)} {rules.mark(padding + tags.tail)}"
        may_be_string = "string" in types or None in types
        if not may_be_string:
            return as_json

        text = self._string(options, may_be_null="null" in types and not tags.json_head)
        if text and padding:
            text = rules.terminal(f'"\\n" {text} "\\n"')
        as_text = f"{rules.mark(tags.head, key)} {rules.until(tags.tail, text)}"
        needs_both_heads = tags.json_head and types != {"string"}
        return f"{as_text} | {as_json}" if needs_both_heads else as_text

    def _string(self, options: list[Json], may_be_null: bool = False) -> str:
        """A terminal for the strings that these schemas allow, or "" if they allow any."""
        terminals = ['"null"'] if may_be_null else []
        for schema in options:
            if schema.get("type") not in ("string", None):
                continue
            self._check_keywords(schema)
            limits = _string_limits(schema)
            if not limits:
                return ""
            terminals.append(" & ".join(f"({limit})" for limit in limits))
        return self._rules.terminal(" | ".join(f"({each})" for each in terminals))

    def _json(self, schema: object) -> str:
        given = schema if isinstance(schema, dict) else {}
        return self._rules.rule(json_rule(given | self._definitions, self._strict))

    def _any_value(self) -> str:
        rules = self._rules
        scalars = f'{_NUMBER} | "true" | "false" | "null"'
        if self._syntax is Syntax.GEMMA:
            scalars += f" | {rules.mark(GEMMA_QUOTE)} {rules.until(GEMMA_QUOTE)}"
            pair = f"{_GEMMA_KEY} anything"
            comma = '","'
        else:
            scalars += f' | {_PYTHON_STRING} | "True" | "False" | "None"'
            pair = f"{_PYTHON_STRING} /: ?/ anything"
            comma = "/, ?/"
        array = f'"[" (anything ({comma} anything)*)? "]"'
        mapping = f'"{{" ({pair} ({comma} {pair})*)? "}}"'
        return rules.recursive("anything", f"{scalars} | {array} | {mapping}")

    def _check_keywords(self, schema: Json) -> None:
        lost = schema.keys() & _JSON_ONLY_KEYWORDS
        if lost and self._strict:
            raise Unenforceable(f"{min(lost)} cannot be kept in this model's tool calls")


def _string_limits(schema: Json) -> list[str]:
    """Expressions that a string of this schema must all match."""
    limits = []
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        limits.append(" | ".join(quoted(value) for value in values if isinstance(value, str)))
    if "minLength" in schema or "maxLength" in schema:
        shortest = schema.get("minLength", 0)
        longest = schema.get("maxLength", "")
        limits.append(f"/(?s:.){{{shortest},{longest}}}/")
    if pattern := schema.get("pattern"):
        limits.append(f"/{pattern[1:-1]}/")  # `json_schema.prepare` has written it as `^...$`.
    return limits
