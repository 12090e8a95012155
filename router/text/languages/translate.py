"""From a client's text to llguidance's. Each function raises BadGrammar with the cause."""

import re

from router.text.languages import (
    assertions,
    escaping,
    gbnf,
    lexemes,
    llguidance_dialect,
    patterns,
    recursion,
    spelling,
    terminals,
)
from router.text.languages.characters import ANY
from router.text.languages.expressions import (
    NOTHING,
    ROOT,
    BadGrammar,
    Productions,
    character,
    literal,
    repeat,
    series,
)


def regex(pattern: str) -> str:
    """A grammar of the texts that match the pattern from start to end."""
    return _written(assertions.resolved({ROOT: patterns.read(pattern)}))


def schema_pattern(pattern: str) -> str:
    """A pattern of the form `^...$`, for the texts that hold a match of this one."""
    anything = repeat(character(ANY), 0, None)
    search = series(anything, patterns.read(pattern), anything)
    return f"^{spelling.pattern(assertions.resolved_alone(search))}$"


def grammar(text: str, tokens: gbnf.TokenNames) -> str:
    text = text.removeprefix("\ufeff")
    is_gbnf = gbnf.is_gbnf(text)
    try:
        return _written(gbnf.read(text, tokens)) if is_gbnf else _lark(text)
    except BadGrammar as error:
        syntax = "GBNF" if is_gbnf else "Lark"
        raise BadGrammar(f"read as {syntax}: {error}") from None


def argument(kind: str, text: str, is_escaped: bool, after: str) -> str:
    """A "regex", or else Lark, for a string in a tool call. It ends with the text `after`.

    That text must be in the same grammar, or the string's last lexeme could read on into it.
    """
    if kind == "regex":
        rules = assertions.resolved({ROOT: patterns.read(text)})
    else:
        from router.text.languages import lark_grammar

        rules = terminals.settled(assertions.resolved(lark_grammar.read(text)))
    if is_escaped:
        rules = escaping.as_in_json(rules)
    return _written(rules | {ROOT: series(rules[ROOT], literal(after))})


def _lark(text: str) -> str:
    # Importing `lark` takes longer than most translations do.
    from router.text.languages import lark_grammar

    try:
        rules = lark_grammar.read(text)
    except lark_grammar.NotLark:
        if llguidance_dialect.is_meant(text):
            return llguidance_dialect.rewritten(text)
        has_gbnf_rule = re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", text)
        if has_gbnf_rule:
            raise BadGrammar("GBNF's ::= cannot be mixed with Lark's syntax") from None
        raise
    return _written(terminals.settled(assertions.resolved(rules)))


def _written(rules: Productions) -> str:
    rules = recursion.simplified(rules)
    if rules[ROOT] is NOTHING:
        raise BadGrammar("no text matches it")
    return spelling.grammar(lexemes.cut(rules))
