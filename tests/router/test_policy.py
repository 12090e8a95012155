"""A step takes 10 ms here, and a prompt token 1 ms."""

import dataclasses

import pytest
from msgspec.structs import replace

from router.dispatch.dispatcher import Job
from tests.router.test_dispatcher import cluster, report, submit
from tests.simulator import model
from workers.protocol import (
    PING_S,
    Cancel,
    Role,
    Sampling,
    Status,
    Submit,
    Token,
    block_hash,
    snapshot_hash,
)


def measured(count=1, **settings):
    dispatcher = cluster(count, max_local_prefill_tokens=None, **settings)
    for worker in dispatcher.registry.workers.values():
        costs = {"decode_step_s": 0.01, "prefill_token_s": 0.001, "itl_goal_s": 0.03}
        worker.status = Status(free_tokens=1000, **costs)
    return dispatcher, dispatcher.registry.workers


def route(post):
    return post.message.prefiller and post.message.prefiller.address, post.peer.address


def begin(dispatcher, length=5):
    post, _ = submit(dispatcher, length)
    report(dispatcher, Token(post.message.request.id, 0, 0, 7), by=post.peer.incarnation)
    return route(post)


def cache(worker, blocks):
    key = b""
    for _ in range(blocks):
        worker.cached.add(key := block_hash(key, [1] * 8))
    return key


def configure(worker, **settings):
    worker.info = replace(
        worker.info, settings=dataclasses.replace(worker.info.settings, **settings)
    )


def test_a_short_prompt_is_prefilled_where_it_decodes_and_a_long_one_is_split():
    dispatcher, _ = measured()
    assert begin(dispatcher, 5) == (None, "generation-0")
    assert begin(dispatcher, 500) == ("context-0", "generation-0")


def test_what_is_long_follows_the_measured_costs():
    dispatcher, workers = measured()
    for worker in workers.values():
        worker.status = replace(worker.status, prefill_token_s=0.00001)
    begin(dispatcher)
    assert begin(dispatcher, 500) == (None, "generation-0")


def test_a_tight_itl_goal_does_not_stop_splitting():
    dispatcher, workers = measured()
    for worker in workers.values():
        configure(worker, itl_goal_s=0.011)
        worker.status = replace(worker.status, itl_goal_s=0.011)
    assert [begin(dispatcher, 500) for _ in range(4)] == [("context-0", "generation-0")] * 4
    # A local prefill would end sooner, but would make every stream miss the goal.
    workers["context-0"].prefill_tokens = 100_000
    assert begin(dispatcher, 500) == ("context-0", "generation-0")


def wait(dispatcher, seconds):
    for _ in range(int(seconds / PING_S)):
        dispatcher.tick(changes_roles=False)


def test_a_huge_prompt_reserves_its_prefiller_until_a_minute_after_it_has_gone():
    dispatcher, workers = measured()
    for worker in workers.values():
        worker.status = replace(worker.status, prefill_token_s=0.5)
    job = Job([1] * 500, Sampling(9), 1, id)
    dispatcher.submit(job, [0])
    wait(dispatcher, 100)
    assert workers["context-0"].reserved_s
    dispatcher.cancel(job, [0])
    wait(dispatcher, 60)
    assert not workers["context-0"].reserved_s


def test_a_light_tenants_prompt_gets_a_context_worker_without_streams():
    dispatcher, workers = measured()
    for number in range(8):
        (post,) = dispatcher.submit(
            Job([1] * 5, Sampling(9), 1, id, order=60_000_000 + number), [0]
        )
        report(dispatcher, Token(post.message.request.id, 0, 0, 7), by=post.peer.incarnation)
    assert workers["context-0"].streams
    posts = dispatcher.submit(Job([1] * 5, Sampling(9), 1, id, order=9, has_rivals=True), [0])
    assert route(posts[-1]) == ("context-0", "generation-0") and not workers["context-0"].streams


def test_a_cached_prompt_is_not_split():
    dispatcher, workers = measured()
    begin(dispatcher)
    cache(workers["generation-0"], 62)
    assert begin(dispatcher, 500) == (None, "generation-0")


def test_a_hybrid_has_cached_only_what_ends_in_a_snapshot():
    dispatcher, workers = measured()
    decoder, groups = workers["generation-0"], (model.group([0], 8, recurrent=True),)
    decoder.info = replace(
        decoder.info, fingerprint=replace(decoder.info.fingerprint, state=groups)
    )
    last = cache(decoder, 62)
    assert begin(dispatcher, 500) == ("context-0", "generation-0")
    decoder.cached.add(snapshot_hash(last))
    assert begin(dispatcher, 500) == (None, "generation-0")


def test_an_idle_prefiller_that_seems_slow_still_gets_a_prompt_that_would_slow_streams():
    dispatcher, workers = measured()
    workers["context-0"].status = Status(prefill_token_s=0.1)
    begin(dispatcher)
    assert begin(dispatcher, 500) == ("context-0", "generation-0")


def test_pairing_weighs_a_cached_prefix_against_load():
    dispatcher = cluster()
    cache(dispatcher.registry.workers["context-1"], 50)
    prefillers = [route(submit(dispatcher, 500)[0])[0] for _ in range(6)]
    assert prefillers == ["context-1"] * 4 + ["context-0", "context-1"]


def test_an_idle_context_worker_decodes_until_a_long_prompt_comes():
    dispatcher, workers = measured()
    decoders = [begin(dispatcher)[1] for _ in range(8)]
    assert decoders.count("context-0") == 4
    posts = dispatcher.submit(Job([1] * 500, Sampling(9), 1, print), [0])
    assert route(posts[-1]) == ("context-0", "generation-0")
    assert [type(post.message) for post in posts] == [Cancel, Submit] * 4 + [Submit]
    assert {route(post) for post in posts[1::2]} == {("context-0", "generation-0")}
    assert workers["context-0"].streams == 0
    assert begin(dispatcher)[1] == "generation-0"


@pytest.mark.parametrize(
    ("settings", "most"), [({"max_batch_size": 3}, 2), ({"block_reuse": False}, 0)]
)
def test_a_context_worker_takes_only_streams_that_it_has_slots_for_and_can_migrate(settings, most):
    dispatcher, workers = measured()
    configure(workers["context-0"], **settings)
    assert [begin(dispatcher)[1] for _ in range(12)].count("context-0") == most


def test_streams_migrate_only_to_free_batch_slots():
    dispatcher, workers = measured()
    configure(workers["generation-0"], max_batch_size=6)
    for _ in range(8):
        begin(dispatcher)
    begin(dispatcher, 500)
    assert workers["context-0"].streams == 2


def test_streams_migrate_only_as_far_as_the_target_has_memory():
    dispatcher, workers = measured()
    for _ in range(8):
        begin(dispatcher)
    workers["generation-0"].status = replace(workers["generation-0"].status, free_tokens=30)
    begin(dispatcher, 500)
    assert workers["context-0"].streams == 2  # Each may come to hold 14 tokens.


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
