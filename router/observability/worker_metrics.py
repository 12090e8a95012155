"""The series of /metrics that are read from the workers' last reports, when someone asks."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from router.dispatch.registry import WorkerRegistry
from workers.protocol import Role

# For each field of `Status`: its series' name after `disagg_worker_`, and its help text.
_SERIES = {
    "running": ("running", "Sequences being prefilled or decoded."),
    "waiting": ("waiting", "Sequences waiting for KV blocks or a batch slot."),
    "blocks_total": ("blocks", "Blocks in the KV cache."),
    "blocks_in_use": ("blocks_in_use", "KV cache blocks held or in quarantine."),
    "slots_in_use": ("slots_in_use", "Recurrent state slots held."),
    "transfers_in_flight": ("transfers_in_flight", "KV transfers open, in either direction."),
    "transfers_failed": ("transfers_failed_total", "Failed KV receives."),
    "bytes_sent": ("bytes_sent_total", "Bytes sent in KV transfers."),
    "bytes_received": ("bytes_received_total", "Bytes received in KV transfers."),
    "tokens_computed": ("tokens_computed_total", "Tokens run in the model."),
    "preemptions": ("preemptions_total", "Sequences that lost their KV blocks to older ones."),
    "draft_tokens": ("draft_tokens_total", "Drafted tokens that the model checked."),
    "accepted_tokens": ("accepted_tokens_total", "Drafted tokens that were right."),
}


def states(registry: WorkerRegistry) -> Metric:
    meaning = "1 for the state that a worker is in."
    family = GaugeMetricFamily("disagg_worker_state", meaning, labels=["worker", "role", "state"])
    for worker in registry.workers.values():
        family.add_metric([worker.id, worker.role, worker.state], 1)
    return family


def loads(registry: WorkerRegistry) -> Iterator[Metric]:
    for field, (name, meaning) in _SERIES.items():
        family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_type(f"disagg_worker_{name}", meaning, labels=["worker", "role"])
        for worker in registry.workers.values():
            family.add_metric([worker.id, worker.role], getattr(worker.status, field))
        yield family


def for_gateways(
    registry: WorkerRegistry, model_name: str, open_requests: float, held_requests: float
) -> Iterator[Metric]:
    """The gauges that inference gateways read from vLLM. The cluster counts as one server."""
    statuses = [worker.status for worker in registry.workers.values() if worker.is_responsive]
    running = sum(status.running for status in statuses)
    if statuses:
        waiting = sum(status.waiting for status in statuses) + held_requests
    else:
        waiting = open_requests  # No worker answers, so every request waits.
    cache_use = max(_cache_use(registry, role) for role in Role)
    gauges = [
        ("num_requests_running", "Sequences being prefilled or decoded.", running),
        ("num_requests_waiting", "Sequences that wait for a worker.", waiting),
        ("kv_cache_usage_perc", "Of the fuller role, from 0 to 1.", cache_use),
    ]
    for name, meaning, value in gauges:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        family.add_metric([model_name], value)
        yield family


def _cache_use(registry: WorkerRegistry, role: Role) -> float:
    statuses = [worker.status for worker in registry.ready(role)]
    blocks = sum(status.blocks_total for status in statuses)
    blocks_in_use = sum(status.blocks_in_use for status in statuses)
    return blocks_in_use / blocks if blocks else 0
