"""What a request's record says of its path and its time, by a real dispatcher and a set clock."""

import pytest

from router.dispatch.dispatcher import Dispatcher, Job
from router.dispatch.health import HealthMonitor
from router.dispatch.registry import WorkerRegistry
from router.observability.timing import RequestArrival, RequestOutcome, Stopwatch
from router.observability.traces import Traces
from router.settings import RouterSettings
from tests.collector import http_collector
from tests.router.test_dispatcher import worker
from tests.router.test_policy import COST, configure, timed, wait
from workers.protocol import Finish, Report, Retry, Role, Sampling, Token

ARRIVAL = RequestArrival(0.0, 1000.0)


class Story:
    """One request, which arrives at second 0 and is submitted at 1. The test plays the workers."""

    def __init__(self, generation=1, n=1, is_context_busy=False):
        settings = RouterSettings(max_local_prefill_tokens=None if is_context_busy else 0)
        self.dispatcher = Dispatcher(WorkerRegistry(settings))
        self.health = HealthMonitor(self.dispatcher)
        self.workers = self.dispatcher.registry.workers
        self.health.join(worker(Role.CONTEXT, 0))
        for number in range(generation):
            self.health.join(worker(Role.GENERATION, number))
        if is_context_busy:
            for each in self.workers.values():
                each.status = timed(COST)
                configure(each, itl_goal_s=0.04)
            self.workers["context-0"].prefill_tokens = 100_000
        self.now = 1
        self.unwritten = []
        self.job = Job([1] * 5, Sampling(9), n, self.unwritten.append)
        self.stopwatch = Stopwatch(self.job, 0, ARRIVAL, self.now)
        self.job.path.on_milestone = lambda *reached: self.stopwatch.note(*reached, self.now)
        self.dispatcher.submit(self.job, range(n))

    def at(self, now):
        self.now = now
        return self

    def name(self, sample=0):
        return self.job.attempts[sample].request.id

    def prefill_begins(self, on):
        self.health.receive(Report(on, None, [], [], prefilling=[self.name()]))

    def token(self, on, position, sample=0, written=True, **fields):
        token = Token(self.name(sample), sample, position, 7, **fields)
        self.health.receive(Report(on, None, [token], []))
        if written:
            self.write()

    def write(self):
        while self.unwritten:
            token = self.unwritten.pop(0)
            if self.stopwatch.ttft_s is None:
                self.stopwatch.mark_first({}, self.now)
            self.stopwatch.mark(token.sample, self.now)
            self.stopwatch.unfinished -= token.finish is not None

    def gives_back(self, on, **fields):
        self.health.receive(Report(on, None, [], [Retry(self.name(), (0,), **fields)]))

    def kill(self, *names):
        for name in names:
            self.health.confirm_exit(self.workers[name])

    def begins_to_decode(self):
        """On the first pair, with its second token at second 7."""
        self.at(2).prefill_begins("context-0")
        self.at(5).token("context-0", 0, prefill_s=3)
        self.at(6).token("generation-0", 0, prefill_s=3)
        self.at(7).token("generation-0", 1)

    def read(self, outcome=RequestOutcome.FINISHED):
        return self.stopwatch.read(outcome, self.now)


def timeline(timing):
    return ", ".join(f"{each.stage} {each.took_s:g}" for each in timing.timeline)


def workers(timing):
    return timing.prefilled_by, timing.decoded_by


@pytest.mark.parametrize(("prefill_s", "stages"), [(3, [2, 3, 1, 6, 0]), (50, [1, 4, 1, 6, 0])])
def test_stages_fill_the_time_up_to_the_last_token(prefill_s, stages):
    story = Story(n=2)
    story.at(5).token("context-0", 0, prefill_s=prefill_s)
    story.at(6).token("generation-0", 0, prefill_s=prefill_s)
    story.token("generation-0", 0, sample=1, prefill_s=prefill_s)
    story.at(7).token("generation-0", 1, finish=Finish.STOP)
    story.at(12).token("generation-0", 1, sample=1, finish=Finish.STOP)
    timing = story.at(100).read()
    assert (timing.first_token_s, timing.mean_gap_s, timing.longest_gap_s) == (6, 3.5, 6)
    assert list(timing.stages.values()) == stages
    assert timing.path == "context-0 → generation-0"


@pytest.mark.parametrize(("generation", "survivor"), [(1, "generation-0"), (2, "generation-1")])
def test_a_context_worker_dies_during_the_prefill(generation, survivor):
    story = Story(generation)
    story.at(2).prefill_begins("context-0")
    story.at(10).kill("context-0")
    assert timeline(story.read(RequestOutcome.OPEN)) == "queue 2, recovery 8"
    story.gives_back("generation-0")
    story.at(11).prefill_begins(survivor)
    story.at(14).token(survivor, 0, prefill_s=3)
    story.at(15).token(survivor, 1, finish=Finish.STOP)
    timing = story.read()
    assert timing.path == f"context-0 (died), then {survivor}"
    assert workers(timing) == (survivor, (survivor,))
    assert timeline(timing) == "queue 2, recovery 9, prefill 3, decode 1"
    assert [each.failed_workers for each in timing.attempts] == [("context-0",), ()]
    assert [each.transferred_at for each in timing.attempts] == [None, None]


def test_a_death_that_the_decoder_hears_of_first_is_still_the_cause():
    story = Story()
    story.at(2).prefill_begins("context-0")
    story.at(3).gives_back("generation-0", lost_peer="context-0")
    story.kill("context-0")
    assert story.read(RequestOutcome.OPEN).path == "context-0 (died), then sent to generation-0"


def test_the_only_generation_worker_dies_during_the_prefill():
    story = Story()
    story.at(2).prefill_begins("context-0")
    story.at(10).kill("generation-0")
    story.at(14).token("context-0", 0, prefill_s=3)
    story.at(15).token("context-0", 1, finish=Finish.STOP)
    timing = story.read()
    assert timing.path == "context-0 for generation-0 (died), then context-0"
    assert workers(timing) == ("context-0", ("context-0",))
    assert timeline(timing) == "queue 2, recovery 9, prefill 3, decode 1"


def test_one_of_two_generation_workers_dies_during_the_prefill():
    story = Story(generation=2)
    story.at(2).prefill_begins("context-0")
    story.at(10).kill("generation-0")
    story.at(14).token("context-0", 0, prefill_s=3)
    story.at(16).token("generation-1", 0, prefill_s=3)
    story.at(17).token("generation-1", 1, finish=Finish.STOP)
    timing = story.read()
    assert timing.path == "context-0 for generation-0 (died), then context-0 → generation-1"
    assert workers(timing) == ("context-0", ("generation-1",))
    assert timeline(timing) == "queue 2, recovery 9, prefill 3, transfer 2, decode 1"
    assert [each.transferred_at for each in timing.attempts] == [None, 1016]


def test_a_death_during_the_hand_over_wastes_the_prefill_and_keeps_the_real_transfer():
    story = Story(generation=2)
    story.at(5).token("context-0", 0, prefill_s=3)
    story.at(10).kill("generation-0")
    story.at(11).token("context-0", 0, prefill_s=1)
    story.at(13).token("generation-1", 0, prefill_s=1)
    story.at(14).token("generation-1", 1, finish=Finish.STOP)
    timing = story.read()
    assert timing.path == "context-0 for generation-0 (died), then context-0 → generation-1"
    assert workers(timing) == ("context-0", ("generation-1",))
    assert timeline(timing) == "queue 2, recovery 8, prefill 1, transfer 2, decode 1"


def test_a_wait_on_a_worker_that_died_before_it_began_is_not_the_queue():
    story = Story()
    story.at(6).kill("context-0")
    story.gives_back("generation-0")
    story.at(9).token("generation-0", 0, prefill_s=3, finish=Finish.STOP)
    assert story.read().path == "sent to context-0 (died), then generation-0"
    assert timeline(story.read()) == "queue 1, recovery 5, prefill 3"


def test_a_wait_for_a_batch_slot_after_the_transfer_is_the_queue_and_needs_no_prefiller():
    story = Story()
    story.at(5).token("context-0", 0, prefill_s=3)
    story.at(6).health.receive(Report("generation-0", None, [], [], requeued=[story.name()]))
    story.at(7).kill("context-0")
    story.at(20).token("generation-0", 0, prefill_s=3)
    story.at(21).token("generation-0", 1, finish=Finish.STOP)
    timing = story.read()
    assert (timing.path, timing.first_token_s) == ("context-0 → generation-0", 20)
    assert timeline(timing) == "queue 2, prefill 3, transfer 1, queue 14, decode 1"


def test_a_failed_transfer_ends_in_a_local_prefill():
    story = Story()
    story.at(5).token("context-0", 0, prefill_s=3)
    story.at(6).gives_back("generation-0")
    story.at(9).token("generation-0", 0, prefill_s=3)
    story.at(10).token("generation-0", 1, finish=Finish.STOP)
    timing = story.read()
    assert timing.path == "context-0 for generation-0 (transfer failed), then generation-0"
    assert workers(timing) == ("generation-0", ("generation-0",))
    assert timeline(timing) == "queue 2, recovery 4, prefill 3, decode 1"


def test_a_wait_with_every_worker_dead_is_not_decode():
    story = Story()
    story.begins_to_decode()
    story.at(8).kill("generation-0", "context-0")
    timing = story.at(30).read(RequestOutcome.OPEN)
    assert timeline(timing) == "queue 2, prefill 3, transfer 1, decode 1, recovery 23"
    story.health.join(worker(Role.GENERATION, 0))
    story.at(31).token("generation-0", 2)
    story.at(33).token("generation-0", 3, finish=Finish.STOP)
    assert timeline(story.read()).endswith("decode 1, recovery 24, decode 2")
    path = "context-0 → generation-0 (died), then sent to context-0 (died), then generation-0"
    assert story.read().path == path


def test_a_dead_workers_last_token_does_not_end_the_recovery():
    story = Story()
    story.begins_to_decode()
    story.at(8).kill("context-0", "generation-0")
    story.token("generation-0", 2)
    timing = story.at(30).read(RequestOutcome.OPEN)
    assert timing.path == "context-0 → generation-0 (died)"
    assert timeline(timing).endswith("decode 1, recovery 23")


def test_a_silent_worker_that_wakes_goes_on_with_the_same_path():
    story = Story()
    story.begins_to_decode()
    while story.workers["generation-0"].is_responsive:
        story.at(12).health.tick()
    assert story.read(RequestOutcome.OPEN).path == "context-0 → generation-0 (silent)"
    story.at(20).token("generation-0", 2)
    story.at(21).token("generation-0", 3, finish=Finish.STOP)
    assert story.read().path == "context-0 → generation-0"
    assert timeline(story.read()).endswith("decode 1, recovery 13, decode 1")


def test_a_request_that_is_cancelled_early_names_only_a_worker_that_began():
    story = Story()
    timing = story.at(2).read(RequestOutcome.CANCELLED)
    assert (timing.path, *workers(timing)) == ("sent to context-0", None, ())
    story.prefill_begins("context-0")
    timing = story.at(5).read(RequestOutcome.CANCELLED)
    assert (timing.path, *workers(timing)) == ("context-0", "context-0", ())
    assert timeline(timing) == "queue 2, prefill 3"
    story.kill("context-0")
    story.gives_back("generation-0")
    assert story.read(RequestOutcome.CANCELLED).prefilled_by is None
    story.at(6).prefill_begins("generation-0")
    timing = story.at(8).read(RequestOutcome.CANCELLED)
    assert timing.prefilled_by == "generation-0"
    assert timeline(timing) == "queue 2, recovery 4, prefill 2"


def test_a_prompt_that_gives_up_its_batch_slot_is_in_the_queue_again():
    story = Story()
    story.at(2).prefill_begins("context-0")
    story.at(3).dispatcher.cancel(story.job, [0])
    story.at(9).dispatcher.submit(story.job, [0])
    story.at(12).token("context-0", 0, prefill_s=2, finish=Finish.STOP)
    assert timeline(story.read()) == "queue 2, prefill 1, queue 7, prefill 2"
    assert (story.read().path, story.read().recoveries) == ("context-0", 0)


def test_a_starved_prompt_that_is_split_after_all_keeps_its_first_prefill():
    story = Story(is_context_busy=True)
    story.at(2).prefill_begins("generation-0")
    wait(story.at(6).dispatcher, 4)
    assert timeline(story.at(7).read(RequestOutcome.OPEN)) == "queue 2, prefill 4, queue 1"
    story.at(8).prefill_begins("context-0")
    story.at(9).token("context-0", 0, prefill_s=1)
    story.at(10).token("generation-0", 0, prefill_s=1)
    timing = story.at(10).read(RequestOutcome.OPEN)
    assert timeline(timing) == "queue 2, prefill 4, queue 2, prefill 1, transfer 1"
    assert (timing.path, timing.recoveries) == ("generation-0, then context-0 → generation-0", 0)


def test_a_stream_that_gives_up_its_batch_slot_waits_in_the_queue():
    story = Story()
    story.begins_to_decode()
    story.at(8).dispatcher.cancel(story.job, [0])
    assert timeline(story.at(10).read(RequestOutcome.OPEN)).endswith("decode 1, queue 3")
    story.dispatcher.submit(story.job, [0])
    story.at(11).token("context-0", 2)
    story.at(13).token("generation-0", 3, finish=Finish.STOP)
    assert timeline(story.read()).endswith("decode 1, queue 4, decode 2")
    assert story.read().path == "context-0 → generation-0"


def test_a_pause_for_a_client_that_is_behind_is_not_the_queue():
    story = Story()
    story.begins_to_decode()
    story.at(8).token("generation-0", 2, written=False)
    story.dispatcher.cancel(story.job, [0])
    assert timeline(story.at(20).read(RequestOutcome.OPEN)).endswith("decode 14")
    story.write()
    story.dispatcher.submit(story.job, [0])
    story.at(21).token("context-0", 3, finish=Finish.STOP)
    assert timeline(story.read()).endswith("decode 14, queue 1")


def test_a_worker_that_a_prompt_returns_to_comes_last_in_its_path():
    story = Story(generation=2)
    story.dispatcher.cancel(story.job, [0])
    story.dispatcher.submit(story.job, [0])
    story.kill("generation-1")
    decoders = [each.decoder for each in story.read(RequestOutcome.OPEN).attempts]
    assert decoders == ["generation-0", "generation-1", "generation-0"]


def test_samples_that_recover_together_share_an_attempt():
    story = Story(generation=3, n=8)
    for sample in range(8):
        story.at(5).token("generation-0", 0, sample, prefill_s=3)
    story.kill("generation-0")
    decoders = [each.decoder for each in story.read(RequestOutcome.OPEN).attempts]
    assert decoders == ["generation-0", "generation-1", "generation-2"]


def test_a_trace_has_the_stages_in_their_order_and_the_path():
    story = Story()
    story.begins_to_decode()
    story.at(8).kill("generation-0")
    story.at(9).token("context-0", 2)
    story.at(10).token("context-0", 3, finish=Finish.STOP)
    with http_collector() as collector:
        traces = Traces(f"http://{collector.address}", "model")
        traces.send(story.read(), ARRIVAL)
        traces.close()
    *stages, request = collector.spans
    starts = [(span.name, span.start_time_unix_nano / 1e9 - 1000) for span in stages]
    assert starts[3:] == [("decode", 6), ("recovery", 7), ("decode", 9)]
    attributes = {each.key: each.value.string_value for each in request.attributes}
    assert attributes["disagg.path"] == "context-0 → generation-0 (died), then context-0"
