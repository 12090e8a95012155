"""Merges the file, the environment and the flags into each package's own settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from disagg.config.file import check, read
from disagg.config.keys import File, Servers, WorkerKeys
from disagg.flags import Flags
from router.settings import Pairing, RouterSettings
from workers.protocol import Role
from workers.settings import Graphs, SetupError, TransferMode, WorkerSettings

API_KEY_VARIABLE = "DISAGG_API_KEY"
CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "device": ("auto", "cpu", "cuda"),
    "transfer": ("async", "sync"),
    "split": ("auto", "always"),
}


@dataclass(frozen=True)
class Config:
    model: str
    host: str
    port: int
    api_key: str | None
    ray_address: str | None
    device: str
    cpus_per_rank: float
    router: RouterSettings
    counts: Mapping[Role, int]
    workers: Mapping[Role, WorkerSettings]


def load(flags: Flags) -> Config:
    _check_flags(flags)
    if isinstance(flags.config, Mapping | None):
        file = check(flags.config, "config")
    else:
        file = check(read(Path(flags.config)), str(flags.config))
    model = flags.model or file.model
    if not model:
        raise SetupError("no model was named. Give a hub name or a folder, or set `model`.")
    context = _role_keys(file, file.context_servers, flags.context, flags)
    generation = _role_keys(file, file.generation_servers, flags.generation, flags)
    if not generation.num_instances:
        raise SetupError("there must be a generation worker. For no split, use --context 0.")
    local_tokens = file.conditional_disagg_config.max_local_prefill_length
    return Config(
        os.fspath(model),
        flags.host or file.hostname,
        file.port if flags.port is None else flags.port,
        _api_key(flags),
        flags.ray_address,
        flags.device or "auto",
        file.cpus_per_rank,
        RouterSettings(
            Pairing(context.router.type),
            Pairing(generation.router.type),
            {"always": 0, "auto": None, None: local_tokens}[flags.split],
            file.recovery_config.suspect_after_ms / 1000,
            file.recovery_config.replace_after_ms / 1000,
            file.recovery_config.wait_for_worker_ms / 1000,
            file.max_open_choices,
            file.otlp_config.otlp_traces_endpoint,
            file.drain_timeout_ms / 1000,
            file.allow_special_tokens_in_messages,
        ),
        {Role.CONTEXT: context.num_instances, Role.GENERATION: generation.num_instances},
        {Role.CONTEXT: _worker(context), Role.GENERATION: _worker(generation)},
    )


def _check_flags(flags: Flags) -> None:
    for name, choices in CHOICES.items():
        if (value := getattr(flags, name)) not in (None, *choices):
            raise SetupError(f"{name} cannot be {value!r}. Choose from {', '.join(choices)}.")
    for name, most in (("context", 1024), ("generation", 1024), ("port", 65535)):
        if (value := getattr(flags, name)) is not None and value not in range(most + 1):
            raise SetupError(f"{name} cannot be {value!r}. Choose from 0 to {most}.")


def _api_key(flags: Flags) -> str | None:
    key = os.environ.get(API_KEY_VARIABLE) if flags.api_key is None else flags.api_key
    # An empty one is mostly a shell variable that was never set, and must not open the server.
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise SetupError("the API key must be printable ASCII without spaces, and not empty.")
    return key


def _role_keys(file: File, role: Servers, count: int | None, flags: Flags) -> Servers:
    """Later sources win: the top of the file, the role, the environment, the flags."""
    keys = file.model_dump(include=set(WorkerKeys.model_fields), exclude_unset=True)
    for key, value in role.model_dump(exclude_unset=True).items():
        both_sections = isinstance(value, dict) and isinstance(keys.get(key), dict)
        keys[key] = keys[key] | value if both_sections else value
    keys = Servers.model_validate(keys).model_dump()
    transceiver, cache = keys["cache_transceiver_config"], keys["kv_cache_config"]
    if os.environ.get("TRTLLM_DISABLE_KV_CACHE_TRANSFER_OVERLAP") == "1":
        transceiver["mode"] = "sync"
    if os.environ.get("TRTLLM_KVCACHE_POOL_USE_FABRIC_MEMORY") == "1":
        cache["use_fabric_memory"] = True
    transceiver["mode"] = flags.transfer or transceiver["mode"]
    keys["dtype"] = flags.dtype or keys["dtype"]
    keys["num_instances"] = keys["num_instances"] if count is None else count
    return Servers.model_validate(keys)


def _worker(keys: Servers) -> WorkerSettings:
    cache, transceiver = keys.kv_cache_config, keys.cache_transceiver_config
    asked, graphs = keys.cuda_graph_config, None
    if asked:
        graphs = Graphs(tuple(asked.batch_sizes or ()), asked.max_batch_size, asked.enable_padding)
    return WorkerSettings(
        dtype=keys.dtype,
        max_batch_size=keys.max_batch_size,
        max_num_tokens=keys.max_num_tokens,
        max_seq_len=keys.max_seq_len,
        overlap=not keys.disable_overlap_scheduler,
        cache_tokens=cache.max_tokens,
        tokens_per_block=cache.tokens_per_block,
        block_reuse=cache.enable_block_reuse,
        host_cache_bytes=cache.host_cache_size,
        rebalance=cache.enable_kv_pool_rebalance,
        transfer_backend="ucx" if transceiver.backend == "ucx" else "nixl",
        transfer_mode=TransferMode(transceiver.mode),
        transfer_timeout_s=transceiver.kv_transfer_timeout_ms / 1000,
        tensor_parallel=keys.tensor_parallel_size,
        pipeline_parallel=keys.pipeline_parallel_size,
        attention_dp=keys.enable_attention_dp,
        graphs=graphs,
        gpu_memory_fraction=cache.free_gpu_memory_fraction or keys.free_gpu_memory_fraction,
        fabric_memory=None if cache.use_fabric_memory == "auto" else cache.use_fabric_memory,
    )
