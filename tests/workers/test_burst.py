"""The streams of a burst begin together, and never wait for anything else."""

import pytest
from msgspec.structs import replace

from tests.checkpoints import prompt, tiny
from tests.rig import Rig
from workers.protocol import Load, PeerSilent, Ping, Post, Prefill, Standing, Submit
from workers.steps import Forward

pytestmark = pytest.mark.server

BURST_S = 10


class BurstRig(Rig):
    """Its router marks each split request as part of a burst, for as long as `burst_s` is set."""

    burst_s = BURST_S

    def send(self, posts):
        super().send(map(self._marked, posts))

    def _marked(self, post):
        if isinstance(post.message, Submit) and post.message.prefiller:
            return Post(post.peer, replace(post.message, burst_s=self.burst_s))
        return post


@pytest.fixture
def burst():
    """The first request's KV cache has arrived. The second's prefill has not begun."""
    with BurstRig(tiny("nemotron_h")) as rig:
        first = rig.ask(prompt(20, 0), n=2)
        second = rig.ask(prompt(30, 1))
        rig.hold = lambda _, event: (
            isinstance(event, Prefill) and event.request.tokens == second.prompt
        )
        rig.run(lambda: rig.held and rig.status("generation").bytes_received)
        rig.run(lambda: rig.status("generation").transfers_in_flight == 1)
        rig.skip(BURST_S / 2)
        assert not first.received and not rig.seen("generation", Forward)
        yield rig, first, second
        rig.release()


def test_its_streams_begin_in_one_step(burst):
    rig, first, second = burst
    rig.release()
    rig.finish()
    assert len(rig.seen("generation", Forward)[0].rows) == 3
    rig.check(first)
    rig.check(second)


def test_the_supervisor_sees_no_work_in_a_worker_that_waits(burst):
    rig, _, _ = burst
    engine = rig.engines["generation"]
    turn = engine.turn([Ping("supervisor", "there", dispatches=False)], BURST_S / 2)
    (report,) = [report for address, report in turn.reports if address == "there"]
    assert replace(report.others, length_tokens=0) == Load(streams=3, grants=2, prompts=3)


@pytest.mark.parametrize("news", ["time is up", "cancel", "peer is lost", "another request"])
def test_a_stream_stops_waiting(burst, news):
    rig, first, second = burst
    context = rig.engines["context"].info.peer
    generation = rig.engines["generation"].info.peer
    if news == "time is up":
        rig.skip(BURST_S / 2)
    elif news == "cancel":
        rig.cancel(second)
    elif news == "peer is lost":
        rig.send([Post(generation, PeerSilent(context))])
    else:
        rig.burst_s = 0
        rig.ask(prompt(10, 2))
    rig.run(lambda: not first.job.attempts)
    rig.check(first)


def test_a_stream_that_is_cancelled_as_it_waits_frees_its_blocks(burst):
    rig, first, second = burst
    rig.cancel(first)
    rig.release()
    rig.drain()
    assert not first.received
    rig.check(second)


def test_an_urgent_request_does_not_wait_for_a_less_urgent_prompt():
    with BurstRig(tiny("llama")) as rig:
        urgent = rig.ask(prompt(20, 0), standing=Standing(priority=-1))
        usual = rig.ask(prompt(30, 1))
        rig.hold = lambda _, event: (
            isinstance(event, Prefill) and event.request.tokens == usual.prompt
        )
        rig.run(lambda: rig.held and rig.status("generation").bytes_received)
        rig.run(lambda: rig.status("generation").transfers_in_flight == 1)
        assert rig.seen("generation", Forward)
        rig.release()
        rig.finish()
        rig.check(urgent)
        rig.check(usual)
