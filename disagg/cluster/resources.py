"""The machines that Ray offers, and how we divide them among ranks."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import ray
from ray._private.state import available_resources_per_node
from ray._private.utils import estimate_available_memory

from disagg.cluster import machine
from disagg.cluster.actor import probe_gpus
from disagg.cluster.blocking import in_thread
from disagg.cluster.cores import Cores
from disagg.cluster.placement import Need, Node, gpu_need, place
from disagg.cluster.replica import RankOptions, Replica
from disagg.config.merge import Config
from workers.protocol import Role
from workers.settings import RankResources, SetupError, WorkerSettings

log = logging.getLogger(__name__)

# The least that a rank takes before it can check its share of the memory.
_PROCESS_BYTES = 384 << 20
# How long Ray may take to report that a resource has been given back.
_REPORT_LAG_S = 3


class ResourceManager:
    def __init__(self, config: Config) -> None:
        """It blocks while Ray's head is away."""
        is_local = config.ray_address is None
        self._launching = asyncio.Lock()  # Two launches at once could choose the same room.
        self._memory_bytes: dict[str, int] = {}  # a rank's share, by node
        self._replicas: list[Replica] = []
        gpus = (ray.cluster_resources if is_local else ray.available_resources)().get("GPU", 0)
        device, free_share = _choose_device(config, gpus)
        if device == "cpu" and any(each.fabric_memory for each in config.workers.values()):
            log.warning("fabric memory needs a GPU, so the KV cache is in ordinary memory")
        self._config, self._device, self.counts = config, device, config.counts
        pair = sum(settings.ranks for settings in config.workers.values())
        if device == "cuda" and gpus < pair and config.chooses_counts:
            log.info(
                "With too few GPUs for a pair, one worker does prefill and decode. To have a pair "
                "share them, use --context 1."
            )
            self.counts = {Role.CONTEXT: 0, Role.GENERATION: 1}
        if device == "cuda":
            workers = [config.workers[role] for role, n in self.counts.items() for _ in range(n)]
            need, threads = gpu_need(workers, gpus), 1
        elif is_local:
            # We divide the cores ourselves, so that there may be more ranks than cores.
            need = Need(f"node:{ray.util.get_node_ip_address()}", 0.001)
            threads = len(machine.physical_cores())
        else:
            need = Need("CPU", config.cpus_per_rank)
            threads = math.ceil(config.cpus_per_rank)
        frozen_after_s = config.router.replace_after_s
        self._options = RankOptions(need, threads, frozen_after_s, is_local, free_share)
        self.cores = Cores() if is_local and device == "cpu" else None

    async def launch(self, workers: Mapping[str, Role]) -> list[Replica]:
        """Start the processes of all these workers, or refuse them all."""
        settings = [self._config.workers[role] for role in workers.values()]
        if self._options.is_local:
            _check_memory(sum(each.ranks for each in settings))
        async with self._launching:
            placed = await self._place(settings)
            replicas: list[Replica] = []
            try:
                for (name, role), nodes in zip(workers.items(), placed, strict=True):
                    replicas.append(await in_thread(Replica, name, role, nodes, self._options))
            except Exception:  # Ray's head has gone away, and those before would keep their room.
                await asyncio.gather(*(replica.end() for replica in replicas))
                raise
            self._replicas += replicas
        return replicas

    def settings(self, replica: Replica, has_fixed_state: bool) -> WorkerSettings:
        return self._config.worker(replica.role, self._device, has_fixed_state)

    @property
    def usual_routers(self) -> int:
        """One router keeps up with about one GPU, and needs a core that no rank does."""
        gpus = math.ceil(sum(len(r.nodes) for r in self._replicas) * self._options.need.amount)
        return (
            max(1, min(gpus, len(machine.physical_cores()) // 4, 8))
            if self._device == "cuda"
            else 1
        )

    async def allot(self, replicas: Sequence[Replica]) -> list[list[RankResources]]:
        """Wait for their processes, and give them cores. Returns the share of each one's ranks."""
        await asyncio.gather(*(replica.handshake() for replica in replicas))
        ranks = [pair for r in replicas for pair in zip(r.nodes, r.handshakes, strict=True)]
        counts = Counter(node for node, _ in ranks)
        shares = {node: handshake.free_memory_bytes // counts[node] for node, handshake in ranks}
        self._share_cores()
        # Never exceed the first share: memory that looks free later may be an unfilled KV cache.
        memory = {
            n: min(size, self._memory_bytes.setdefault(n, size)) for n, size in shares.items()
        }
        sharers = Counter(key for replica in self._replicas for key in self._weight_keys(replica))
        threads = self._options.threads
        return [
            [
                RankResources(threads, memory[key[0]], r.gpu_share, sharers[key])
                for key in self._weight_keys(r)
            ]
            for r in replicas
        ]

    def _weight_keys(self, replica: Replica) -> list[tuple[str, object]]:
        """For each rank, its node, and what decides which weights it holds."""
        s = self._config.workers[replica.role]
        layout = s.tensor_parallel, s.pipeline_parallel, s.attention_dp
        return [(node, (rank, layout)) for rank, node in enumerate(replica.nodes)]

    async def end(self, replica: Replica) -> None:
        self._replicas.remove(replica)
        await replica.end()
        self._share_cores()

    def _share_cores(self) -> None:
        if self.cores:
            replicas = sorted(self._replicas, key=lambda replica: replica.name)
            self.cores.divide([h.contact.pid for replica in replicas for h in replica.handshakes])

    async def _place(self, settings: Sequence[WorkerSettings]) -> list[list[str]]:
        deadline_s = time.monotonic() + (0 if self._options.is_local else _REPORT_LAG_S)
        while time.monotonic() < deadline_s:
            with contextlib.suppress(SetupError):
                return place(settings, self._options.need, await self._nodes())
            await asyncio.sleep(0.1)
        return place(settings, self._options.need, await self._nodes())

    async def _nodes(self) -> list[Node]:
        """Ray's report of what is free lags, so we go by our own count wherever we can."""
        need = self._options.need
        reports = await in_thread(available_resources_per_node)
        nodes = await in_thread(ray.nodes)
        total: dict[str, float] = defaultdict(float)
        free: dict[str, float] = defaultdict(float)
        for node in (node for node in nodes if node["Alive"]):
            address = node["NodeManagerAddress"]
            total[address] += node["Resources"].get(need.resource, 0)
            free[address] += reports.get(node["NodeID"], {}).get(need.resource, 0)
        ranks = Counter(address for replica in self._replicas for address in replica.nodes)
        left = {address: max(0, total[address] - ranks[address] * need.amount) for address in total}
        if self._options.is_local:  # No other job takes any.
            free = left
        return [Node(address, min(left[address], free[address])) for address in sorted(total)]


def _choose_device(config: Config, free_gpus: float) -> tuple[str, float]:
    """Also returns the part of a GPU's memory that the workers on it may divide."""
    if config.device == "cpu":
        return "cpu", 1.0
    usable = ray.cluster_resources().get("GPU") and not version("torch").endswith("+cpu")
    reason, free_share = None, 1.0
    if usable and config.ray_address is None:
        # Ray also counts GPUs that are too old, and torch stays out of this process.
        probe = ray.remote(num_cpus=0, num_gpus=free_gpus)(probe_gpus)
        reason, free_share = ray.get(probe.remote())
    if usable and not reason:
        return "cuda", free_share
    if config.device == "cuda":
        why = f": {reason}" if reason else ""
        raise SetupError(f"there is no GPU here that torch can use{why}. Use --device cpu.")
    if reason:
        log.warning("Serving on the CPU: %s", reason)
    return "cpu", 1.0


def _check_memory(ranks: int) -> None:
    """Nothing else limits the ranks on a CPU, and too many would kill those that are serving."""
    free_bytes = estimate_available_memory()
    if ranks * _PROCESS_BYTES > free_bytes:
        raise SetupError(
            f"too little memory: {free_bytes / 2**30:.2f} GiB is free, which is room for at most "
            f"{free_bytes // _PROCESS_BYTES} more ranks, not {ranks}. Start fewer workers."
        )
