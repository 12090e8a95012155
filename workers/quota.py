"""How much KV cache a worker gets. Its ranks agree in tokens, as their bytes per token differ."""

from dataclasses import dataclass

from transceiver.layout import Layout
from workers.kv.sizing import largest_quota, size_pools
from workers.settings import SetupError, WorkerSettings

# What a rank needs besides weights and pools. On a CPU, that is the interpreter, torch and a step's
# activations. On a GPU, where a step's are measured, it is graphs and the buffers of UCX.
RUNTIME_BYTES = 512 << 20
# A CPU's memory is shared with everything else on the machine, so by default we take little.
_CACHE_SHARE = 1 / 32


@dataclass(frozen=True)
class MemoryBudget:
    """One rank's memory, on the device that it computes on."""

    layout: Layout
    settings: WorkerSettings
    longest: int  # the longest sequence that the model and the user allow
    memory_bytes: int
    weight_bytes: int

    def propose(self) -> list[int]:
        """The quota that this rank would choose, and the most that it could hold."""
        settings = self.settings
        room = self._room()
        share = 1 if self._on_gpu else _CACHE_SHARE
        most = settings.cache_tokens or self.longest * settings.max_batch_size
        request_room = room if settings.max_seq_len else room // 2
        one_request = min(self.longest, self._fit(request_room, most))
        wanted = max(self._fit(int(room * share), most), one_request, self.layout.block_tokens)
        fits = self._fit(room, most)
        if settings.cache_tokens and self._on_gpu and fits:
            # As in TensorRT-LLM, the smaller of max_tokens and the memory fraction holds.
            return [min(settings.cache_tokens, fits), fits]
        return [settings.cache_tokens or wanted, fits]

    def accept(self, least: list[int]) -> int:
        """Given each proposal's minimum over the ranks, return the quota or refuse."""
        quota, fits = least
        if quota <= fits:
            return quota
        extents = size_pools(self.layout, self.settings, quota, self.longest).arena_extents
        cache_bytes = extents * self.layout.extent_bytes + self._host_bytes()
        slots = any(group.recurrent for group in self.layout.groups) and self._room() > 0
        advice = "Lower max_batch_size" if slots else "Free some memory"
        advice = f"Set kv_cache_config.max_tokens to at most {fits}" if fits else advice
        memory = "memory"
        other = "start fewer workers"
        if self._on_gpu:
            memory = "GPU memory"
            other = "raise free_gpu_memory_fraction or tensor_parallel_size"
        raise SetupError(
            f"too little {memory}: a process's share is {_gib(self.memory_bytes)}, and it needs "
            f"{_gib(self.weight_bytes)} for weights, {_gib(cache_bytes)} for KV cache and "
            f"{_gib(RUNTIME_BYTES)} to run. {advice}, or {other}."
        )

    @property
    def _on_gpu(self) -> bool:
        return self.settings.device == "cuda"

    def _host_bytes(self) -> int:
        return 0 if self._on_gpu else self.settings.host_cache_bytes // self.settings.ranks

    def _room(self) -> int:
        free = self.memory_bytes - self.weight_bytes - self._host_bytes() - RUNTIME_BYTES
        return int(free * self.settings.gpu_memory_fraction) if self._on_gpu else free

    def _fit(self, arena_bytes: int, most: int) -> int:
        return largest_quota(self.layout, self.settings, arena_bytes, most)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
