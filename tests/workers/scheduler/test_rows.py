"""The row table, and the one answer to whether a sequence is prefilling."""

import sys

import pytest

from tests.workers.scheduler.driver import Driver


@pytest.mark.parametrize(
    ("prompt", "options", "is_prefilling"),
    [
        (1, {}, True),
        (3, {"answer": [5]}, False),  # It is only a block behind.
        (4, {"answer": [5]}, True),
    ],
)
def test_an_answer_prefills_only_if_it_is_over_a_block_behind(prompt, options, is_prefilling):
    driver = Driver()
    assert driver.table.is_prefilling(driver.submit(prompt, **options)) is is_prefilling


def test_a_prompt_stops_prefilling_with_its_last_chunk_unless_it_is_for_a_peer():
    driver = Driver()
    outbound = driver.submit(4, outbound="a transfer")
    local = driver.submit(14)
    driver.launch()
    assert driver.table.prefills() == [outbound, local]
    driver.launch()
    assert driver.table.prefills() == [outbound]


def test_the_table_counts_the_tokens_of_those_that_run():
    driver = Driver()
    first, second = driver.streams(2, prompt=5)
    driver.step()
    assert driver.table.known_tokens == len(first.tokens) + len(second.tokens) == 14
    driver.scheduler.requests.end(first)
    assert driver.table.known_tokens == 7


def test_a_step_between_block_edges_makes_as_many_calls_for_any_number_of_streams():
    def calls(streams):
        driver = Driver(
            64 * streams, max_batch_size=streams, max_num_tokens=256, tokens_per_block=64
        )
        driver.streams(streams)
        for _ in range(4):
            driver.step()
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            driver.step()
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(4) == calls(200)
