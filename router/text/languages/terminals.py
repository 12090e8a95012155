"""Gives Lark's terminals their meaning: each takes its longest match, whatever comes next.

In most places nothing that follows could be part of that match, and the terminal is plain text.
"""

from router.text.languages import automata, recursion
from router.text.languages.expressions import (
    NOTHING,
    ROOT,
    Expression,
    Lexeme,
    Productions,
    Terminal,
    mapped,
    substituted,
    terminal,
)
from router.text.languages.neighbours import END, Neighbours, initials


def settled(rules: Productions) -> Productions:
    """The same rules, with a greedy lexeme wherever a terminal's greed matters."""
    marked = {name: _marked(body) for name, body in recursion.pruned(rules).items()}
    neighbours = Neighbours(marked)
    meanings: dict[Expression, Expression] = {
        lexeme: _meaning(lexeme, neighbours) for lexeme in neighbours.followers
    }
    greedy = recursion.pruned({name: substituted(body, meanings) for name, body in marked.items()})
    # To Lark's usual lexer, no text matches `/.+/ "."`. Its author meant the plain reading.
    return rules if greedy[ROOT] is NOTHING else greedy


def _marked(expression: Expression) -> Expression:
    if isinstance(expression, Terminal):
        return Lexeme(expression.body, is_greedy=True)
    return mapped(expression, _marked)


def _meaning(lexeme: Lexeme, neighbours: Neighbours) -> Expression:
    body = lexeme.body
    distinct = neighbours.distinct_followers(lexeme)
    greed_matters = any(automata.may_run_into(body, follower.body) for follower in distinct)
    if not greed_matters:
        return terminal(body)
    followers = neighbours.followers[lexeme]
    can_end = END in followers or initials(followers) & ~automata.always_absorbed(body)
    return lexeme if can_end else NOTHING
