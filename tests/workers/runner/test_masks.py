"""Which tokens a request's rules allow, in a small vocabulary whose tokens have several bytes."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.protocol import Finish, TokenRules
from workers.runner.masks import MaskedOutput, RulesCompiler, Unsatisfiable
from workers.vocabulary import Vocabulary

LETTERS = ["a", "b", "7", " ", "\t", "é"]
WORDS = ["".join(each) for n in (1, 2, 3) for each in itertools.product(LETTERS, repeat=n)]
TEXTS = [b"<eos>", b"<pad>", b"\xc3", b"\xa9", b"[", b"]", b",", *map(str.encode, WORDS)]
EOS, PAD = 0, 1
WIDTH = len(TEXTS) + 3  # The last tokens have no text.
STOPS = {"stop_tokens": frozenset([EOS]), "eos_tokens": frozenset([EOS])}


@pytest.fixture(scope="module")
def compiler():
    return RulesCompiler(Vocabulary(TEXTS, frozenset([EOS, PAD])), WIDTH)


def tokens(*texts):
    return [TEXTS.index(text.encode()) for text in texts]


def listed(mask):
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def allowed(compiler, output=(), min_tokens=0, **rules):
    compiled = compiler.compile(TokenRules(**STOPS | rules))
    return listed(MaskedOutput(compiled, min_tokens, list(output)).mask())


def writes(word, output):
    """Whether the last token ends the word, but for inside a token that goes on with it."""
    pieces = [TEXTS[token] for token in output if PAD < token < len(TEXTS)]
    text = b"".join(pieces)
    edges = {0, *itertools.accumulate(map(len, pieces))}

    def is_edge(at):
        return at in edges or not text[at - 1 : at + 1].isalnum()

    starts = [found.start() for found in re.finditer(b"(?=%b)" % re.escape(word), text)]
    ends = [start + len(word) for start in starts if is_edge(start)]
    return any(is_edge(end) and end > len(text) - len(pieces[-1]) for end in ends)


@settings(max_examples=60)
@given(
    st.lists(st.text("ab7 \té", min_size=1, max_size=4).map(str.encode), min_size=1, max_size=4),
    st.lists(st.sampled_from([PAD, WIDTH - 1, *range(2, 49)]), max_size=4),
)
def test_a_bad_word_is_banned_however_it_is_cut_into_tokens(compiler, words, output):
    with_text = range(2, len(TEXTS))
    banned = {t for t in with_text if any(writes(word, [*output, t]) for word in words)}
    assert set(range(WIDTH)) - set(allowed(compiler, output, bad_words=words)) == banned


def test_a_ban_spares_only_a_token_that_is_a_longer_word(compiler):
    free = allowed(compiler, tokens("a"), bad_words=[b"ab", b"\t"])
    assert set(tokens("aab", "abb", "bb", " a")) <= set(free)
    assert not set(tokens("b", "b ", " ab", "\t", "\t\t", "a\tb")) & set(free)


@pytest.mark.parametrize(
    ("output", "rules"),
    [
        (["a", " "], {"grammar": 'start: "a 7" | "a b"', "bad_words": [b"7", b"b"]}),
        (["a"], {"grammar": 'start: "ab"', "allowed_tokens": tokens("a")}),
        (["a"], {"allowed_tokens": tokens("a"), "bad_words": [b"aa"]}),
        ([], {"allowed_tokens": [EOS], "min_tokens": 1}),
    ],
)
def test_where_no_token_is_left_not_even_a_stop_is_allowed(compiler, output, rules):
    with pytest.raises(Unsatisfiable) as raised:
        allowed(compiler, tokens(*output), **rules)
    assert raised.value.finish is Finish.NO_TOKEN_LEFT


def test_only_a_word_that_has_a_whole_control_token_bans_it(compiler):
    assert EOS in allowed(compiler, bad_words=[b"eos", b"<", b">"])
    assert EOS not in allowed(compiler, bad_words=[b"<eos>"])
    assert EOS not in allowed(compiler, tokens("a"), bad_words=[b"a<eos>"])
    assert tokens("a")[0] not in allowed(compiler, [PAD], bad_words=[b"<pad>a"])


def test_a_complete_answer_may_end_whatever_the_allowlist_says(compiler):
    assert allowed(compiler, tokens("a"), grammar='start: "a"', allowed_tokens=tokens("a")) == [EOS]


def test_an_eos_that_is_plain_text_cannot_cut_a_grammar_short(compiler):
    (comma,) = tokens(",")
    rules = dict.fromkeys(STOPS, frozenset([comma])) | {"grammar": "start: /[a,]*b/"}
    assert comma not in allowed(compiler, tokens("a"), **rules)
    assert allowed(compiler, tokens("ab"), **rules) == [comma]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 999)), max_size=10))
def test_a_mask_depends_only_on_the_rules_and_the_output(compiler, moves):
    both = [
        {"grammar": "start: /[ab]{3} 7{20,30}/", "bad_words": [b"bb"]},
        {"grammar": 'start: %json {"type": "array"}'},
    ]
    kept = [MaskedOutput(compiler.compile(TokenRules(**STOPS | each)), 0, []) for each in both]
    outputs = [[], []]
    for row, pick in moves:
        free = listed(kept[row].mask())
        assert free == allowed(compiler, outputs[row], **both[row])
        if (token := free[pick % len(free)]) != EOS:
            kept[row].fork().extend([token, token])  # A draft leaves no trace.
            kept[row].extend([token])
            outputs[row].append(token)
