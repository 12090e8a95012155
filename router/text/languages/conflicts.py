"""Finds the lexemes that would read past the place where one should end.

A lexeme's rivals are the lexemes that the lexer may be reading at the same time, itself included.
The lexer ends a lexeme only at a character with which none of its rivals can go on. So a text is
lost if a lexeme can end, a rival can read on, and the next lexeme can begin with that character.

One such loss is accepted. In `name space "end"`, with an optional space, the name could end at any
`e`. The parser is too slow to weigh that in each word of a real vocabulary. So where a name may
stand, and the grammar allows white space between two words, the model must write it. Such white
space is called a gap.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

from router.text.languages import automata, characters
from router.text.languages.expressions import (
    Character,
    Expression,
    Lexeme,
    Productions,
    Repeat,
    Series,
    Terminal,
    character,
    is_regular,
    parts_of,
    within,
)
from router.text.languages.neighbours import Neighbours, initials


def overlong(rules: Productions) -> dict[Lexeme, int]:
    """The lexemes to split, each with the characters at which it would wrongly read on."""
    neighbours = Neighbours(rules)
    rivals = neighbours.rivals()
    culprits = defaultdict[Lexeme, int](int)
    for lexeme, others in rivals.items():
        for guilty, members in _conflicts(lexeme, others, neighbours).items():
            culprits[guilty] |= members
    return {
        lexeme: members
        for lexeme, members in culprits.items()
        if not _must_stay_whole(lexeme, rivals[lexeme])
    }


def _conflicts(lexeme: Lexeme, rivals: set[Lexeme], neighbours: Neighbours) -> dict[Lexeme, int]:
    """What to split so that this lexeme can end wherever it should."""
    body = lexeme.body
    followers = neighbours.followers[lexeme]
    is_text_before_text = initials(followers) and is_regular(body)
    if not is_text_before_text:
        return {}
    rivals = {rival for rival in rivals if is_regular(rival.body)}
    distinct = neighbours.distinct_followers(lexeme)
    conflicts = _overruns(body, rivals, followers, distinct)
    is_within_word = any(culprits & characters.WORD for culprits in conflicts.values())
    may_be_in_name = is_within_word and any(_begins_with_name(rival.body) for rival in rivals)
    if not may_be_in_name:
        return conflicts

    excused = _words_after_a_gap(followers, neighbours)
    conflicts = _overruns(body, rivals, followers - excused, distinct - excused)
    if not conflicts:
        return {}
    # A gap may be hidden inside a lexeme. Splitting that lexeme first may spare the name.
    troubled = {
        follower
        for follower in followers - excused
        if any(initials({follower}) & culprits for culprits in conflicts.values())
    }
    hiding = [each for each in [lexeme, *troubled] if _may_hide_gap(each)]
    return dict.fromkeys(hiding, characters.ANY) or conflicts


def _overruns(
    body: Expression, rivals: set[Lexeme], followers: set[Lexeme], distinct: set[Lexeme]
) -> dict[Lexeme, int]:
    """The rivals that would read on into a follower, and at which characters."""
    upcoming = initials(followers)
    upcoming_distinct = initials(distinct)
    overruns = {}
    for rival in rivals:
        wanted = upcoming_distinct if rival.body is body else upcoming
        if culprits := automata.contest(body, rival.body).overrun & wanted:
            overruns[rival] = culprits
    return overruns


def _words_after_a_gap(followers: set[Lexeme], neighbours: Neighbours) -> set[Lexeme]:
    """The followers that can also come after white space, and do not begin with it themselves."""
    words = set()
    for gap in filter(_is_gap, followers):
        for lexeme in neighbours.followers[gap]:
            firsts = initials({lexeme})
            is_word = firsts & characters.WORD and not firsts & characters.ASCII_SPACE
            if is_word:
                words.add(lexeme)
    return words


def _is_gap(lexeme: Lexeme) -> bool:
    space = character(characters.ASCII_SPACE)
    is_text = is_regular(lexeme.body)
    return is_text and automata.contest(lexeme.body, space).may_tie


def _may_hide_gap(lexeme: Lexeme) -> bool:
    body = lexeme.body
    if lexeme.is_greedy or isinstance(body, Terminal):
        return False
    has_pieces = not all(isinstance(part, Character) for part in parts_of(body))
    return has_pieces and _has_space(body)


@functools.cache
def _begins_with_name(body: Expression) -> bool:
    """A name is whatever can repeat every lower-case letter, and has no white space."""
    if not _has_space(body):
        loops = [part for part in within([body]) if isinstance(part, Repeat) and part.most != 1]
        missing_letters = characters.LOWER & ~_members(loops)
        return not missing_letters
    heads = parts_of(body)[:1] if isinstance(body, Series) else parts_of(body)
    return any(map(_begins_with_name, heads))


def _has_space(body: Expression) -> bool:
    return bool(_members([body]) & characters.ASCII_SPACE)


def _members(expressions: Iterable[Expression]) -> int:
    members = 0
    for part in within(expressions):
        if isinstance(part, Character):
            members |= part.members
    return members


def _must_stay_whole(lexeme: Lexeme, rivals: set[Lexeme]) -> bool:
    """A greedy lexeme is never split, and nor is a terminal that begins like a greedy rival.

    A greedy name would read on past each piece of a split keyword. Left whole, the longest wins.
    """
    if lexeme.is_greedy:
        return True
    if not isinstance(lexeme.body, Terminal):
        return False
    greedy = initials({rival for rival in rivals if rival.is_greedy})
    return bool(greedy & automata.first_characters(lexeme.body))
