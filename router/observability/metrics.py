"""The series of /metrics: what this router counts, added to what the others have counted.

Requests and tokens are counted for each tenant, and added up over the tenants that a viewer sees.
The histograms are too large to keep for each tenant and tell every router, so they are totals.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import prometheus_client
from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.dispatch.cluster import Cluster
from router.dispatch.reasons import Reason
from router.observability import worker_metrics
from router.observability.timing import Outcome
from router.observability.viewer import EVERYTHING, Viewer
from router.settings import ANONYMOUS

_Labels = tuple[tuple[str, str], ...]
Sample = tuple[str, str, _Labels, float]  # its family, its own name, its labels and its value

_WAITS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 30, 60, 120, 300)
_ITL_S = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5, math.inf)
_ENDINGS = (Outcome.FINISHED, Outcome.CANCELLED, Outcome.FAILED)
# A request counts by its first leg, which is never a retry or a migration.
_FIRST_REASONS = [reason for reason in Reason if reason not in (Reason.RETRY, Reason.MIGRATION)]
# The families whose series keep the label `tenant` when they are exported.
_NAMING_TENANTS = ("disagg_tenant_requests", "disagg_tenant_tokens")


@dataclass(slots=True)
class TenantCounts:
    """Some change with every token, so they do without the library's locks."""

    open_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    reasons: Counter[Reason] = field(default_factory=Counter)  # of each request's first leg
    ended_tokens: Counter[str] = field(default_factory=Counter)  # of ended requests, by kind
    errors: Counter[int] = field(default_factory=Counter)  # by HTTP status


@dataclass
class _Scrape(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, cluster: Cluster, model_name: str) -> None:
        prometheus_client.disable_created_metrics()
        self.elsewhere: list[tuple[list[Sample], bool]] = []  # each router's, and whether it lives
        self.tenants = defaultdict[str, TenantCounts](TenantCounts)
        self.ttft = _seconds("first_token", "Time to first token (TTFT), from arrival.")
        self.stage = _seconds("stage", "Each stage of a finished request.", "stage")
        self._cluster = cluster
        self._model_name = model_name
        self._process = prometheus_client.ProcessCollector(registry=None)
        self._itl_counts = [0] * len(_ITL_S)
        self._itl_sum_s = 0.0

    def observe_itl(self, itl_s: float) -> None:
        self._itl_counts[bisect.bisect_left(_ITL_S, itl_s)] += 1
        self._itl_sum_s += itl_s

    def samples(self) -> list[Sample]:
        """This router's own."""
        return [
            (family.name, sample.name, tuple(sample.labels.items()), sample.value)
            for family in (*self._of_tenants(), *self._of_router(), _this_router())
            for sample in family.samples
        ]

    def render(self, viewer: Viewer = EVERYTHING) -> bytes:
        # Only a series that was seen at zero can rise, so every viewer has some counts.
        self.tenants.setdefault(viewer.only_tenant or ANONYMOUS.name, TenantCounts())
        registry = self._cluster.registry
        counted = self._added_up(viewer)
        families = [*counted.values(), worker_metrics.states(registry)]
        if viewer.sees_totals:
            still_open = counted["disagg_open_requests"].samples[0].value
            held = counted["disagg_held_requests"].samples[0].value
            families += worker_metrics.loads(registry)
            families += worker_metrics.for_gateways(registry, self._model_name, still_open, held)
            families += self._process.collect()
        return prometheus_client.generate_latest(_Scrape(families))

    def _added_up(self, viewer: Viewer) -> dict[str, Metric]:
        """Counters keep what dead routers counted, so that they never fall."""
        families = self._empty_families(viewer)
        totals = defaultdict[tuple[str, str, _Labels], float](float)
        for samples, is_alive in [(self.samples(), True), *self.elsewhere]:
            for family, name, labels, value in samples:
                tenant = dict(labels).get("tenant")
                if family not in families or not (tenant is None or viewer.sees(tenant)):
                    continue
                if family not in _NAMING_TENANTS:
                    labels = tuple(pair for pair in labels if pair[0] != "tenant")
                if is_alive or families[family].type != "gauge":
                    totals[family, name, labels] += value
        for (family, name, labels), value in totals.items():
            families[family].add_sample(name, dict(labels), value)
        return families

    def _empty_families(self, viewer: Viewer) -> dict[str, Metric]:
        seen = [*self._of_tenants(), _this_router()]
        if viewer.sees_totals:
            seen += self._of_router()
        return {
            family.name: Metric(family.name, family.documentation, family.type)
            for family in seen
            if viewer.sees_names or family.name not in _NAMING_TENANTS
        }

    def _of_tenants(self) -> list[Metric]:
        """Every series here has the label `tenant`."""

        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"disagg_{name}", meaning, labels=[*labels, "tenant"])

        meaning = "Requests in progress."
        still_open = GaugeMetricFamily("disagg_open_requests", meaning, labels=["tenant"])
        requests = counter("requests", "Requests that have ended.", "outcome")
        splits = counter("split_decisions", "Requests, by why they were split or not.", "reason")
        errors = counter("http_errors", "Answers with an error's status.", "status")
        prompt = counter("prompt_tokens", "Tokens of the prompts that were prefilled.")
        cached = counter("cached_tokens", "Prompt tokens found by prefix caching.")
        completion = counter("completion_tokens", "Tokens generated for clients.")
        recoveries = counter("recoveries", "Submissions made again after a failure.")
        ended = counter("tenant_requests", "Requests that have ended.")
        tokens = counter("tenant_tokens", "Of ended requests.", "kind")
        for tenant, counts in self.tenants.items():
            still_open.add_metric([tenant], counts.open_requests)
            prompt.add_metric([tenant], counts.prompt_tokens)
            cached.add_metric([tenant], counts.cached_tokens)
            completion.add_metric([tenant], counts.completion_tokens)
            recoveries.add_metric([tenant], self._cluster.dispatcher.recoveries_by_tenant[tenant])
            for outcome in _ENDINGS:
                requests.add_metric([outcome.value, tenant], counts.outcomes[outcome])
            for reason in _FIRST_REASONS:
                splits.add_metric([reason.value, tenant], counts.reasons[reason])
            for status, count in counts.errors.items():
                errors.add_metric([str(status), tenant], count)
            if counts.outcomes:
                ended.add_metric([tenant], counts.outcomes.total())
            for kind, count in counts.ended_tokens.items():
                tokens.add_metric([kind, tenant], count)
        of_requests = [still_open, requests, splits, errors, recoveries, ended]
        return [*of_requests, prompt, cached, completion, tokens]

    def _of_router(self) -> Iterator[Metric]:
        """These mix all tenants."""
        yield from self.ttft.collect()
        yield from self.stage.collect()
        held = self._cluster.shares.waiting
        yield GaugeMetricFamily("disagg_held_requests", "Those that wait for their share.", held)
        bounds = map(floatToGoString, _ITL_S)
        buckets = list(zip(bounds, itertools.accumulate(self._itl_counts), strict=True))
        meaning = "Inter-token latency (ITL)."
        yield HistogramMetricFamily("disagg_gap_seconds", meaning, buckets, self._itl_sum_s)


def _this_router() -> Metric:
    return GaugeMetricFamily("disagg_routers", "Router processes that are alive.", 1)


def _seconds(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"disagg_{name}_seconds", meaning, labels, registry=None, buckets=_WAITS_S)
