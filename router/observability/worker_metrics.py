"""The series of /metrics that are read from the workers' last reports, when someone asks."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from router.dispatch.registry import WorkerRegistry
from workers.protocol import Role

# A field of `Status`: its series after `disagg_worker_`, and what that measures.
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
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"disagg_worker_{name}", meaning, labels=["worker", "role"])
        for worker in registry.workers.values():
            family.add_metric([worker.id, worker.role], getattr(worker.status, field))
        yield family


def for_gateways(
    registry: WorkerRegistry, model_name: str, still_open: float, held: float
) -> Iterator[Metric]:
    """To a gateway, the whole cluster is one vLLM server."""
    statuses = [worker.status for worker in registry.workers.values() if worker.is_responsive]
    running = sum(status.running for status in statuses)
    waiting = sum(status.waiting for status in statuses) + held if statuses else still_open
    cache_use = max(_cache_use(registry, role) for role in Role)
    for name, meaning, value in (
        ("num_requests_running", "Sequences being prefilled or decoded.", running),
        ("num_requests_waiting", "Sequences that wait for a worker.", waiting),
        ("kv_cache_usage_perc", "Of the fuller role, from 0 to 1.", cache_use),
    ):
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        family.add_metric([model_name], value)
        yield family


def _cache_use(registry: WorkerRegistry, role: Role) -> float:
    statuses = [worker.status for worker in registry.ready(role)]
    blocks = sum(status.blocks_total for status in statuses)
    return sum(status.blocks_in_use for status in statuses) / max(1, blocks)
