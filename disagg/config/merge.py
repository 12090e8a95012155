"""Merges the file, the environment and the flags into each package's own settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disagg.config.file import check, read
from disagg.config.keys import File, Servers, Speculative, WorkerKeys
from disagg.config.overrides import overrides
from disagg.flags import Flags
from router.settings import Pairing, RouterSettings, Tenant, TextSettings
from workers.protocol import Role
from workers.settings import (
    LONGEST_DRAFT,
    DecodingType,
    Graphs,
    SetupError,
    Speculation,
    TransferMode,
    WorkerSettings,
)

API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "DISAGG_API_KEY", "DISAGG_ADMIN_KEY"
CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "quantization": ("int8", "int4", "fp8"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    "device": ("auto", "cpu", "cuda"),
    "transfer": ("async", "sync"),
    "split": ("auto", "always"),
    "log_level": ("debug", "info", "warning", "error"),
    "log_format": ("text", "json"),
}
_DEFAULT_SIZES = {"cpu": (64, 256), "cuda": (256, 8192)}  # max_batch_size and max_num_tokens


@dataclass(frozen=True)
class Config:
    model: str
    revision: str | None
    names: tuple[str, ...]  # that clients may call the model
    text: TextSettings
    host: str
    port: int
    routers: int | None  # on this machine, and on each of the next; None follows the hardware
    router_nodes: tuple[str, ...]
    log_level: str | None
    log_format: str
    ray_address: str | None
    device: str
    cpus_per_rank: float
    router: RouterSettings
    counts: Mapping[Role, int]
    workers: Mapping[Role, WorkerSettings]  # as on a CPU
    roles: Mapping[Role, Servers] = field(compare=False)  # as the user spelled them
    chooses_counts: bool  # The user has asked neither for any count, nor for a way to split.

    @property
    def api_key(self) -> str | None:
        """Some key that the server takes."""
        return self.router.tenants[0].api_key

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
    wanted = check(overrides(flags), "the flags").model_dump(exclude_unset=True)
    file = File.model_validate(_merged(file.model_dump(exclude_unset=True), wanted))
    if not (model := file.model):
        raise SetupError("no model was named. Give a hub name or a folder, or set `model`.")
    context = _role_keys(file, file.context_servers, wanted)
    generation = _role_keys(file, file.generation_servers, wanted)
    # A draft model's KV cache is transferred too, so the two roles need the same one.
    drafters = _speculation(context.speculative_config), _speculation(generation.speculative_config)
    if any(each and each.has_model for each in drafters):
        context.speculative_config = generation.speculative_config
    if not generation.num_instances:
        raise SetupError("there must be a generation worker. For no split, use --context 0.")
    if context.num_instances and context.batch_invariant != generation.batch_invariant:
        raise SetupError("batch_invariant differs by role. Set it at the top of the config.")
    if file.router_nodes and not flags.ray_address:
        raise SetupError("router_nodes needs a Ray cluster. Give --ray-address.")
    local_tokens = file.conditional_disagg_config.max_local_prefill_length
    roles = {Role.CONTEXT: context, Role.GENERATION: generation}
    sections = file.context_servers, file.generation_servers
    has_counts = any(section.model_fields_set for section in sections)
    tenants, admin_key = _keys(file, flags)
    text = TextSettings(
        tokenizer=file.tokenizer,
        chat_template=file.chat_template,
        template_kwargs=file.default_chat_template_kwargs or {},
        trust_messages=file.allow_special_tokens_in_messages,
        assumes_thinking=bool(file.reasoning_parser),
    )
    router = RouterSettings(
        context_pairing=Pairing(context.router.type),
        generation_pairing=Pairing(generation.router.type),
        max_local_prefill_tokens={"always": 0, "auto": None, None: local_tokens}[flags.split],
        ttft_goal_s=file.ttft_goal_ms / 1000 if file.ttft_goal_ms else None,
        suspect_after_s=file.recovery_config.suspect_after_ms / 1000,
        replace_after_s=file.recovery_config.replace_after_ms / 1000,
        wait_for_worker_s=file.recovery_config.wait_for_worker_ms / 1000,
        max_open_choices=file.max_open_choices,
        otlp_traces_endpoint=file.otlp_config.otlp_traces_endpoint,
        drain_timeout_s=file.drain_timeout_ms / 1000,
        tenants=tenants,
        admin_key=admin_key,
        metrics_without_key=file.metrics_without_key,
        host=file.hostname,
        allowed_hosts=tuple(file.allowed_hosts),
    )
    return Config(
        model=model,
        revision=file.revision,
        names=tuple(file.served_model_name or [model]),
        text=text,
        host=file.hostname,
        port=file.port,
        routers=file.routers,
        router_nodes=tuple(file.router_nodes),
        log_level=file.log_level,
        log_format=file.log_format,
        ray_address=flags.ray_address,
        device=flags.device or "auto",
        cpus_per_rank=file.cpus_per_rank,
        router=router,
        counts={role: keys.num_instances for role, keys in roles.items()},
        workers={
            role: _worker(keys, "cpu", *_DEFAULT_SIZES["cpu"]) for role, keys in roles.items()
        },
        roles=roles,
        chooses_counts=not (has_counts or flags.split == "always" or local_tokens is not None),
    )


def _check_flags(flags: Flags) -> None:
    for name, choices in CHOICES.items():
        if (value := getattr(flags, name)) not in (None, *choices):
            raise SetupError(f"{name} cannot be {value!r}. Choose from {', '.join(choices)}.")
    for name, most in (("context", 1024), ("generation", 1024), ("port", 65535)):
        if (value := getattr(flags, name)) is not None and value not in range(most + 1):
            raise SetupError(f"{name} cannot be {value!r}. Choose from 0 to {most}.")


def _keys(file: File, flags: Flags) -> tuple[tuple[Tenant, ...], str | None]:
    """The tenants, and the admin key. `--api-key` is the tenant `default`."""
    key = os.environ.get(API_KEY_VARIABLE) if flags.api_key is None else flags.api_key
    admin_key = os.environ.get(ADMIN_KEY_VARIABLE) if file.admin_key is None else file.admin_key
    tenants = [Tenant(api_key=key)] if key is not None or not file.tenants else []
    for each in file.tenants:
        if (each.api_key is None) == (each.api_key_env is None):
            raise SetupError(f"the tenant {each.name} needs one of api_key and api_key_env.")
        if (own := os.environ.get(each.api_key_env) if each.api_key_env else each.api_key) is None:
            raise SetupError(f"the tenant {each.name} has no key: {each.api_key_env} is not set.")
        tenants.append(Tenant(each.name, own, each.weight, each.private_cache))
    keys = [key for key in (admin_key, *(t.api_key for t in tenants)) if key is not None]
    # An empty one is mostly a shell variable that was never set, and must not open the server.
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise SetupError("the API key must be printable ASCII without spaces, and not empty.")
    if len(set(keys)) < len(keys) or len({"admin", *(t.name for t in tenants)}) <= len(tenants):
        raise SetupError("each tenant needs a key and a name of its own, other than the admin's.")
    return tuple(tenants), admin_key


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key within a section."""
    keys: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        both_sections = isinstance(value, dict) and isinstance(keys.get(key), dict)
        is_whole = key == "speculative_config" and {*(value or ())} - {"max_draft_len"}
        keys[key] = keys[key] | value if both_sections and not is_whole else value
    return keys


def _role_keys(file: File, role: Servers, wanted: dict[str, Any]) -> Servers:
    """Later sources win: the top of the file, the role, the environment, the flags."""
    top = file.model_dump(include=set(WorkerKeys.model_fields), exclude_unset=True)
    flags = {key: value for key, value in wanted.items() if key in WorkerKeys.model_fields}
    return Servers.model_validate(_merged(top, role.model_dump(exclude_unset=True), flags))


def _speculation(keys: Speculative | None) -> Speculation | None:
    if keys is None or keys.max_draft_len == 0:
        return None
    name = (keys.speculative_model or "ngram").lower().strip("[]")
    guessed = "NGram" if name == "ngram" else "Eagle3" if "eagle" in name else "DraftTarget"
    kind = DecodingType(keys.decoding_type or guessed)
    needs_model = kind in (DecodingType.DRAFT_TARGET, DecodingType.EAGLE3)
    if needs_model and not keys.speculative_model:
        raise SetupError(f"speculative_config: {kind} needs a speculative_model.")
    if name != "ngram" and not needs_model:
        raise SetupError(f"speculative_config: {kind} takes no speculative_model. Leave it out.")
    most = min(keys.max_draft_len or (8 if kind is DecodingType.NGRAM else 4), LONGEST_DRAFT)
    return Speculation(kind, most, keys.speculative_model if needs_model else None)


def _worker(keys: Servers, device: str, batch_size: int, num_tokens: int) -> WorkerSettings:
    cache, transceiver = keys.kv_cache_config, keys.cache_transceiver_config
    asked, graphs = keys.cuda_graph_config, None
    if asked and keys.use_cuda_graph:
        graphs = Graphs(
            tuple(asked.batch_sizes or ()),
            asked.max_batch_size,
            asked.enable_padding,
            asked.max_num_tokens,
        )
    return WorkerSettings(
        device=device,
        dtype=keys.dtype,
        quantization=keys.quantization,
        fp8_cache=cache.dtype != "auto",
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
        fabric_memory=cache.use_fabric_memory is True,
        itl_goal_s=keys.itl_goal_ms / 1000 if keys.itl_goal_ms else None,
        batch_invariant=keys.batch_invariant,
        speculation=_speculation(keys.speculative_config),
    )
