"""Sets of characters, as integers: bit n stands for code point n.

So `|`, `&` and `~` are union, intersection and complement. A negative integer has every high bit.
"""

import array
import functools
import re
import sys

_SURROGATES = (1 << 0xE000) - (1 << 0xD800)
_LAST_WITH_CASE = 0x1E943

ANY = ~_SURROGATES
# No text has a surrogate, so the bit of one is free to stand for the text's start or end.
EDGE = 1 << 0xD800
ANY_OR_EDGE = ANY | EDGE


def span(first: int, last: int) -> int:
    """The code points from `first` to `last`. It is empty if they are in the wrong order."""
    if last >= sys.maxunicode:
        return -1 << first
    return max(0, (2 << last) - (1 << first))


def of(text: str) -> int:
    return sum(1 << ord(character) for character in set(text))


ASCII = span(0, 0x7F)
DIGIT = span(ord("0"), ord("9"))
LOWER = span(ord("a"), ord("z"))
UPPER = span(ord("A"), ord("Z"))
WORD = DIGIT | LOWER | UPPER | of("_")
NEWLINE = of("\n")
ASCII_SPACE = of(" \t\n\r\f\v")
# As in ECMA-262, which defines a JSON schema's patterns.
SPACE = ASCII_SPACE | span(0x2000, 0x200A) | of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")


def ranges(members: int) -> list[tuple[int, int]]:
    """The first and the last code point of each run, in a set that is not negative."""
    bits = f"{members:b}"[::-1]
    return [(run.start(), run.end() - 1) for run in re.finditer("1+", bits)]


def in_both_cases(members: int, only_ascii: bool) -> int:
    """Adds each letter's other case. None crosses ASCII's edge: the Kelvin sign is no `k`."""
    distance = ord("a") - ord("A")
    lowered = (members & UPPER) << distance
    raised = (members & LOWER) >> distance
    result = members | lowered | raised
    if only_ascii or not members & ~ASCII:
        return result
    for first, last in ranges(members & span(0x80, _LAST_WITH_CASE)):
        for letter in map(chr, range(first, last + 1)):
            for other in {letter.lower(), letter.upper()} - {letter}:
                if len(other) == 1 and not other.isascii():
                    result |= of(other)
    return result


@functools.cache
def with_property(name: str) -> int | None:
    """What `\\p{name}` matches, or None if Unicode has no such property."""
    import regex

    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _every_character())
    except regex.error:
        return None
    return sum(span(run.start(), run.end() - 1) for run in runs)


@functools.cache
def _every_character() -> str:
    points = array.array("I", range(sys.maxunicode + 1))
    return points.tobytes().decode("utf-32", "surrogatepass")
