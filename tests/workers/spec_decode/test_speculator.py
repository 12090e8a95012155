"""Drafts in a real scheduler. Every step takes the same time here, so drafts are free."""

import itertools

import pytest

from tests.workers.scheduler.driver import Driver
from workers.settings import DecodingType, Speculation

LOOP = list(range(10, 20))  # The streams that draft repeat these tokens for ever.


def run(streams, looping, steps=40, cancels_at=None, **settings):
    """The first `looping` streams are predictable. Returns the streams, and each step's facts.

    All but the first two streams are cancelled just before the step numbered `cancels_at` settles.
    """
    speculation = Speculation(DecodingType.NGRAM, 4)
    driver = Driver(
        8192, max_batch_size=streams, max_num_tokens=1024, speculation=speculation, **settings
    )
    sequences = [driver.submit(LOOP * 5 if n < looping else 50, 400) for n in range(streams)]
    novel = itertools.count(1000)
    in_flight = driver.scheduler.requests.in_flight
    launched = []
    for number in range(steps):
        while len(in_flight) < 2 and (step := driver.launch()):
            launched.append((step, len(in_flight) == 2))
        if number == cancels_at:
            for sequence in sequences[2:]:
                driver.scheduler.requests.end(sequence)
        step = in_flight[0]
        draws = []
        for span in step.sample.spans:
            is_looping = sequences.index(step.sequences[span]) < looping
            for depth in range(1 + len(step.forward.drafts.get(span, ()))):
                place = len(step.sequences[span].tokens) + depth
                draws.append(LOOP[place % len(LOOP)] if is_looping else next(novel))
        if len(in_flight) == 2:
            check_pending_tokens(step, in_flight[1], draws, driver)
        else:
            driver.settle(draws)
    for sequence in sequences[:looping]:
        assert sequence.tokens == (LOOP * 50)[: len(sequence.tokens)]
    return sequences, launched[10:]


def check_pending_tokens(step, ahead, draws, driver):
    """Settle `step`. What the step `ahead` took from its draws must be the right sequence's."""
    driver.settle(draws)
    ends = itertools.accumulate(ahead.forward.counts)
    for sequence, end in zip(ahead.sequences, ends, strict=True):
        if (token := ahead.forward.tokens[end - 1]) < 0 and not sequence.is_finished:
            assert draws[-1 - token] == sequence.tokens[-1]


@pytest.mark.parametrize(("streams", "looping"), [(2, 1), (8, 1), (8, 2)])
def test_a_few_drafting_streams_leave_the_others_their_overlap(streams, looping):
    sequences, launched = run(streams, looping, device="cuda")
    assert sum(bool(step.forward.drafts) for step, _ in launched) > 10
    assert all(overlaps for _, overlaps in launched)
    assert all(sequences[-1] in step.sequences for step, _ in launched)
    assert sequences[0].generated > 2 * sequences[-1].generated


@pytest.mark.parametrize("step", [20, 21])  # The drafting stream is in every other step.
def test_streams_that_are_cancelled_while_they_run_ahead_of_a_draft_disturb_no_other(step):
    sequences, _ = run(8, looping=1, cancels_at=step, device="cuda")
    assert sequences[1].generated == 40


@pytest.mark.parametrize(
    ("streams", "looping", "device"), [(1, 1, "cuda"), (8, 6, "cuda"), (8, 1, "cpu")]
)
def test_drafts_come_every_step_where_overlap_is_worth_less(streams, looping, device):
    _, launched = run(streams, looping, device=device)
    assert all(0 in step.forward.drafts and not overlaps for step, overlaps in launched)


def test_a_large_batch_that_had_nothing_to_draft_drafts_once_its_streams_repeat():
    speculation = Speculation(DecodingType.NGRAM, 4)
    driver = Driver(1 << 16, max_batch_size=256, max_num_tokens=1024, speculation=speculation)
    driver.streams(256, max_tokens=200)
    for step in range(40):
        driver.step([1000 + step] * 256)
    assert driver.scheduler.draft_counts == (0, 0)
    for _ in range(40):
        driver.step()
    assert driver.scheduler.draft_counts[1] > 256


def test_a_batch_with_nothing_to_draft_overlaps_every_step():
    _, launched = run(4, looping=0, device="cuda")
    assert all(overlaps and not step.forward.drafts for step, overlaps in launched)
