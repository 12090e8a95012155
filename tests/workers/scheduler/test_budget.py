"""How a step's tokens are divided."""

import pytest

from tests.workers.scheduler.driver import Driver


def test_prompts_alone_share_all_of_a_step_in_order():
    driver = Driver()
    first = driver.submit(10)
    second = driver.submit(10)
    assert driver.step() == {first: 10, second: 6}


def test_every_stream_gets_a_token_beside_a_long_prompt():
    driver = Driver()
    streams = driver.streams(3)
    prompt = driver.submit(100)
    assert driver.step() == dict.fromkeys(streams, 1) | {prompt: 13}


def test_an_answer_that_is_a_little_behind_catches_up_before_any_prompt():
    driver = Driver(max_num_tokens=6)
    prompt = driver.submit(100, due_us=0)
    answer = driver.submit(3, answer=[5], due_us=1)
    assert driver.step() == {prompt: 2, answer: 4}


def test_a_pipeline_has_a_micro_batch_for_each_stage():
    driver = Driver(pipeline_parallel=2)
    streams = driver.streams(4, prompt=2)
    assert driver.launch().sequences == streams[:2]
    assert driver.launch().sequences == streams[2:]
    assert driver.launch() is None


@pytest.mark.parametrize(("is_light", "step_tokens"), [(False, 16), (True, 2)])
def test_steps_stay_short_only_after_a_light_tenants_prompt(is_light, step_tokens):
    driver = Driver()
    driver.submit(40, due_us=10**9)
    driver.scheduler.requests.end(driver.submit(1, due_us=0, is_light=is_light))
    assert sum(driver.step().values()) == step_tokens
