"""The cost model finds a step's parts, and paces prefill to the ITL goal."""

import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workers.pacing import DEFAULT_GOAL, Pacing
from workers.scheduler.cost import CostModel
from workers.step_cost import StepCost
from workers.steps import Forward

GPU = StepCost(5e-3, 25e-6, 44e-9, 1e-9)
CPU = StepCost(10e-3, 400e-6, 1e-6, 2e-7)
STREAMS, CONTEXT = 8, 500


def took_s(cost, chunk=0, position=0):
    return cost.step_s(
        STREAMS + chunk, STREAMS * CONTEXT + position, chunk * (position + chunk / 2)
    )


def step(chunk=0, position=0):
    starts, counts = [CONTEXT] * STREAMS + [position] * bool(chunk), [1] * STREAMS
    counts += [chunk] * bool(chunk)
    return Forward.of(list(range(len(starts))), starts, counts, [0] * sum(counts))


def prefill(model, cost, tokens, noise=0.0):
    """The chunks in which a prompt is prefilled beside the streams, and each step's time."""
    chance, position, chunks = random.Random(0), 0, []
    for _ in range(8):
        model.observe(step(), took_s(cost))
    while position < tokens:
        chunk = model.prefill_tokens(STREAMS, STREAMS * CONTEXT, position)
        chunks.append((chunk, took_s(cost, chunk, position)))
        model.observe(step(chunk, position), chunks[-1][1] * chance.uniform(1 - noise, 1 + noise))
        position += chunk
    return chunks


@pytest.mark.slow
@given(st.sampled_from([GPU, CPU]), st.sampled_from([None, 0.04, 0.1]), st.floats(0, 0.1))
@example(CPU, None, 0.015)  # The first prompt's chunks all took one time, whatever their size.
@example(CPU, None, 0.0625)
def test_steps_with_prefill_come_near_the_goal(cost, goal_s, noise):
    model = CostModel(goal_s)
    prefill(model, cost, 8192, noise)
    goal_s = goal_s or DEFAULT_GOAL * took_s(cost)
    for _, step_s in prefill(model, cost, 2048, noise):
        assert step_s == pytest.approx(goal_s, rel=0.3)


def test_a_goal_that_decoding_alone_misses_does_not_starve_a_prompt():
    assert len(prefill(CostModel(1e-3), GPU, 4096)) < 120


def test_a_goal_that_decoding_nearly_fills_is_kept():
    goal_s = took_s(GPU) / 0.9
    model = CostModel(goal_s)
    prefill(model, GPU, 1024)
    assert max(step_s for _, step_s in prefill(model, GPU, 1024)) < 1.02 * goal_s


def test_a_goal_is_kept_where_any_prefill_makes_a_step_read_all_experts():
    experts = StepCost(4e-3, 15e-6, 40e-9, 1e-9, mixed_s=9e-3)
    model = CostModel(0.016)
    for _ in range(3):  # An idle worker's whole chunks
        model.observe(
            Forward.of([0], [0], [4096], [0] * 4096), experts.step_s(4096, 0, 4096**2 / 2)
        )
    prefill(model, experts, 2048)
    for _, step_s in prefill(model, experts, 8192):
        assert step_s == pytest.approx(0.016, rel=0.03)


@pytest.mark.parametrize("goal_s", [0.0105, 0.012, 0.014, 0.016, 0.03])
def test_a_goal_that_leaves_no_time_to_read_all_experts_is_kept_from_the_first_chunk(goal_s):
    experts = StepCost(4e-3, 6e-6, 40e-9, 1e-9, experts_s=11e-3, chosen_share=1 / 16)
    model = CostModel(goal_s, chosen_share=experts.chosen_share)
    for streams, length in [(1, 9000), (2, 100), (4, 3000), (8, CONTEXT), (32, 200)] * 2:
        ones = [1] * streams
        decode = Forward.of(list(range(streams)), [length] * streams, ones, ones)
        model.observe(decode, experts.step_s(streams, streams * length))
    steps_s = [step_s for _, step_s in prefill(model, experts, 4096)]
    assert 0.95 * goal_s < max(steps_s) < 1.02 * goal_s


def test_routers_foresee_no_chunk_shorter_than_a_worker_runs():
    pacing = Pacing(4.7e-3, 5e-3, 0, unread_experts_s=10e-3, chosen_share=1 / 16, token_s=6e-6)
    assert pacing.chunk_s == 2 * pacing.token_s


def test_a_batch_that_was_never_timed_is_foreseen_to_read_only_the_experts_that_are_left():
    experts = StepCost(4e-3, 6e-6, experts_s=11e-3, chosen_share=1 / 16)
    model = CostModel(None, chosen_share=experts.chosen_share)
    for streams in [1, 2, 4, 8, 16] * 2:
        ones = [1] * streams
        decode = Forward.of(list(range(streams)), [0] * streams, ones, ones)
        model.observe(decode, experts.step_s(streams))
    assert model.cost.step_s(100) == pytest.approx(experts.step_s(100), rel=0.1)


def test_a_goal_is_kept_after_many_small_chunks_that_were_nearly_free():
    """On a GPU, the first tokens' products hide behind the reading of the weights."""

    def curved_s(chunk, position=0):
        products_s = (0.01**2.5 + (chunk * 40e-6) ** 2.5) ** 0.4
        return 0.002 + products_s + chunk * (position + chunk / 2) * 2e-10

    def longest_step_of_a_long_prompt_s():
        for chunk in ([500] + [0] * 30) * 8:
            model.observe(step(chunk), curved_s(chunk))
        position = 0
        steps_s = []
        while position < 8000:
            chunk = model.prefill_tokens(STREAMS, STREAMS * CONTEXT, position)
            steps_s.append(curved_s(chunk, position))
            model.observe(step(chunk, position), steps_s[-1])
            position += chunk
        return max(steps_s)

    model = CostModel(0.045)
    longest_step_of_a_long_prompt_s()  # No step of that size has been timed before this one.
    assert longest_step_of_a_long_prompt_s() < 0.045


def test_a_pipelines_steps_share_the_goal():
    model = CostModel(0.04, stages=4)
    prefill(model, GPU, 2048)
    assert 4 * prefill(model, GPU, 1)[0][1] == pytest.approx(model.itl_goal_s, rel=0.02) == 0.04


def test_a_chunk_pays_for_attending_to_itself_and_to_its_prefix():
    model, cost = CostModel(1.0), StepCost(10e-3, 10e-6, 0, 2e-7)
    assert max(step_s for _, step_s in prefill(model, cost, 20_000)) < 1.1
    assert prefill(model, cost, 1)[0][1] < 1.1


@pytest.mark.parametrize("odd_s", [0.0, 1e-6, 30.0])
def test_a_step_that_was_timed_wrongly_changes_chunks_little(odd_s):
    model = CostModel(None)
    prefill(model, GPU, 8192)
    usual = model.prefill_tokens(STREAMS, STREAMS * CONTEXT, 0)
    model.observe(step(usual), odd_s)
    assert usual / 2 < model.prefill_tokens(STREAMS, STREAMS * CONTEXT, 0) < 2 * usual


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 999), st.floats(1e-3, 1)), min_size=1))
@example([(1, 50, 0.1), (2, 50, 0.1), (2, 20, 0.1), (4, 10, 0.02)])
def test_no_fit_makes_a_step_free(steps):
    """Others divide by a step's time, and noise may give all of it to the context."""
    model = CostModel(None)
    for streams, context, seconds in steps:
        ones = [1] * streams
        model.observe(Forward.of(list(range(streams)), [context] * streams, ones, ones), seconds)
        assert model.cost.step_s(1) > 0
