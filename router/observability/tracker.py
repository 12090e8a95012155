"""Times every prompt, and tells the metrics, the recent requests, the log and the traces."""

import functools
import itertools
import logging
import time
from collections import defaultdict, deque
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Job
from router.dispatch.path import Leg, Milestone
from router.errors import ApiError, ClientLeft
from router.observability.ids import listable
from router.observability.metrics import Metrics
from router.observability.timing import Arrival, Outcome, Stopwatch, Timing
from router.observability.viewer import EVERYTHING, Viewer
from workers.protocol import Token

if TYPE_CHECKING:
    from router.observability.traces import Traces

log = logging.getLogger(__name__)

KEPT_REQUESTS = 4096
_SHOWN_OPEN = 100  # of the oldest, and as many of the newest
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_Item = TypeVar("_Item")


class Recent(Struct, frozen=True):
    requests: list[Timing]  # in the order that they ended
    open: list[Timing]
    now: float


class RequestTracker:
    """It passes on ids, counts and times, and nothing that a client or a model wrote."""

    def __init__(self, cluster: Cluster, model_name: str, traces: "Traces | None") -> None:
        self.metrics = Metrics(cluster, model_name)
        self._traces = traces
        self._open: dict[Stopwatch, None] = {}
        self._ended: deque[tuple[float, Timing]] = deque(maxlen=KEPT_REQUESTS)
        self._untold: deque[Timing] = deque(maxlen=KEPT_REQUESTS)  # to the other routers
        self.open_elsewhere: list[Timing] = []

    def start(self, job: Job, index: int, arrival: Arrival) -> Stopwatch:
        """Call this before the job is submitted, since the workers log its label too."""
        job.label = listable(job.label)
        stopwatch = Stopwatch(job, index, arrival, time.monotonic())
        job.path.on_milestone = functools.partial(self._note_milestone, stopwatch)
        self._open[stopwatch] = None
        self.metrics.tenants[job.terms.tenant.name].open_requests += 1
        return stopwatch

    def mark(self, stopwatch: Stopwatch, token: Token, is_wanted: bool) -> None:
        """A token is not wanted if its request asked only for the prompt's logprobs."""
        now = time.monotonic()
        counts = self.metrics.tenants[stopwatch.terms.tenant.name]
        if stopwatch.ttft_s is None:
            self.metrics.ttft.observe(stopwatch.mark_first(token.cached_tokens, now))
            counts.prompt_tokens += stopwatch.prompt_tokens
            counts.cached_tokens += token.cached_tokens
        if (itl_s := stopwatch.mark(token.sample, now)) is not None:
            self.metrics.observe_itl(itl_s)
        stopwatch.completion_tokens += is_wanted
        counts.completion_tokens += is_wanted

    def stop_all(self, stopwatches: list[Stopwatch], error: BaseException | None) -> None:
        """They are one request's, which gets one line in the log."""
        timings = list(filter(None, [self.stop(each, error) for each in stopwatches]))
        if timings and log.isEnabledFor(logging.INFO):
            first = timings[0]
            facts = {key: getattr(first, key) for key in ("id", "client_request_id", "tenant")}
            facts |= {key: sum(getattr(each, key) for each in timings) for key in _COUNTS}
            facts["ttft_s"] = first.first_token_s and round(first.first_token_s, 3)
            facts["took_s"] = round(max(sum(each.stages.values()) for each in timings), 3)
            log.info("request %s", first.outcome, extra={"facts": facts})

    def stop(self, stopwatch: Stopwatch, error: BaseException | None) -> Timing | None:
        """Only the first call for a stopwatch counts."""
        if stopwatch not in self._open:
            return None
        del self._open[stopwatch]
        timing = stopwatch.read(_outcome(error), time.monotonic())
        self.add_ended([timing])
        self._untold.append(timing)
        self._count(timing)
        if timing.outcome is Outcome.FAILED and timing.index == 0:
            # The text of an error that is not ours might quote the prompt.
            reason = error if isinstance(error, ApiError) else type(error).__name__
            log.warning("request %s failed: %s", timing.id, reason, extra=_losses(timing))
        elif timing.recoveries and timing.outcome is not Outcome.FAILED:
            what = "was recovered" if timing.outcome is Outcome.FINISHED else "met a failure"
            log.warning("request %s %s", timing.id, what, extra=_losses(timing))
        if self._traces:
            self._traces.send(timing, stopwatch.arrival)
        return timing

    def add_ended(self, timings: list[Timing]) -> None:
        self._ended.extend((time.time(), timing) for timing in timings)

    def take_ended(self) -> list[Timing]:
        """This router's own, since the last call."""
        return [self._untold.popleft() for _ in range(len(self._untold))]

    def still_open(self) -> list[Timing]:
        """Each tenant's are chosen apart, so that one's flood does not hide another's."""
        by_tenant = defaultdict[str, list[Stopwatch]](list)
        for stopwatch in self._open:
            by_tenant[stopwatch.terms.tenant.name].append(stopwatch)
        now = time.monotonic()
        shown = (each for own in by_tenant.values() for each in _oldest_and_newest(own))
        return [stopwatch.read(Outcome.OPEN, now) for stopwatch in shown]

    def versions(self) -> set[str]:
        """Of the weights, that open requests need."""
        return {each.terms.version for each in self._open if each.terms.version}

    def recent(self, since: float, viewer: Viewer = EVERYTHING) -> Recent:
        """What has ended after that Unix time, and what is still open."""
        newest = itertools.takewhile(lambda ended: ended[0] > since, reversed(self._ended))
        ended = [timing for _, timing in newest if viewer.sees(timing.tenant)][::-1]
        every = sorted(self.still_open() + self.open_elsewhere, key=lambda each: each.arrived_at)
        still_open = [timing for timing in every if viewer.sees(timing.tenant)]
        return Recent(ended, _oldest_and_newest(still_open), time.time())

    def _note_milestone(self, stopwatch: Stopwatch, milestone: Milestone, leg: Leg) -> None:
        is_first_decision = stopwatch.reason is None
        if is_first_decision:
            self.metrics.tenants[stopwatch.terms.tenant.name].reasons[leg.reason] += 1
        stopwatch.note(milestone, leg, time.monotonic())

    def _count(self, timing: Timing) -> None:
        counts = self.metrics.tenants[timing.tenant]
        counts.open_requests -= 1
        counts.outcomes[timing.outcome] += 1
        was_served = timing.first_token_s is not None
        for key in _COUNTS:
            counts.ended_tokens[key.removesuffix("_tokens")] += getattr(timing, key) * was_served
        if timing.outcome is Outcome.FINISHED:
            for stage, seconds in timing.stages.items():
                self.metrics.stage.labels(stage).observe(seconds)


def _oldest_and_newest(in_order: list[_Item]) -> list[_Item]:
    """The oldest may be stuck, and the newest is the one that someone has just sent."""
    return in_order[:_SHOWN_OPEN] + in_order[_SHOWN_OPEN:][-_SHOWN_OPEN:]


def _losses(timing: Timing) -> dict[str, object]:
    facts = {"index": timing.index, "path": timing.path, "recovery_s": round(timing.recovery_s, 3)}
    return {"facts": facts}


def _outcome(error: BaseException | None) -> Outcome:
    if error is None:
        return Outcome.FINISHED
    is_fault = isinstance(error, Exception) and not isinstance(error, ClientLeft)
    return Outcome.FAILED if is_fault else Outcome.CANCELLED
