"""Times every prompt, and tells the metrics, the recent requests, the log and the traces."""

import itertools
import logging
import time
from collections import deque
from typing import TYPE_CHECKING

from msgspec import Struct

from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Job
from router.errors import ApiError, ClientLeft
from router.observability.metrics import Metrics
from router.observability.timing import Arrival, Outcome, Stopwatch, Timing
from workers.protocol import Token

if TYPE_CHECKING:
    from router.observability.traces import Traces

log = logging.getLogger(__name__)

KEPT_REQUESTS = 4096
_SHOWN_OPEN = 100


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

    def start(self, job: Job, index: int, arrival: Arrival) -> Stopwatch:
        stopwatch = Stopwatch(job, index, arrival, time.monotonic())
        job.on_prefill = lambda: stopwatch.mark_prefill(time.monotonic())
        self._open[stopwatch] = None
        self.metrics.open_requests += 1
        return stopwatch

    def mark(self, stopwatch: Stopwatch, token: Token, is_wanted: bool) -> None:
        """A token is not wanted if its request asked only for the prompt's logprobs."""
        metrics, now = self.metrics, time.monotonic()
        if stopwatch.ttft_s is None:
            metrics.ttft.observe(stopwatch.mark_first(token.cached_tokens, now))
            metrics.prompt_tokens.inc(stopwatch.prompt_tokens)
            metrics.cached_tokens.inc(token.cached_tokens)
        if (itl_s := stopwatch.mark(token.sample, now)) is not None:
            metrics.observe_itl(itl_s)
        stopwatch.completion_tokens += is_wanted
        metrics.completion_tokens += is_wanted

    def stop(self, stopwatch: Stopwatch, error: BaseException | None) -> None:
        """Only the first call for a stopwatch counts."""
        if stopwatch not in self._open:
            return
        del self._open[stopwatch]
        self.metrics.open_requests -= 1
        timing = stopwatch.read(_outcome(error), time.monotonic())
        self._ended.append((time.time(), timing))
        self.metrics.requests.labels(timing.outcome).inc()
        if timing.outcome is Outcome.FINISHED:
            for stage, seconds in timing.stages.items():
                self.metrics.stage.labels(stage).observe(seconds)
        if timing.outcome is Outcome.FAILED and timing.index == 0:
            # The text of an error that is not ours might quote the prompt.
            reason = error if isinstance(error, ApiError) else type(error).__name__
            log.warning("request %s failed: %s", timing.id, reason)
        elif timing.recoveries and timing.outcome is Outcome.FINISHED:
            log.warning("request %s was recovered on %s", timing.id, timing.decoded_by[-1])
        if self._traces:
            self._traces.send(timing, stopwatch.arrival)

    def recent(self, since: float) -> Recent:
        """What has ended after that Unix time, and the oldest of what is still open."""
        newest = itertools.takewhile(lambda ended: ended[0] > since, reversed(self._ended))
        oldest, now = itertools.islice(self._open, _SHOWN_OPEN), time.monotonic()
        ended = [timing for _, timing in newest][::-1]
        still_open = [stopwatch.read(Outcome.OPEN, now) for stopwatch in oldest]
        return Recent(ended, still_open, time.time())


def _outcome(error: BaseException | None) -> Outcome:
    if error is None:
        return Outcome.FINISHED
    is_fault = isinstance(error, Exception) and not isinstance(error, ClientLeft)
    return Outcome.FAILED if is_fault else Outcome.CANCELLED
