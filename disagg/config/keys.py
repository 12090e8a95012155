"""The keys of the config file. They follow TensorRT-LLM's disaggregated server."""

from collections.abc import Callable
from typing import Annotated, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

# TensorRT-LLM's keys that cannot change an answer, and have nothing to tune here.
MEANINGLESS = {
    "allow_request_chat_template", "allreduce_strategy", "attention_dp_config",
    "attention_dp_events_gather_period_ms", "attn_backend", "backend", "build_config",
    "copy_on_partial_reuse", "disable_flashinfer_sampling", "enable_autotuner",
    "enable_cache_transceiver", "enable_chunked_prefill", "enable_iter_perf_stats",
    "enable_lm_head_tp_in_adp", "enable_partial_reuse", "event_buffer_max_size",
    "gather_generation_logits", "gen_strip_message_history", "gen_tokids_ctxbytes", "gpus_per_node",
    "guided_decoding_backend", "kv_transfer_sender_future_timeout_ms", "max_beam_width",
    "max_input_len", "max_retries", "max_tokens_in_buffer", "max_util_for_resume", "moe_config",
    "moe_expert_parallel_size", "moe_tensor_parallel_size", "node_id", "num_postprocess_workers",
    "num_workers", "onboard_blocks", "perf_metrics_max_requests", "perf_metrics_output_dir",
    "print_iter_log", "return_perf_metrics", "schedule_style", "scheduler_config",
    "secondary_offload_min_priority", "stream_interval", "torch_compile_config",
    "transceiver_runtime", "trust_remote_code", "urls", "use_cuda_graph", "use_kv_cache_manager_v2",
    "use_tokens", "use_uvm",
}  # fmt: skip

# TensorRT-LLM's keys for features that we lack, with the values that ask for nothing.
IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "context_parallel_size": (1,),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "speculative_config": (None,),
}

# TensorRT-LLM's choices that are not built here, and the nearest that is. None changes an answer.
STAND_INS = {
    ("backend", "mooncake"): "default",
    ("backend", "mpi"): "default",
    ("type", "conversation"): "kv_cache_aware",
}

Fraction = Annotated[float, Field(gt=0, le=1)]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _no_bool_for_a_number(cls, value: object, convert: Callable[[object], object]) -> object:
        """YAML reads `no` and `off` as false, which must not pass for 0."""
        converted = convert(value)
        if isinstance(value, bool) and not isinstance(converted, bool):
            raise ValueError("it should be a number")
        return converted


class KvCache(Section):
    max_tokens: PositiveInt | None = None
    tokens_per_block: int = Field(default=32, ge=1, le=1024)
    free_gpu_memory_fraction: Fraction | None = None
    enable_block_reuse: bool = True
    host_cache_size: NonNegativeInt = 0
    enable_kv_pool_rebalance: bool = False
    use_fabric_memory: Literal["auto"] | bool = "auto"
    dtype: Literal["auto"] = "auto"


class Transceiver(Section):
    backend: Annotated[Literal["default", "nixl", "ucx"], Lower] = "default"
    mode: Annotated[Literal["async", "sync"], Lower] = "async"
    kv_transfer_timeout_ms: PositiveInt = 60_000


class CudaGraphs(Section):
    enable_padding: bool = True
    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0
    max_num_tokens: NonNegativeInt | None = None


class Router(Section):
    type: Literal["load_balancing", "round_robin", "kv_cache_aware"] = "kv_cache_aware"


class WorkerKeys(Section):
    """These stand at the top for both roles, or under one role, which wins."""

    router: Router = Router()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    tensor_parallel_size: int = Field(default=1, ge=1, le=1024)
    pipeline_parallel_size: int = Field(default=1, ge=1, le=1024)
    enable_attention_dp: bool = False
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    itl_goal_ms: float | None = Field(default=None, gt=0)
    batch_invariant: bool = False
    max_seq_len: int | None = Field(default=None, ge=2)
    disable_overlap_scheduler: bool = False
    free_gpu_memory_fraction: Fraction = 0.9
    cuda_graph_config: CudaGraphs | None = CudaGraphs()
    kv_cache_config: KvCache = KvCache()
    cache_transceiver_config: Transceiver = Transceiver()


class Servers(WorkerKeys):
    num_instances: NonNegativeInt = 1


class Conditional(Section):
    max_local_prefill_length: NonNegativeInt | None = None


class Recovery(Section):
    suspect_after_ms: int = Field(default=5000, ge=1000)
    replace_after_ms: int = Field(default=20_000, ge=1000)
    wait_for_worker_ms: NonNegativeInt = 120_000


class Otlp(Section):
    otlp_traces_endpoint: str | None = None


class File(WorkerKeys):
    model: str | None = None
    hostname: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    max_open_choices: PositiveInt = 1024
    drain_timeout_ms: NonNegativeInt = 30_000
    allow_special_tokens_in_messages: bool = False
    cpus_per_rank: float = Field(default=1, ge=0.01)
    otlp_config: Otlp = Otlp()
    recovery_config: Recovery = Recovery()
    conditional_disagg_config: Conditional = Conditional()
    context_servers: Servers = Servers()
    generation_servers: Servers = Servers()
