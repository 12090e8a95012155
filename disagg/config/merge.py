"""Merges the file, the environment and the flags into each package's own settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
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
_DEFAULT_SIZES = {"cpu": (64, 256), "cuda": (256, 8192)}  # max_batch_size and max_num_tokens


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
    workers: Mapping[Role, WorkerSettings]  # as on a CPU
    roles: Mapping[Role, Servers] = field(compare=False)  # as the user spelled them
    chooses_counts: bool  # The user has asked neither for any count, nor for a way to split.

    def worker(self, role: Role, device: str, has_fixed_state: bool = False) -> WorkerSettings:
        batch_size, num_tokens = _DEFAULT_SIZES[device]
        # Memory for a recurrent state or a sliding window is set aside for every batch slot.
        return _worker(self.roles[role], device, 64 if has_fixed_state else batch_size, num_tokens)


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
    if context.num_instances and context.batch_invariant != generation.batch_invariant:
        raise SetupError("batch_invariant differs by role. Set it at the top of the config.")
    local_tokens = file.conditional_disagg_config.max_local_prefill_length
    roles = {Role.CONTEXT: context, Role.GENERATION: generation}
    sections = file.context_servers, file.generation_servers
    has_counts = {flags.context, flags.generation} != {None} or any(
        s.model_fields_set for s in sections
    )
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
        {role: keys.num_instances for role, keys in roles.items()},
        {role: _worker(keys, "cpu", *_DEFAULT_SIZES["cpu"]) for role, keys in roles.items()},
        roles,
        not (has_counts or flags.split == "always" or local_tokens is not None),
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


def _worker(keys: Servers, device: str, batch_size: int, num_tokens: int) -> WorkerSettings:
    cache, transceiver = keys.kv_cache_config, keys.cache_transceiver_config
    asked, graphs = keys.cuda_graph_config, None
    if asked:
        graphs = Graphs(
            tuple(asked.batch_sizes or ()),
            asked.max_batch_size,
            asked.enable_padding,
            asked.max_num_tokens,
        )
    return WorkerSettings(
        device=device,
        dtype=keys.dtype,
        max_batch_size=keys.max_batch_size or batch_size,
        max_num_tokens=keys.max_num_tokens or num_tokens,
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
        itl_goal_s=keys.itl_goal_ms / 1000 if keys.itl_goal_ms else None,
        batch_invariant=keys.batch_invariant,
    )
