"""A step takes 10 ms here, and a prompt token 1 ms."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from router.dispatch.cache_misses import CacheMisses
from router.dispatch.dispatcher import Job
from router.dispatch.forecast import Forecast
from router.dispatch.reasons import Reason
from tests.router.test_dispatcher import cluster, report, submit
from tests.simulator import model
from workers.protocol import (
    PING_S,
    Cancel,
    Role,
    Sampling,
    Standing,
    Status,
    Submit,
    Token,
    block_key,
    root_key,
    snapshot_key,
)
from workers.step_cost import StepCost

COST = StepCost(fixed_s=0.01, token_s=0.001)


def timed(cost, **fields):
    costs = {"decode_step_s": cost.step_s(1), "prefill_token_s": cost.token_s}
    return Status(step_cost=cost, **{"free_tokens": 1000} | costs | fields)


def measured(count=1, cost=COST, itl_goal_s=None, **settings):
    settings = {"is_on_cluster": True} | settings
    dispatcher = cluster(count, max_local_prefill_tokens=None, **settings)
    for worker in dispatcher.registry.workers.values():
        worker.status = timed(cost)
        configure(worker, itl_goal_s=itl_goal_s)
    return dispatcher, dispatcher.registry.workers


def reason(dispatcher, length, answer=9):
    job = Job([1] * length, Sampling(answer), 1, id)
    dispatcher.submit(job, [0])
    return job.path.legs[0].reason


def route(post):
    return post.message.prefiller and post.message.prefiller.address, post.peer.address


def begin(dispatcher, length=5, answer=9):
    *_, post = dispatcher.submit(Job([1] * length, Sampling(answer), 1, id), [0])
    report(dispatcher, Token(post.message.request.id, 0, 0, 7), by=post.peer.incarnation)
    return route(post)


def cache(worker, blocks):
    key = root_key(worker.info.fingerprint, b"")
    for _ in range(blocks):
        worker.cached.add(key := block_key(key, [1] * 8))
    return key


def change_fingerprint(worker, **fields):
    worker.info = replace(worker.info, fingerprint=replace(worker.info.fingerprint, **fields))


def configure(worker, **settings):
    worker.info = replace(
        worker.info, settings=dataclasses.replace(worker.info.settings, **settings)
    )


def test_a_short_prompt_is_prefilled_where_it_decodes_and_a_long_one_is_split():
    dispatcher, _ = measured()
    assert begin(dispatcher, 5) == (None, "generation-0")
    assert begin(dispatcher, 500) == ("context-0", "generation-0")


def test_what_is_long_follows_the_measured_costs():
    dispatcher, workers = measured(cost=StepCost(0.01, 0.00001))
    for worker in workers.values():
        configure(worker, max_num_tokens=256)
    begin(dispatcher)
    assert reason(dispatcher, 500) is Reason.SHORT_PROMPT


def test_images_to_encode_only_add_to_the_forecast_of_a_prompt():
    """They count as further tokens to prefill, which may be many more than the prompt has."""
    _, workers = measured(cost=StepCost(0.01, 0.001, pair_s=1e-6))
    forecast = Forecast.of(workers["context-0"], workers["generation-0"], usual_length=300)
    assert forecast.prefill_s(5300, 300) == pytest.approx(forecast.prefill_s(300, 300) + 5)


def test_the_first_request_is_split_so_that_both_jobs_are_timed():
    assert reason(cluster(1, max_local_prefill_tokens=None), 5) is Reason.SPLIT


def test_a_tight_itl_goal_does_not_stop_splitting():
    dispatcher, workers = measured(cost=StepCost(0.01, 0.0001), itl_goal_s=0.011)
    assert [begin(dispatcher, 500) for _ in range(4)] == [("context-0", "generation-0")] * 4
    # The generation worker would take 100 times as long over it as a context worker does.
    workers["context-0"].prefill_tokens = 3000
    assert reason(dispatcher, 500, 200) is Reason.SPLIT


def test_no_prompt_goes_where_reading_all_the_experts_would_leave_it_no_time():
    """The context worker's prompts were all alike, so its fit has no part for the experts."""
    dispatcher, workers = measured(cost=StepCost(token_s=0.0001), itl_goal_s=0.03)
    begin(dispatcher, 500)
    decoding = StepCost(fixed_s=0.005, experts_s=0.025, chosen_share=0.05)
    workers["generation-0"].status = timed(decoding, prefill_token_s=0)
    workers["context-0"].prefill_tokens = 3000
    assert reason(dispatcher, 500, 200) is Reason.SPLIT


@pytest.mark.parametrize("itl_goal_s", [None, 0.03, 1e-6, 1e6])
@pytest.mark.parametrize("ttft_goal_s", [None, 2, 1e-6, 1e6])
def test_whatever_the_goals_a_far_backlog_is_shared(ttft_goal_s, itl_goal_s):
    dispatcher, workers = measured(itl_goal_s=itl_goal_s, ttft_goal_s=ttft_goal_s)
    begin(dispatcher)
    workers["context-0"].prefill_tokens = 100_000
    assert begin(dispatcher, 500) == (None, "generation-0")


@pytest.mark.parametrize(("ttft_goal_s", "expected"), [(None, "split"), (1.2, "context_busy")])
def test_streams_are_slowed_sooner_to_keep_a_ttft_goal(ttft_goal_s, expected):
    dispatcher, workers = measured(ttft_goal_s=ttft_goal_s)
    workers["generation-0"].streams = 2
    workers["context-0"].prefill_tokens = 700
    assert reason(dispatcher, 300, 100) == expected


def test_prompts_that_need_no_decode_are_shared_though_no_decode_is_ever_timed():
    dispatcher, workers = measured(itl_goal_s=0.011)
    workers["context-0"].status = timed(COST, decode_step_s=0)
    workers["generation-0"].status = Status()
    for _ in range(10):
        reason(dispatcher, 500, answer=1)
    assert [worker.prefill_tokens for worker in workers.values()] == [2500, 2500]


@pytest.mark.parametrize(("is_on_cluster", "split"), [(True, 2), (False, 4)])
def test_an_idle_generation_worker_takes_prompts_only_if_its_cores_are_not_lent(
    is_on_cluster, split
):
    dispatcher, _ = measured(is_on_cluster=is_on_cluster)
    reasons = [reason(dispatcher, 900) for _ in range(4)]
    assert reasons.count(Reason.SPLIT) == split


def burst_s(dispatcher, length=50, answer=51):
    *_, post = dispatcher.submit(Job([1] * length, Sampling(answer), 1, id), [0])
    return post.message.burst_s


def test_a_burst_is_prefilled_together_for_up_to_twice_as_long_as_an_answer_takes():
    dispatcher, _ = measured(is_on_cluster=False)
    waits_s = [burst_s(dispatcher, 200) for _ in range(6)]
    assert waits_s == pytest.approx([1.1] * 5 + [0])


def test_a_burst_waits_for_at_most_half_of_the_ttft_goal():
    dispatcher, _ = measured(is_on_cluster=False, ttft_goal_s=1)
    assert [burst_s(dispatcher, 200) for _ in range(3)] == [0.5, 0.5, 0]


def test_no_stream_waits_for_a_prompt_that_is_long_beside_its_answer():
    dispatcher, _ = measured(is_on_cluster=False)
    assert burst_s(dispatcher, 200) and not burst_s(dispatcher, 300)


def test_there_is_no_burst_unless_the_generation_worker_has_lent_its_cores():
    assert not burst_s(measured()[0], 200)
    dispatcher, _ = measured(is_on_cluster=False)
    begin(dispatcher)
    assert not burst_s(dispatcher, 200)


def test_a_stream_that_goes_on_after_a_pause_is_in_no_burst():
    dispatcher, _ = measured(is_on_cluster=False)
    job = Job([1] * 200, Sampling(51), 1, id)
    job.outputs[0].append(7)
    (post,) = dispatcher.submit(job, [0])
    assert post.message.prefiller and not post.message.burst_s


def test_a_worker_whose_samples_all_wait_for_a_prefill_lends_its_cores():
    dispatcher = cluster(1)
    post, _ = submit(dispatcher, n=3)
    generation = dispatcher.registry.workers["generation-0"]
    assert not generation.is_busy
    report(dispatcher, Token(post.message.request.id, 0, 0, 7))
    assert generation.is_busy


def test_a_prompt_that_needs_no_decode_still_counts_the_streams_that_would_pace_it():
    dispatcher, workers = measured(itl_goal_s=0.02)
    for _ in range(8):
        begin(dispatcher, answer=200)
    workers["context-0"].prefill_tokens = 500
    assert reason(dispatcher, 500, answer=1) is Reason.SPLIT


def test_a_context_worker_takes_no_more_samples_than_it_has_slots_for():
    dispatcher, workers = measured()
    configure(workers["context-0"], max_batch_size=8)
    workers["generation-0"].streams = 40
    assert [route(submit(dispatcher, n=n)[0])[1] for n in (8, 7)] == ["generation-0", "context-0"]


def test_answers_that_the_router_ends_teach_their_length_too():
    dispatcher, _ = measured()
    for _ in range(200):
        job = Job([1] * 5, Sampling(500), 1, id)
        *_, post = dispatcher.submit(job, [0])
        report(dispatcher, Token(post.message.request.id, 0, 0, 7), by=post.peer.incarnation)
        dispatcher.cancel(job, [0])
    assert dispatcher._policy._usual.answer < 2


def test_with_an_itl_goal_a_context_worker_decodes_only_what_the_others_cannot():
    dispatcher, workers = measured(itl_goal_s=0.03)
    decoders = [begin(dispatcher, 20, 200)[1] for _ in range(30)]
    assert set(decoders[:15]) == {"generation-0"}
    assert 0.01 + 0.001 * workers["generation-0"].streams <= 0.032


@pytest.mark.parametrize(("length", "decodes"), [(20, True), (790, False)])
def test_a_context_worker_decodes_only_if_the_prompts_would_still_be_served(length, decodes):
    dispatcher, workers = measured(itl_goal_s=0.04)
    for _ in range(40):
        begin(dispatcher, length, 200)
    assert bool(workers["context-0"].streams) == decodes


def test_a_nearly_full_generation_worker_does_not_stall_the_prompts_of_a_context_worker():
    dispatcher, workers = measured(itl_goal_s=0.04)
    configure(workers["generation-0"], max_batch_size=41)
    for _ in range(40):
        begin(dispatcher, 790, 200)
    assert not workers["context-0"].streams


def test_a_context_worker_takes_no_stream_when_only_its_backlog_fills_the_other():
    dispatcher, workers = measured(itl_goal_s=0.04)
    configure(workers["generation-0"], max_batch_size=20)
    for _ in range(15):
        begin(dispatcher, 790, 200)
    reasons = {reason(dispatcher, 790, 200) for _ in range(20)}
    assert workers["generation-0"].free_batch_slots <= 0
    assert Reason.GENERATION_BUSY not in reasons


def test_a_prompt_is_split_if_the_streams_to_come_would_leave_it_no_time():
    dispatcher, workers = measured(cost=StepCost(0.01, 0.001), itl_goal_s=0.04)
    for _ in range(8):
        begin(dispatcher, 30, 900)
    workers["context-0"].prefill_tokens = 500
    assert reason(dispatcher, 500, 200) is Reason.SPLIT


@pytest.mark.parametrize(("itl_goal_s", "is_taken_over"), [(0.04, True), (None, False)])
def test_a_prompt_that_pacing_starves_is_split_after_all(itl_goal_s, is_taken_over):
    dispatcher, workers = measured(itl_goal_s=itl_goal_s)
    workers["context-0"].prefill_tokens = 100_000
    post, received = submit(dispatcher, 500)
    assert route(post) == (None, "generation-0")
    workers["context-0"].prefill_tokens = 0
    assert not dispatcher.tick()
    posts = [post for _ in range(round(10 / PING_S)) for post in dispatcher.tick()]
    assert [type(post.message) for post in posts] == [Cancel, Submit] * is_taken_over
    if is_taken_over:
        assert route(posts[1]) == ("context-0", "generation-0")
        assert workers["generation-0"].prefill_tokens == 0
        report(dispatcher, Token(posts[1].message.request.id, 0, 0, 7))
        assert [token.token for token in received] == [7]


@pytest.mark.parametrize("lacking", ["batch slots", "blocks"])
def test_a_context_worker_decodes_when_the_others_have_no_room(lacking):
    cost = StepCost(0.01, 0.00001)
    dispatcher, workers = measured(cost=cost, itl_goal_s=0.1)
    decoder = workers["generation-0"]
    decoder.streams = 8
    assert reason(dispatcher, 500, 200) is not Reason.GENERATION_BUSY
    if lacking == "blocks":
        full = {"running": 9, "running_tokens": 4500, "blocks_total": 600, "blocks_in_use": 590}
        decoder.status = timed(cost, **full)
    else:
        configure(decoder, max_batch_size=9)
    assert reason(dispatcher, 500, 200) is Reason.GENERATION_BUSY


SECONDS = st.sampled_from([0, 1e-9, 1e-4, 0.01, 100])
COSTS = st.builds(StepCost, SECONDS, SECONDS.filter(bool), SECONDS, SECONDS, SECONDS)
GOALS = st.none() | SECONDS.filter(bool)
SIZES = st.lists(st.tuples(st.integers(1, 499), st.integers(1, 499)), max_size=8)


@given(COSTS, COSTS, GOALS, GOALS, st.sampled_from([1, 2, 256]), SIZES)
def test_any_costs_and_goals_give_every_request_a_worker(one, other, ttft_s, itl_s, chunk, sizes):
    dispatcher, workers = measured(cost=one, itl_goal_s=itl_s, ttft_goal_s=ttft_s)
    workers["context-0"].status = timed(
        other, running=1, running_tokens=9, blocks_in_use=1, blocks_total=1
    )
    configure(workers["generation-0"], max_num_tokens=chunk)
    for length, answer in sizes:
        begin(dispatcher, length, answer)
    assert sum(worker.streams for worker in workers.values()) == len(sizes)


def wait(dispatcher, seconds):
    for _ in range(int(seconds / PING_S)):
        dispatcher.tick(changes_roles=False)


def flood(dispatcher):
    """Leaves 5 streams on each of two workers."""
    for _ in range(10):
        job = Job([1] * 5, Sampling(9), 1, id)
        (post,) = dispatcher.submit(job, [0])
        report(dispatcher, Token(post.message.request.id, 0, 0, 7), by=post.peer.incarnation)
    assert [worker.streams for worker in dispatcher.registry.workers.values()] == [5, 5]


def ask_as_light_tenant(dispatcher):
    job = Job([1] * 5, Sampling(9), 1, id, standing=Standing(is_light=True))
    return dispatcher.submit(job, [0])


def test_a_light_tenants_prompt_gets_a_context_worker_without_streams():
    dispatcher, workers = measured()
    flood(dispatcher)
    posts = ask_as_light_tenant(dispatcher)
    assert route(posts[-1]) == ("context-0", "generation-0") and not workers["context-0"].streams
    assert {begin(dispatcher)[1] for _ in range(8)} == {"generation-0"}
    wait(dispatcher, 60)
    assert begin(dispatcher)[1] == "context-0"


def test_a_cached_prompt_is_not_split():
    dispatcher, workers = measured()
    begin(dispatcher)
    cache(workers["generation-0"], 62)
    assert begin(dispatcher, 500) == (None, "generation-0")


def test_each_version_of_the_weights_has_its_own_cached_blocks():
    old, new = cluster().registry.ready(Role.GENERATION)
    change_fingerprint(new, weights="v2")
    cache(old, 5)
    cache(new, 3)
    new.cached |= old.cached
    misses = CacheMisses([1] * 50, b"")
    assert [misses.to_compute(old), misses.to_compute(new)] == [10, 26]


def test_a_hybrid_has_cached_only_what_ends_in_a_snapshot():
    dispatcher, workers = measured()
    decoder = workers["generation-0"]
    for worker in workers.values():
        change_fingerprint(worker, state=(model.group([0], 8, recurrent=True),))
    last = cache(decoder, 62)
    assert begin(dispatcher, 500) == ("context-0", "generation-0")
    decoder.cached.add(snapshot_key(last))
    assert begin(dispatcher, 500) == (None, "generation-0")


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_idle_prefiller_that_seems_slow_still_gets_a_prompt_that_would_slow_streams(ranks):
    dispatcher, workers = measured(itl_goal_s=0.015)
    configure(workers["generation-0"], tensor_parallel=ranks)
    workers["context-0"].status = timed(StepCost(0.01, 0.1))
    begin(dispatcher)
    assert begin(dispatcher, 500) == ("context-0", "generation-0")


@pytest.mark.parametrize(
    ("peer_token_s", "expected"), [(1e-3, [1, 1, 1, 1, 0, 1]), (1e-5, [1, 0, 1, 0, 1, 1])]
)
def test_pairing_weighs_a_cached_prefix_against_load(peer_token_s, expected):
    dispatcher = cluster()
    workers = dispatcher.registry.workers
    cache(workers["context-1"], 50)
    workers["context-0"].status = Status(prefill_token_s=1e-3, peer_token_s=peer_token_s)
    prefillers = [route(submit(dispatcher, 500)[0])[0] for _ in range(6)]
    assert prefillers == [f"context-{number}" for number in expected]


def test_pairing_counts_a_long_stream_as_several_short_ones():
    cost = StepCost(fixed_s=0.01, token_s=0.001, context_s=0.00001)
    dispatcher = cluster(2, max_local_prefill_tokens=0)
    workers = dispatcher.registry.workers
    for worker in workers.values():
        worker.status = timed(cost)
    _, with_the_long_one = begin(dispatcher, 900, 50)
    for _ in range(6):
        begin(dispatcher, 10, 50)
    assert workers[with_the_long_one].streams == 1


def test_an_idle_context_worker_decodes_until_a_long_prompt_comes():
    dispatcher, workers = measured()
    decoders = [begin(dispatcher)[1] for _ in range(6)]
    assert decoders == ["generation-0"] * 4 + ["context-0"] * 2
    posts = dispatcher.submit(Job([1] * 900, Sampling(9), 1, print), [0])
    assert route(posts[-1]) == ("context-0", "generation-0")
    assert [type(post.message) for post in posts] == [Cancel, Submit] * 2 + [Submit]
    assert {route(post) for post in posts[1::2]} == {("context-0", "generation-0")}
    assert workers["context-0"].streams == 0
    assert route(submit(dispatcher)[0]) == (None, "generation-0")


@pytest.mark.parametrize(
    ("settings", "most"), [({"max_batch_size": 3}, 2), ({"block_reuse": False}, 0)]
)
def test_a_context_worker_takes_only_streams_that_it_has_slots_for_and_can_migrate(settings, most):
    dispatcher, workers = measured()
    configure(workers["context-0"], **settings)
    assert [begin(dispatcher)[1] for _ in range(12)].count("context-0") == most


def test_streams_migrate_only_to_free_batch_slots():
    dispatcher, workers = measured()
    flood(dispatcher)
    configure(workers["generation-0"], max_batch_size=8)
    ask_as_light_tenant(dispatcher)
    assert workers["context-0"].streams == 2


def test_streams_migrate_only_as_far_as_the_target_has_memory():
    dispatcher, workers = measured()
    flood(dispatcher)
    workers["generation-0"].status = timed(COST, free_tokens=30)
    ask_as_light_tenant(dispatcher)
    assert workers["context-0"].streams == 3  # Each may come to hold 14 tokens.


def test_no_stream_migrates_for_a_prompt_if_the_pause_would_miss_a_goal():
    dispatcher, workers = measured()
    flood(dispatcher)
    for worker in workers.values():
        configure(worker, itl_goal_s=0.02)
    posts = [
        *ask_as_light_tenant(dispatcher),
        *dispatcher.submit(Job([1] * 900, Sampling(9), 1, id), [0]),
    ]
    assert [type(post.message) for post in posts] == [Submit, Submit]


def test_a_draining_worker_keeps_a_stream_until_another_has_memory_for_it():
    dispatcher, workers = measured(2)
    _, name = begin(dispatcher)
    holder, target = workers[name], workers["generation-1"]
    holder.draining, target.status = True, Status()
    dispatcher.evacuate(holder)
    assert holder.streams == 1
    target.status = Status(free_tokens=1000)
    dispatcher.tick()
    assert (holder.streams, target.streams) == (0, 1)


def test_no_role_changes_while_the_server_scales():
    dispatcher, _ = measured(2, change_role_after_s=10)
    for _ in range(4):
        submit(dispatcher, 900)
    for is_scaling, ticks in [(False, 15), (True, 400), (False, 15)]:
        dispatcher.registry.is_scaling = is_scaling
        for _ in range(ticks):
            dispatcher.tick()
    assert len(dispatcher.registry.ready(Role.CONTEXT)) == 2


def test_a_burst_after_a_long_calm_changes_no_role():
    dispatcher, _ = measured(2, change_role_after_s=10)
    for streams, seconds in [(0, 100), (100, 9)]:
        for _ in range(streams):
            begin(dispatcher)
        for _ in range(int(seconds / PING_S)):
            dispatcher.tick()
    assert len(dispatcher.registry.ready(Role.CONTEXT)) == 2


def test_roles_follow_a_lasting_shift_and_then_settle():
    dispatcher, _ = measured(3, change_role_after_s=10)

    def context_workers(seconds):
        counts = []
        for _ in range(int(seconds / PING_S)):
            dispatcher.tick()
            counts.append(len(dispatcher.registry.ready(Role.CONTEXT)))
        return counts

    for _ in range(100):
        begin(dispatcher)
    assert set(context_workers(9)) == {3}
    counts = context_workers(200)
    assert counts == sorted(counts, reverse=True) and counts[-1] == 1


def test_a_backlog_of_prompts_turns_a_generation_worker():
    dispatcher, _ = measured(2, change_role_after_s=10)
    for _ in range(4):
        submit(dispatcher, 900)
    for _ in range(400):
        dispatcher.tick()
    assert len(dispatcher.registry.ready(Role.CONTEXT)) == 3


@pytest.mark.parametrize("lacking", ["time", "blocks"])
def test_a_generation_worker_stays_if_the_other_could_not_take_its_streams(lacking):
    dispatcher, _ = measured(2, itl_goal_s=0.025 if lacking == "time" else None)
    blocks = {"blocks_total": 100, "blocks_in_use": 60 if lacking == "blocks" else 1}
    for worker in dispatcher.registry.ready(Role.GENERATION):
        worker.streams = 10
        worker.status = timed(COST, running=10, running_tokens=480, **blocks)
    for worker in dispatcher.registry.ready(Role.CONTEXT):
        worker.prefill_tokens = 900
    for _ in range(400):
        dispatcher.tick()
    assert len(dispatcher.registry.ready(Role.GENERATION)) == 2


@pytest.mark.parametrize(("max_seq_len", "expected"), [(1000, 3), (900, 2)])
def test_full_generation_workers_gain_an_idle_one_unless_it_lowers_the_limit(max_seq_len, expected):
    dispatcher, _ = measured(2)
    for worker in dispatcher.registry.ready(Role.GENERATION):
        worker.streams = 100
    for worker in dispatcher.registry.ready(Role.CONTEXT):
        worker.info = replace(worker.info, peer=replace(worker.peer, max_seq_len=max_seq_len))
    for _ in range(400):
        dispatcher.tick()
    assert len(dispatcher.registry.ready(Role.GENERATION)) == expected
