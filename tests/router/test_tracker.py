import contextlib
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Job, Terms
from router.dispatch.reasons import Reason
from router.errors import ApiError
from router.observability.explanations import EXPLANATIONS
from router.observability.timing import RequestArrival, RequestOutcome, Stopwatch
from router.observability.traces import Traces
from router.observability.tracker import KEPT_REQUESTS, RequestTracker
from router.observability.viewer import EVERYTHING, Viewer, viewer_for
from router.settings import ADMIN, ANONYMOUS, RouterSettings, Tenant
from tests.collector import http_collector
from tests.router.test_dispatcher import worker
from workers.protocol import Report, Retry, Role, Sampling

ARRIVAL = RequestArrival(100.0, 1_700_000_000.0)


def job(label="cmpl-1", n=1):
    return Job([1, 2, 3], Sampling(8), n, print, label)


@pytest.fixture
def cluster():
    """It splits every prompt of more than 4 tokens, once it has workers."""
    settings = RouterSettings(max_local_prefill_tokens=4)
    with contextlib.closing(Cluster(settings, "127.0.0.1")) as cluster:
        yield cluster


@pytest.fixture
def tracker(cluster):
    return RequestTracker(cluster, "model", None)


def add_a_pair(cluster):
    for role in (Role.CONTEXT, Role.GENERATION):
        cluster.health.join(worker(role, 0))


def submit(cluster, tracker, prompt_tokens, tenant="chat", n=1):
    asked = Job([1] * prompt_tokens, Sampling(8), n, print, terms=Terms(Tenant(tenant)))
    stopwatch = tracker.start(asked, 0, ARRIVAL)
    cluster.dispatcher.submit(asked, range(n))
    return asked, stopwatch


def split_decisions(tracker, viewer=EVERYTHING):
    """The series that are above zero, by reason."""
    text = tracker.metrics.render(viewer).decode()
    series = re.findall(r'disagg_split_decisions_total\{reason="(\w+)"\} (\S+)', text)
    return {reason: float(value) for reason, value in series if float(value)}


def test_only_the_latest_requests_are_kept_oldest_first(tracker):
    for number in range(KEPT_REQUESTS + 3):
        tracker.stop(tracker.start(job(str(number)), 0, ARRIVAL), None)
    kept = [int(timing.id) for timing in tracker.recent(0).requests]
    assert kept == list(range(3, KEPT_REQUESTS + 3))


def test_a_failure_is_logged_once_by_its_id_and_quotes_nothing(tracker, caplog):
    for label, error in [("cmpl-1", ApiError("No worker.")), ("cmpl-2", KeyError("a secret"))]:
        stopwatch = tracker.start(job(label), 0, ARRIVAL)
        tracker.stop(stopwatch, error)
        tracker.stop(stopwatch, error)
    lines = ["request cmpl-1 failed: No worker.", "request cmpl-2 failed: KeyError"]
    assert caplog.messages == lines
    assert caplog.records[0].facts["path"] == "no worker"
    assert b'disagg_requests_total{outcome="failed"} 2.0' in tracker.metrics.render()


def test_no_listing_has_an_id_that_opens_a_response(tracker, caplog):
    own, earlier = "resp_" + "0123456789abcdef" * 2, "resp_" + "fedcba9876543210" * 2
    asked = job(own)
    arrival = RequestArrival(100.0, 1_700_000_000.0, client_request_id=f"after {earlier}")
    with caplog.at_level("INFO"):
        tracker.stop_all([tracker.start(asked, 0, arrival)], ApiError("No worker."))
    (timing,) = tracker.recent(0).requests
    assert (timing.id, timing.client_request_id) == (own[:17], f"after {earlier[:17]}")
    assert asked.label == own[:17]  # It names the request to the workers, and so in their logs.
    logged = str([vars(record) for record in caplog.records])
    assert own[:17] in logged and own[:18] not in logged and earlier[:18] not in logged


def test_only_a_tenant_among_several_is_kept_from_the_totals():
    chat, batch = Tenant("chat", "c"), Tenant("batch", "b")
    several, lone = RouterSettings(tenants=(chat, batch)), RouterSettings(tenants=(chat,))
    assert viewer_for(chat, False, several) == Viewer(only_tenant="chat")
    assert viewer_for(ADMIN, True, several) == viewer_for(chat, False, lone) == EVERYTHING
    assert viewer_for(Tenant(), False, RouterSettings()) == EVERYTHING


def test_another_routers_counts_are_shown_only_as_far_as_the_viewer_sees(tracker):
    for name in ("chat", "chat", "batch"):
        asked = Job([1], Sampling(1), 1, print, terms=Terms(Tenant(name)))
        tracker.stop(tracker.start(asked, 0, ARRIVAL), None)
    tracker.metrics.elsewhere = [(tracker.metrics.samples(), True)]
    finished = '\ndisagg_requests_total{outcome="finished"} '
    own = tracker.metrics.render(Viewer(only_tenant="batch")).decode()
    assert f"{finished}2.0" in own and "chat" not in own
    keyless = tracker.metrics.render(viewer_for(ANONYMOUS, False, RouterSettings())).decode()
    assert f"{finished}6.0" in keyless and "tenant=" not in keyless


def test_a_tenants_latency_is_shown_to_it_alone_under_its_escaped_name(tracker):
    name = 'Zoë "a\\b" team'
    for each in (name, "chat"):
        asked = Job([1], Sampling(1), 1, print, terms=Terms(Tenant(each)))
        tracker.stop(tracker.start(asked, 0, ARRIVAL), None)
    families = text_string_to_metric_families(
        tracker.metrics.render(Viewer(only_tenant=name)).decode()
    )
    (latency,) = (each for each in families if each.name == "disagg_tenant_request_seconds")
    assert {sample.labels["tenant"] for sample in latency.samples} == {name}


def test_a_request_has_no_reason_until_it_has_a_worker(cluster, tracker):
    submit(cluster, tracker, prompt_tokens=9)
    assert split_decisions(tracker) == {}
    cluster.health.join(worker(Role.GENERATION, 0))
    assert split_decisions(tracker) == {"no_context_worker": 1}


def test_a_request_counts_once_by_the_reason_of_its_first_attempt(cluster, tracker):
    add_a_pair(cluster)
    asked, stopwatch = submit(cluster, tracker, prompt_tokens=9, n=2)
    assert split_decisions(tracker) == {"split": 1}

    retry = Retry(asked.attempts[0].request.id, (0, 1))
    cluster.health.receive(Report("generation-0", None, [], [retry]))
    timing = tracker.stop(stopwatch, None)
    assert [attempt.reason for attempt in timing.attempts] == ["split", "retry"]
    assert split_decisions(tracker) == {"split": 1}

    with http_collector() as collector:
        traces = Traces(f"http://{collector.address}", "model")
        traces.send(timing, ARRIVAL)
        traces.close()
    attributes = {each.key: each.value for each in collector.spans[-1].attributes}
    of_attempts = attributes["disagg.attempt_reasons"].array_value.values
    assert attributes["disagg.split_reason"].string_value == "split"
    assert [each.string_value for each in of_attempts] == ["split", "retry"]


def test_reasons_add_up_over_routers_and_a_tenant_sees_only_its_own(cluster, tracker):
    add_a_pair(cluster)
    submit(cluster, tracker, prompt_tokens=9, tenant="chat")
    submit(cluster, tracker, prompt_tokens=9, tenant="batch")
    submit(cluster, tracker, prompt_tokens=2, tenant="batch")
    samples = tracker.metrics.samples()
    tracker.metrics.elsewhere = [(samples, True), (samples, False)]  # One lives, and one has died.
    assert split_decisions(tracker) == {"split": 6, "below_threshold": 3}
    assert split_decisions(tracker, Viewer(sees_names=False)) == split_decisions(tracker)
    assert split_decisions(tracker, Viewer(only_tenant="chat")) == {"split": 3}


def test_every_reason_has_plain_words_and_a_row_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    assert set(EXPLANATIONS) == set(Reason) - {Reason.SPLIT}
    assert set(Reason) <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))


def test_requests_wait_in_the_router_while_there_is_no_worker(tracker):
    tracker.start(job(), 0, ARRIVAL)
    assert b'vllm:num_requests_waiting{model_name="model"} 1.0' in tracker.metrics.render()


@pytest.mark.parametrize(("path", "posted"), [("", "/v1/traces"), ("/own/path", "/own/path")])
def test_spans_go_over_http_and_closing_sends_the_last(path, posted):
    arrival = RequestArrival(100.0, 1_700_000_000.0, traceparent="not a traceparent")
    timing = Stopwatch(job(), 0, arrival, now=101).read(RequestOutcome.FAILED, now=103)
    with http_collector() as collector:
        traces = Traces(f"http://{collector.address}{path}", "model")
        traces.send(timing, arrival)
        traces.close()
    queue, request = collector.spans
    assert collector.paths == [posted]
    assert (queue.name, queue.end_time_unix_nano - queue.start_time_unix_nano) == ("queue", 3e9)
    assert request.status.code == request.status.STATUS_CODE_ERROR and not request.parent_span_id
