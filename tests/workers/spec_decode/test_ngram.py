import itertools
import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.workers.spec_decode.rows import append, seat
from workers.scheduler.rows import RowTable
from workers.spec_decode.ngram import NGramProposer


def new_proposer(rows=1):
    table = RowTable(rows, longest_catch_up=1)
    return table, NGramProposer(table)


def drafts(table, proposer, length):
    rows = table.running_rows
    return proposer.propose(rows, np.full(len(rows), length))


def random_text(length, seed=0):
    return random.Random(seed).choices(range(50_000), k=length)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=90), st.integers(1, 90))
def test_a_guess_is_what_followed_the_last_tokens_somewhere_before(text, prompt_tokens):
    table, proposer = new_proposer()
    sequence = seat(table, text[:prompt_tokens], len(text))
    for token in text[prompt_tokens:]:
        append(table, sequence, [token])
        if guess := drafts(table, proposer, 1)[0]:
            assert (token, *guess) in itertools.pairwise(sequence.tokens)


def test_a_quote_is_followed_and_found_again_after_an_edit():
    table, proposer = new_proposer()
    text = random_text(100_000)
    sequence = seat(table, [*text, 1, *text[700:704]])
    assert drafts(table, proposer, 5) == [text[704:709]]
    append(table, sequence, [*text[704:709], 2])
    assert drafts(table, proposer, 5) == [[]]
    assert not proposer.chances(table.running_rows, 5).any()
    append(table, sequence, text[710:714])
    assert drafts(table, proposer, 2) == [text[714:716]]


def test_each_row_of_a_batch_quotes_only_its_own_text():
    table, proposer = new_proposer(rows=3)
    seat(table, [1, 2, 3, 4, 1, 2])
    gone = seat(table, [1, 2, 5, 6, 1, 2])
    seat(table, [9, 1, 2])
    assert drafts(table, proposer, 2) == [[3, 4], [5, 6], []]
    table.remove(gone)
    seat(table, [8, 8, 7, 7, 9, 1, 2])
    assert drafts(table, proposer, 2) == [[3, 4], [], []]


def test_a_long_answer_can_quote_its_prompt_and_itself():
    table, proposer = new_proposer()
    text = random_text(9000)
    sequence = seat(table, text[:20])
    for start in range(20, len(text), 20):
        append(table, sequence, text[start : start + 20])
        drafts(table, proposer, 1)
    for start in (3, 8000):
        append(table, sequence, text[start : start + 8])
        assert drafts(table, proposer, 3) == [text[start + 8 : start + 11]]


def test_a_step_indexes_only_so_many_new_prompts_and_the_others_come_next():
    table, proposer = new_proposer(rows=2)
    text = random_text(40_000)
    for _ in range(2):
        seat(table, text + text[-50:-40])
    assert drafts(table, proposer, 1) == [[text[-40]], []]
    assert drafts(table, proposer, 1) == [[text[-40]]] * 2


def test_chances_follow_how_often_guesses_were_right():
    def chance_after(text):
        table, proposer = new_proposer()
        sequence = seat(table, text[:1])
        for token in [*text[1:], 100, 101, 102, 103, 100, 101]:
            append(table, sequence, [token])
            chances = proposer.chances(table.running_rows, 1)
        return chances[0, 0]

    pairs_that_mislead = random.Random(0).choices(range(20), k=900)
    phrases = [token for n in range(100) for token in [200 + n, 400 + n, 600 + n] * 2]
    assert 0 < chance_after(pairs_that_mislead) < 0.15
    assert chance_after(phrases) > 0.85
