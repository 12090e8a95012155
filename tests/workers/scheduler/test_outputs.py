"""What becomes of a step's draws."""

from tests.workers.scheduler.driver import DRAWN, Driver
from workers.protocol import NO_TOKEN, Finish, Token, TokenRules


def test_streams_tokens_are_sorted_by_router():
    driver = Driver()
    first, second, third = (driver.submit(1, router=name) for name in "aba")
    driver.step()
    driver.launch()
    output = driver.settle([1, 2, 3])
    assert output.tokens == []
    assert {router: list(some.each()) for router, some in output.midway.items()} == {
        "a": [Token(first.request.id, 0, 1, 1), Token(third.request.id, 0, 1, 3)],
        "b": [Token(second.request.id, 0, 1, 2)],
    }
    assert second.tokens[1:] == [DRAWN, 2]


def test_each_stream_ends_for_its_own_reason_and_the_others_go_on():
    driver = Driver()
    driver.submit(1, rules=TokenRules(stop_tokens=frozenset([9])))
    driver.submit(1, max_tokens=2)
    driver.submit(1)
    survivor = driver.submit(1)
    driver.step()
    driver.launch()
    output = driver.settle([9, 9, NO_TOKEN, 9])
    assert [each.finish for each in output.tokens] == [
        Finish.STOP,
        Finish.LENGTH,
        Finish.NOT_FINITE,
    ]
    assert driver.scheduler.running == [survivor]
    assert driver.blocks_in_use == 1


def test_the_next_step_takes_draws_that_the_host_has_not_seen_but_none_past_the_end():
    driver = Driver()
    driver.submit(1, max_tokens=2)
    goes_on = driver.submit(1)
    driver.step()
    driver.launch()
    ahead = driver.launch()
    assert ahead.sequences == [goes_on]
    assert ahead.forward.tokens.tolist() == [-2]
    driver.settle([3, 4])
    assert ahead.sample.last_tokens.tolist() == [4]


def test_a_cancelled_streams_draw_does_not_go_to_the_next_sequence_in_its_row():
    driver = Driver(max_batch_size=1)
    (cancelled,) = driver.streams(1)
    driver.launch()
    driver.scheduler.requests.end(cancelled)
    successor = driver.submit(1, answer=[5])
    driver.launch()
    output = driver.settle([9])
    assert not output.tokens and not output.midway
    assert successor.tokens[1:] == [5]


def test_an_ended_sequence_keeps_its_blocks_until_its_last_step_has_settled():
    driver = Driver()
    (stream,) = driver.streams(1)
    driver.launch()
    driver.launch()
    driver.scheduler.requests.end(stream)
    driver.settle()
    assert driver.blocks_in_use == 1
    driver.settle()
    assert driver.blocks_in_use == 0


def test_samples_fork_at_their_first_tokens():
    driver = Driver()
    driver.submit(5, samples=(0, 1, 2))
    driver.step([1, 2, 3])
    step = driver.launch()
    assert step.forward.tokens.tolist() == [1, 2, 3]
    assert step.sample.samples.tolist() == [0, 1, 2]
    assert driver.blocks_in_use == 1 + 3


def test_the_blocks_that_a_stream_has_filled_are_found_by_a_later_prompt():
    driver = Driver()
    (stream,) = driver.streams(1)
    for _ in range(8):
        driver.step()
    follower = driver.submit(stream.tokens.copy())
    driver.step()
    assert follower.cached_tokens == 8
