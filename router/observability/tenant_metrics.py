"""The series of /metrics that a router counts for each tenant. Each has the label `tenant`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from router.dispatch.reasons import Reason
from router.observability.timing import RequestOutcome
from workers.protocol import Tier

# These families keep the label `tenant` in /metrics. The others are added up over the tenants.
FAMILIES_THAT_NAME_TENANTS = (
    "disagg_tenant_requests",
    "disagg_tenant_tokens",
    "disagg_tenant_first_token_seconds",
    "disagg_tenant_request_seconds",
)

_ENDINGS = (RequestOutcome.FINISHED, RequestOutcome.CANCELLED, RequestOutcome.FAILED)
# A request counts by its first leg, which is never a retry or a migration.
_FIRST_REASONS = [reason for reason in Reason if reason not in (Reason.RETRY, Reason.MIGRATION)]


@dataclass(slots=True)
class TenantCounts:
    """Plain integers, since some change with every token and prometheus_client's take a lock."""

    open_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: Counter[Tier] = field(default_factory=Counter)
    completion_tokens: int = 0
    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    reasons: Counter[Reason] = field(default_factory=Counter)  # of each request's first leg
    ended_tokens: Counter[str] = field(default_factory=Counter)  # of ended requests, by kind
    errors: Counter[int] = field(default_factory=Counter)  # by HTTP status


def families(tenants: Mapping[str, TenantCounts], recoveries: Counter[str]) -> Iterator[Metric]:
    """Both arguments are by tenant."""
    yield from _request_families(tenants, recoveries)
    yield from _token_families(tenants)
    yield from _families_that_name_tenants(tenants)


def _request_families(
    tenants: Mapping[str, TenantCounts], recoveries: Counter[str]
) -> list[Metric]:
    in_progress = GaugeMetricFamily(
        "disagg_open_requests", "Requests in progress.", labels=["tenant"]
    )
    ended = _counter("requests", "Requests that have ended.", "outcome")
    splits = _counter("split_decisions", "Requests, by why they were split or not.", "reason")
    errors = _counter("http_errors", "Answers with an error's status.", "status")
    recovered = _counter("recoveries", "Submissions made again after a failure.")
    for tenant, counts in tenants.items():
        in_progress.add_metric([tenant], counts.open_requests)
        recovered.add_metric([tenant], recoveries[tenant])
        for outcome in _ENDINGS:
            ended.add_metric([outcome.value, tenant], counts.outcomes[outcome])
        for reason in _FIRST_REASONS:
            splits.add_metric([reason.value, tenant], counts.reasons[reason])
        for status, count in counts.errors.items():
            errors.add_metric([str(status), tenant], count)
    return [in_progress, ended, splits, errors, recovered]


def _token_families(tenants: Mapping[str, TenantCounts]) -> list[Metric]:
    prompt = _counter("prompt_tokens", "Tokens of the prompts that were prefilled.")
    cached = _counter("cached_tokens", "Prompt tokens found by prefix caching.")
    by_tier = _counter("cached_tokens_by_tier", "Cached prompt tokens, by their source.", "tier")
    completion = _counter("completion_tokens", "Tokens generated for clients.")
    for tenant, counts in tenants.items():
        prompt.add_metric([tenant], counts.prompt_tokens)
        cached.add_metric([tenant], counts.cached_tokens.total())
        for tier in Tier:
            by_tier.add_metric([tier.value, tenant], counts.cached_tokens[tier])
        completion.add_metric([tenant], counts.completion_tokens)
    return [prompt, cached, by_tier, completion]


def _families_that_name_tenants(tenants: Mapping[str, TenantCounts]) -> list[Metric]:
    requests = _counter("tenant_requests", "Requests that have ended.")
    tokens = _counter("tenant_tokens", "Of ended requests.", "kind")
    for tenant, counts in tenants.items():
        if counts.outcomes:
            requests.add_metric([tenant], counts.outcomes.total())
        for kind, count in counts.ended_tokens.items():
            tokens.add_metric([kind, tenant], count)
    return [requests, tokens]


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"disagg_{name}", meaning, labels=[*labels, "tenant"])
