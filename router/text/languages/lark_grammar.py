"""Reads Lark, with the `lark` package's own parser of grammars.

It takes the rules before `lark` expands them, which for `a? b? c? ...` takes exponential time.
"""

import re
from collections.abc import Hashable
from typing import Any

from lark import Tree, load_grammar
from lark.exceptions import LarkError, UnexpectedInput, VisitError
from lark.grammar import Symbol
from lark.lexer import PatternStr

from router.text.languages import automata, patterns
from router.text.languages.expressions import (
    EMPTY,
    REPEAT_SIGNS,
    ROOT,
    BadGrammar,
    Expression,
    Productions,
    Repeat,
    either,
    is_regular,
    literal,
    reference,
    repeat,
    series,
    terminal,
    within,
)

_LIBRARIES = ("common.lark", "unicode.lark")
# outlines has this in its own `common`, and its JSON grammar imports it.
_MORE_COMMON = '\nUNESCAPED_STRING: /"[^"]*"/\n'
# `common.ESCAPED_STRING` has a look-behind, which is replaced by a plain pattern for the same text.
_ESCAPED_TEXT = r".*?(?<!\\)(\\\\)*?"
_PLAIN_ESCAPED_TEXT = r"(?:[^\\\n]|\\.)*?"

_Arguments = dict[str, Expression]  # of a template, by the names of its parameters


class NotLark(BadGrammar):
    """The `lark` package cannot parse it."""


def read(text: str) -> Productions:
    try:
        grammar, _ = load_grammar.load_grammar(text, "the grammar", [_library], False)
    except UnexpectedInput as error:
        raise NotLark(f"Unexpected input at line {error.line} column {error.column}") from None
    except LarkError as error:
        raise NotLark(str(error).splitlines()[0].rstrip(": ")) from None
    return _LarkReader(grammar).whole()


def _library(_base: object, path: str) -> tuple[object, str]:
    """Serves `%import`. After an OSError, `lark` would go on to look among the server's files."""
    if path not in _LIBRARIES:
        raise BadGrammar(f"only common and unicode can be imported, not {path}")
    place, text = load_grammar.stdlib_loader(None, path)
    return place, text + _MORE_COMMON


class _LarkReader:
    def __init__(self, grammar: load_grammar.Grammar) -> None:
        self._terminal_trees = {name: tree for name, (tree, _) in grammar.term_defs}
        self._rule_trees = {str(name): (names, tree) for name, names, tree, _ in grammar.rule_defs}
        self._terminals: dict[str, Expression] = {}
        self._rules: Productions = {}
        self._unread: list[tuple[Hashable, Tree[Any], _Arguments]] = []
        ignored = either(*map(self._named_terminal, grammar.ignore))
        self._gap = repeat(ignored, 0, None)  # It may stand before each terminal, and at the end.

    def whole(self) -> Productions:
        if "start" not in self._rule_trees:
            raise BadGrammar("it has no rule named start")
        self._rules[ROOT] = series(self._rule("start", []), self._gap)
        while self._unread:
            key, tree, arguments = self._unread.pop()
            self._rules[key] = self._expression(tree, arguments)
        return self._rules

    def _rule(self, name: str, values: list[Expression]) -> Expression:
        parameters, tree = self._rule_trees[name]
        if tree is None:
            raise BadGrammar(f"{name} is declared, but no text is defined for it")
        if len(values) != len(parameters):
            raise BadGrammar(f"the template {name} takes {len(parameters)} arguments")
        key = (name, *values)
        if key not in self._rules:
            self._rules[key] = EMPTY  # a stand-in until its tree is read
            self._unread.append((key, tree, dict(zip(parameters, values, strict=True))))
        return reference(key)

    def _expression(self, node: Any, arguments: _Arguments) -> Expression:
        def inner(child: Any) -> Expression:
            return self._expression(child, arguments)

        if isinstance(node, Symbol):
            if node.is_term:
                return series(self._gap, self._named_terminal(node.name))
            return arguments.get(node.name) or self._rule(node.name, [])
        match node.data, node.children:
            case "expansions", options:
                return either(*map(inner, options))
            case "expansion", parts:
                return series(*map(inner, parts))
            case "value" | "alias", [body, *_]:
                return inner(body)
            case "maybe", [body]:
                return repeat(inner(body), 0, 1)
            case "expr", [body, sign]:
                return repeat(inner(body), *REPEAT_SIGNS[sign])
            case "expr", [body, _, *counts]:
                return repeat(inner(body), _count(counts[0]), _count(counts[-1]))
            case "template_usage", [template, *values]:
                if template.name in arguments:
                    raise BadGrammar("a template cannot be the argument of a template")
                return self._rule(template.name, list(map(inner, values)))
            case "literal", ['""']:
                return EMPTY
        return series(self._gap, _terminal("..".join(node.children), node))

    def _named_terminal(self, name: str) -> Expression:
        if name not in self._terminals:
            tree = self._terminal_trees.get(name)
            if tree is None:
                raise BadGrammar(f"{name} is declared, but no text is defined for it")
            self._terminals[name] = _terminal(name, tree)
        return self._terminals[name]


def _count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,20}", text):
        raise BadGrammar(f"something is repeated {text[:20]} times")
    return int(text)


def _terminal(name: str, tree: Tree[Any]) -> Expression:
    """Lark joins a terminal's parts into one regex, and takes the match that `re` prefers."""
    joiner = load_grammar.PrepareLiterals() * load_grammar.TerminalTreeToPattern()
    try:
        copy = load_grammar.nr_deepcopy_tree(tree)
        pattern = joiner.transform(Tree("value", [copy]))
        if isinstance(pattern, PatternStr) and not pattern.flags:
            return terminal(literal(pattern.value))
        body = patterns.read(pattern.to_regexp().replace(_ESCAPED_TEXT, _PLAIN_ESCAPED_TEXT))
    except VisitError as error:
        cause = str(error.orig_exc) or "the ends of a range must be single characters"
        raise BadGrammar(f"in the terminal {name}: {cause}") from None
    except BadGrammar as error:
        raise BadGrammar(f"in the terminal {name}: {error}") from None
    if is_regular(body):
        return terminal(automata.preferred(body))
    is_lazy = any(isinstance(part, Repeat) and part.is_lazy for part in within([body]))
    if is_lazy:
        raise BadGrammar(f"the terminal {name} cannot have both a lazy quantifier and an anchor")
    return terminal(body)
