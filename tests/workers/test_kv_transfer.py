"""What happens between a context worker and a generation worker, at awkward moments."""

import functools

import pytest

from tests.checkpoints import prompt, tiny
from tests.rig import BLOCK, Rig, is_decode_step
from transceiver.layout import MOST_BANDS
from transceiver.messages import Progress, Write, Written
from workers.protocol import (
    Finish,
    PeerGone,
    Prefill,
    Report,
    Retry,
    Standing,
    Status,
    TransferStatus,
)
from workers.settings import TransferMode
from workers.steps import BandsComputed, Forward, Sampled

pytestmark = pytest.mark.server

both_modes = pytest.mark.parametrize("mode", TransferMode)


def holding(kind, role=None):
    return lambda who, event: isinstance(event, kind) and role in (None, who)


@both_modes
@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_idle_context_worker_reaps_finished_sends(family, mode):
    # The context worker has room for one prompt, and nothing to run while it sends it.
    with Rig(tiny(family), {"cache_tokens": 48}, max_batch_size=1, transfer_mode=mode) as rig:
        asks = [rig.ask(prompt(40, seed)) for seed in range(2)]
        rig.drain()
        for ask in asks:
            rig.check(ask)


@both_modes
def test_only_async_mode_writes_during_the_prefill(mode):
    with Rig(tiny("nemotron_h"), transfer_mode=mode) as rig:
        rig.answer(prompt(100))
        assert mode is TransferMode.ASYNC or not rig.seen("context", BandsComputed)
        order = [type(item) for item in rig.seen("context", Write | Sampled)]
    assert (Sampled in order[order.index(Write) :]) == (mode is TransferMode.ASYNC)


@pytest.mark.parametrize(
    ("family", "context", "generation"),
    [
        ("llama", {"tensor_parallel": 2}, {}),
        ("gemma3_text", {"tensor_parallel": 2, "attention_dp": True}, {"tensor_parallel": 2}),
        ("nemotron_h", {"pipeline_parallel": 2}, {}),
    ],
)
def test_a_prompts_first_layers_land_before_its_step_has_ended(family, context, generation):
    with Rig(tiny(family), context, generation, max_num_tokens=64) as rig:
        rig.hold = holding(Sampled, "context")
        ask = rig.ask(prompt(5 * BLOCK + 3))
        rig.run(lambda: rig.status("context").bytes_sent)
        rig.release()
        rig.finish()
        rig.check(ask)
        writes = rig.seen("context", Write)
    parts = [(w.group, page, band) for w in writes for page in w.targets for band in w.bands]
    assert len(parts) == len(set(parts))


def test_only_a_step_whose_transfer_nothing_would_hide_is_watched():
    with Rig(tiny("llama")) as rig:
        rig.check(rig.answer(prompt(3 * 32 + 5)))
        rig.answer(prompt(32, 1), max_tokens=1)
        watched = [bool(step.watch) for step in rig.seen("context", Forward)]
        assert watched == [False, False, True, False, False]
        whole = [write.bands == range(MOST_BANDS) for write in rig.seen("context", Write)]
        assert whole[0] and not all(whole)
        rig.dispatcher.registry.workers["context"].draining = True
        rig.answer(prompt(32, 2))
        assert not rig.seen("generation", BandsComputed)


def test_a_request_that_is_cancelled_between_bands_sends_no_more():
    with Rig(tiny("llama")) as rig:
        rig.hold = holding(Sampled | BandsComputed, "context")
        ask = rig.ask(prompt(32))
        rig.run(lambda: rig.held)
        rig.cancel(ask)
        rig.run(lambda: not rig.status("context").transfers_in_flight)
        rig.release()
        rig.drain()
        assert rig.seen("context", BandsComputed) and not rig.seen("context", Write)


@both_modes
def test_only_async_mode_decodes_while_a_transfer_lands(mode):
    with Rig(tiny("llama"), transfer_mode=mode) as rig:
        stream = rig.ask(prompt(5), 20)
        rig.run(lambda: len(stream.outputs[0]) > 1)
        # The stream stands still until the transfer has begun, or it could end first.
        rig.hold = lambda role, event: isinstance(event, Written) or is_decode_step(role, event)
        rig.ask(prompt(9))
        rig.run(lambda: len(rig.seen("generation", TransferStatus)) == 3)
        assert rig.seen("generation", TransferStatus)[-1].notice.progress is Progress.SENDING
        launched = len(rig.seen("generation", Forward))
        rig.release(but=holding(Written))
        rig.run(lambda: len(rig.seen("generation", Sampled)) == launched)
        assert (len(rig.seen("generation", Forward)) > launched) == (mode is TransferMode.ASYNC)
        rig.release()


@both_modes
def test_four_times_more_prompts_than_fit_all_finish(mode):
    with Rig(tiny("llama"), cache_tokens=256, max_batch_size=2, transfer_mode=mode) as rig:
        asks = [rig.ask(prompt(110, seed)) for seed in range(10)]
        rig.finish()
        for ask in asks:
            rig.check(ask)


def test_blocks_of_a_cancelled_transfer_are_kept_until_its_sender_has_stopped():
    with Rig(tiny("llama"), cache_tokens=128) as rig:
        rig.hold = holding(Written)
        leavers = [rig.ask(prompt(40, seed)) for seed in range(2)]
        stayers = [rig.ask(prompt(40, seed)) for seed in range(2, 4)]
        rig.run(lambda: all(ask.is_prefilled for ask in leavers))
        for ask in leavers:
            rig.cancel(ask)
        rig.run(lambda: stayers[0].is_prefilled)
        rig.skip(1)
        assert rig.status("generation").blocks_in_use == 15
        assert rig.status("generation").waiting == 1
        rig.release()
        rig.finish()
        for ask in stayers:
            rig.check(ask)


@both_modes
@pytest.mark.parametrize("stalled", [Written, TransferStatus])
def test_a_stalled_transfer_is_recomputed_and_its_blocks_stay_in_quarantine(mode, stalled):
    with Rig(tiny("llama"), transfer_mode=mode, transfer_timeout_s=500) as rig:
        rig.hold = lambda _, event: (
            isinstance(event, stalled)
            and (stalled is Written or event.notice.progress is not Progress.SENDING)
        )
        ask = rig.ask(prompt(30))
        rig.run(lambda: rig.held and rig.seen("generation", TransferStatus))
        rig.skip(510)
        rig.finish()
        rig.check(ask)
        rig.skip(10**6)
        status = rig.status("generation")
        assert (status.transfers_failed, status.blocks_in_use) == (1, 4)
        rig.release()


def test_queueing_is_never_late():
    with Rig(tiny("llama"), transfer_timeout_s=500) as rig:
        rig.hold = holding(Sampled, "context")
        ask = rig.ask(prompt(30))
        rig.run(lambda: rig.held)
        rig.skip(10**6)
        rig.release()
        rig.finish()
        rig.check(ask)
        assert not rig.status("generation").transfers_failed


@both_modes
def test_a_first_token_that_ends_the_request_calls_the_transfer_off(mode):
    with Rig(tiny("llama"), transfer_mode=mode) as rig:
        (first,) = rig.answer(prompt(20), 1).tokens()
        (again,) = rig.answer(prompt(20), stop_tokens=frozenset([first.token])).tokens()
        rig.drain()
        assert (first.finish, again.finish) == (Finish.LENGTH, Finish.STOP)
        assert rig.status("context").bytes_sent == rig.status("generation").tokens_computed == 0
        rig.check(rig.answer(prompt(20), 2))


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_samples_share_one_prefill_and_one_transfer(family):
    with Rig(tiny(family), max_batch_size=16) as rig:
        asks = [rig.ask(prompt(length), 6, n=4, temperature=1.0) for length in (24, 29, 1)]
        rig.drain()
        for ask in asks:
            rig.check(ask, greedy=False)
            assert len(set(map(tuple, ask.outputs))) == 4
        assert len(rig.seen("context", Prefill)) == 3
        assert rig.status("context").tokens_computed == 24 + 29 + 1
        assert rig.status("generation").tokens_computed == 3 * 4 * 5


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "nemotron_h"])
def test_preempted_requests_finish_with_the_same_tokens(family):
    options = {"temperature": 1.0, "frequency_penalty": 1.0, "n": 2}
    outputs = []
    for generation in ({"cache_tokens": 80}, {}):
        with Rig(tiny(family), generation=generation) as rig:
            asks = [rig.ask(prompt(6, seed), 70, **options) for seed in range(4)]
            rig.finish()
            outputs.append([ask.outputs for ask in asks])
            assert bool(rig.status("generation").preemptions) == bool(generation)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("kind", ["local", "retried"])
def test_a_request_that_is_prefilled_here_goes_before_later_split_ones(kind):
    with Rig(tiny("llama"), max_batch_size=2) as rig:
        earlier = [rig.ask(prompt(20, seed), 20) for seed in range(6)]
        rig.await_transfers()
        rig.run(lambda: rig.status("generation").running == 2)
        context = rig.dispatcher.registry.workers["context"]
        context.draining = kind == "local"
        ask, context.draining = rig.ask(prompt(9), 20), False
        later = [rig.ask(prompt(21, seed), 20) for seed in range(20)]
        if kind == "retried":
            retry = Retry(ask.job.attempts[0].request.id, (0,))
            rig.send(rig.dispatcher.receive(Report("generation", Status(), [], [retry])))
        rig.run(lambda: len(ask.outputs[0]) > 1)
        assert earlier[0].outputs[0] and not any(len(each.outputs[0]) > 2 for each in later)


def test_a_stream_that_migrates_waits_for_no_prompt_on_either_side():
    with Rig(tiny("llama"), {"max_batch_size": 2, "max_num_tokens": 8}) as rig:
        context, generation = rig.dispatcher.registry.workers.values()
        generation.draining = True
        stream, generation.draining = rig.ask(prompt(5), 100), False
        prompts = [rig.ask(prompt(300, seed)) for seed in range(2)]
        rig.run(lambda: len(stream.outputs[0]) > 3 and generation.status.free_tokens)
        rig.send(rig.health.drain(context))
        statuses = functools.partial(rig.seen, "generation", TransferStatus)
        rig.run(lambda: any(s.notice.progress is Progress.SENDING for s in statuses()))
        rig.hold = holding(Sampled, "context")  # The prompts stand still while the writes land.
        rig.run(lambda: rig.status("generation").tokens_computed)
        assert rig.status("context").tokens_computed < 200 and not prompts[0].outputs[0]
        *_, migration = rig.seen("context", Prefill)
        since = rig.trace[rig.trace.index(("context", migration)) :]
        step = next(item for who, item in since if who == "context" and isinstance(item, Forward))
        assert migration.request.id in [new.request for new in step.new_rows]
        assert len(migration.request.tokens) > migration.request.prompt_tokens
        rig.release()
    rig.check(stream)


def test_a_long_local_prompt_leaves_room_for_every_stream():
    with Rig(tiny("llama"), aggregated=True, max_num_tokens=16) as rig:
        streams = [rig.ask(prompt(3, seed), 100) for seed in range(3)]
        rig.run(lambda: all(stream.outputs[0] for stream in streams))
        long, before = rig.ask(prompt(400)), len(rig.seen("generation", Forward))
        rig.run(lambda: long.outputs[0] or any(len(s.outputs[0]) > 90 for s in streams))
        widths = [len(step.rows) for step in rig.seen("generation", Forward)[before:]]
        assert min(widths) >= 3 and max(widths) == 4


def test_a_long_prompt_makes_way_for_a_stream_whose_first_token_is_still_being_sampled():
    with Rig(tiny("llama"), aggregated=True, max_num_tokens=128) as rig:
        rig.ask(prompt(260), 4)
        rig.ask(prompt(400, 1))
        rig.finish()
        steps = rig.seen("generation", Forward)
        queued = next(step for step in steps if step.starts[0] == 260)
        assert queued.counts.tolist() == [1, 1]  # A new worker first times a step as a decode.


def test_steps_are_short_while_a_stream_is_on_its_way():
    with Rig(tiny("llama"), max_num_tokens=128) as rig:
        rig.hold = holding(Prefill)
        rig.ask(prompt(20), 4)
        rig.run(lambda: rig.held)
        rig.dispatcher.registry.workers["context"].draining = True
        local = rig.ask(prompt(300, 1), 1)
        rig.run(lambda: local.outputs[0])
        assert rig.seen("generation", Forward)[0].counts.tolist() == [32]
        rig.release()


@pytest.mark.parametrize(
    ("other", "field"),
    [({"dtype": "bfloat16"}, "dtype"), ({"tokens_per_block": 2 * BLOCK}, "tokens_per_block")],
)
def test_a_grant_with_another_fingerprint_gets_no_byte(other, field, caplog):
    with Rig(tiny("llama"), other) as rig:
        rig.check(rig.answer(prompt(20)))
        assert rig.status("context").bytes_sent == 0
    assert f"{field} differs" in caplog.text


def test_a_light_tenants_prompt_takes_one_step_and_the_floods_steps_stay_short():
    with Rig(tiny("llama")) as rig:
        flood = rig.ask(prompt(200), standing=Standing(due_us=1))
        rig.run(lambda: rig.seen("context", Forward))
        chat = rig.ask(prompt(24, 1), standing=Standing(is_light=True))
        rig.finish()
        rig.check(flood)
        rig.check(chat)
        longest = [max(step.counts) for step in rig.seen("context", Forward)]
    assert 24 in longest and max(longest[longest.index(24) + 1 :]) == 4


def test_a_prefill_that_comes_after_its_decoder_has_exited_is_dropped():
    """Nothing would end it, if it had to wait for an image from a router that has gone too."""
    with Rig(tiny("llama")) as rig:
        rig.hold = holding(Prefill)
        ask = rig.ask(prompt(20))
        rig.run(lambda: rig.held)
        ((_, prefill),) = rig.held
        context = rig.engines["context"]
        context.turn([PeerGone(prefill.receiver), prefill], now=0)
        assert context.is_idle
        rig.held.clear()
        rig.cancel(ask)
