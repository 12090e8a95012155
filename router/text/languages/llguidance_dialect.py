"""Passes on a grammar that uses llguidance's additions to Lark, such as `%json` or `"a"{2,5}`."""

import re

from router.text.languages import assertions, patterns, spelling
from router.text.languages.expressions import BadGrammar

# Strings, comments and tokens are matched only so that nothing in them is taken for a regex.
_PIECES = re.compile(
    r"""
      "(?:\\.|[^"\\])*" | (?:\#|//)[^\n]* | <[^<>\s]+>
    | /(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imsux]*)
    | [\[,]\s*(?P<option>temperature|stop)\s*=
    """,
    re.VERBOSE,
)


def is_meant(text: str) -> bool:
    """Whether a text that `lark` refuses is written for llguidance.

    A text with one of llguidance's directives is, even if it has an error.
    """
    from llguidance import LLMatcher

    if re.search(r"%(json|regex|lark|llguidance)\s*\{", text):
        return True
    # To llguidance, a text that begins with a brace is JSON.
    is_error, _ = LLMatcher.validate_grammar_with_warnings(f"// Lark\n{text}")
    return not is_error


def rewritten(text: str) -> str:
    """The same grammar, with its regexes translated to mean what they do in other constraints."""
    return _PIECES.sub(_piece, text)


def _piece(found: re.Match[str]) -> str:
    if found["option"]:
        raise BadGrammar(f"a rule's {found['option']} cannot be enforced")
    if not found["pattern"]:
        return found[0]
    flags = f"(?{found['flags']})" if found["flags"] else ""
    expression = assertions.resolved_alone(patterns.read(flags + found["pattern"]))
    return f"/{spelling.pattern(expression)}/"
