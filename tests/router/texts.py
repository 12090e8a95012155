"""Asks llguidance which texts a grammar allows, with a token for each byte."""

import functools

from workers.vocabulary import GrammarCompiler, Vocabulary

BYTES = Vocabulary([bytes([byte]) for byte in range(255)], frozenset())


@functools.cache
def _compiler():
    return GrammarCompiler(BYTES)


def matcher_of(grammar):
    matcher = _compiler().compile(grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    tokens = list(text.encode())
    copy = matcher.deep_copy()
    return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()


def all_texts(matcher, alphabet, longest):
    """Those that it accepts, of these characters and up to this length."""
    found = {""} if matcher.is_accepting() else set()
    for letter in alphabet if longest else "":
        tokens = list(letter.encode())
        if matcher.validate_tokens(tokens) == len(tokens):
            copy = matcher.deep_copy()
            assert copy.consume_tokens(tokens), copy.get_error()
            found |= {letter + rest for rest in all_texts(copy, alphabet, longest - 1)}
    return found


def drawn(matcher, rng, longest, bytes_allowed=range(255)):
    """A text that its masks allow, drawn byte by byte. None if it has not ended in time."""
    copy = matcher.deep_copy()
    text = bytearray()
    while len(text) < longest:
        mask = int.from_bytes(copy.compute_bitmask(), "little")
        assert not copy.is_error(), copy.get_error()
        options = [byte for byte in bytes_allowed if mask >> byte & 1]
        if copy.is_accepting() and (not options or rng.random() < 0.3):
            return text.decode()
        if not options:
            return None
        text.append(rng.choice(options))
        copy.consume_token(text[-1])
    return None
