"""The keys of the config file. They follow TensorRT-LLM's disaggregated server."""

import re
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from router.request import listed

# TensorRT-LLM's keys that cannot change an answer, and have nothing to tune here.
MEANINGLESS = set(
    """
    agent_bounce_buffer_enable agent_bounce_params allow_request_chat_template allreduce_strategy
    attention_dp_config attention_dp_events_gather_period_ms attn_backend backend build_config
    copy_on_partial_reuse cp_config disable_flashinfer_sampling enable_autotuner
    enable_cache_transceiver enable_chunked_prefill enable_client_io_during_gpu_wait
    enable_iter_perf_stats enable_lm_head_tp_in_adp enable_partial_reuse enable_trtllm_sampler
    env_overrides event_buffer_max_size gather_generation_logits gen_prompt_tail_tokens
    gen_strip_message_history gen_tokids_ctxbytes gpus_per_node guided_decoding_backend
    kv_cache_bounce_size_mb kv_transfer_sender_future_timeout_ms max_beam_width max_input_len
    max_retries max_tokens_in_buffer max_util_for_resume moe_backend moe_config
    moe_expert_parallel_size moe_tensor_parallel_size node_id num_postprocess_workers num_workers
    onboard_blocks perf_metrics_max_requests perf_metrics_output_dir print_iter_log
    pytorch_backend_config return_perf_metrics sampler_type schedule_style scheduler_config
    secondary_offload_min_priority stream_interval torch_compile_config track_routed_blocks
    transceiver_runtime trust_remote_code urls use_kv_cache_manager_v2 use_tokens use_torch_sampler
    use_uvm
    """.split()
)
# Its and vLLM's tuning of speculation. Here every draft is checked exactly, and sized by its cost.
MEANINGLESS |= set(
    """
    acceptance_rate_threshold acceptance_rate_window_size allow_advanced_sampling attention_backend
    disable_by_batch_size disable_padded_drafter_batch draft_len_schedule draft_sample_method
    draft_tensor_parallel_size dynamic_tree_max_topK eagle3_one_model eagle_choices enforce_eager
    is_keep_all is_public_pool is_use_oldest max_concurrency max_matching_ngram_size
    max_total_draft_tokens mtp_eagle_one_model num_speculative_tokens_per_batch_size
    prompt_lookup_max prompt_lookup_min rejection_sample_method relaxed_delta relaxed_topk
    speculative_token_tree use_dynamic_tree use_mtp_vanilla use_rejection_sampling
    use_relaxed_acceptance_for_thinking
    """.split()
)

# TensorRT-LLM's keys for features that we lack, with the values that ask for nothing.
IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "context_parallel_size": (1,),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
}

# TensorRT-LLM's choices that are not built here, and the nearest that is. None changes an answer.
STAND_INS = {
    ("backend", "mooncake"): "default",
    ("backend", "mpi"): "default",
    ("backend", "v2"): "default",
    ("decoding_type", "suffix"): "NGram",
    ("type", "conversation"): "kv_cache_aware",
}

Fraction = Annotated[float, Field(gt=0, le=1)]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
    OTHER_NAMES: ClassVar[dict[str, str]] = {}  # vLLM's, and TensorRT-LLM's older ones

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
    dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], Lower] = "auto"


class Transceiver(Section):
    backend: Annotated[Literal["default", "nixl", "ucx"], Lower] = "default"
    mode: Annotated[Literal["async", "sync"], Lower] = "async"
    kv_transfer_timeout_ms: PositiveInt = 60_000


class CudaGraphs(Section):
    enable_padding: bool = True
    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0
    max_num_tokens: NonNegativeInt | None = None


def _drafter(name: object) -> object:
    word = str(name).lower().replace("_", "").strip("[]")
    kinds: dict[str, str | tuple[str, ...]] = {
        "NGram": ("ngram", "auto"),
        "DraftTarget": "draft",
        "Eagle3": "eagle",
    }
    return (
        "MTP"
        if word.endswith("mtp")
        else next((k for k in kinds if word.startswith(kinds[k])), name)
    )


class Speculative(Section):
    OTHER_NAMES: ClassVar = {
        "method": "decoding_type",
        **dict.fromkeys(("num_speculative_tokens", "num_nextn_predict_layers"), "max_draft_len"),
        "prompt_lookup_num_tokens": "max_draft_len",
        **dict.fromkeys(("model", "speculative_model_dir"), "speculative_model"),
        "pytorch_weights_path": "speculative_model",
    }

    decoding_type: Annotated[
        Literal["NGram", "DraftTarget", "MTP", "Eagle3"] | None, BeforeValidator(_drafter)
    ] = None
    max_draft_len: NonNegativeInt | None = None
    speculative_model: str | None = None


class Router(Section):
    type: Literal["load_balancing", "round_robin", "kv_cache_aware"] = "kv_cache_aware"


class WorkerKeys(Section):
    """These stand at the top for both roles, or under one role, which wins."""

    router: Router = Router()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Annotated[Literal["int8", "int4", "fp8"] | None, Lower] = None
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
    use_cuda_graph: bool = True
    speculative_config: Speculative | None = Speculative()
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


class TenantKeys(Section):
    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    api_key: str | None = None
    api_key_env: str | None = None
    weight: float = Field(default=1, ge=0.001, le=1000)
    private_cache: bool = True


def _host(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", text.lower(), re.ASCII):
        raise ValueError("it should be NAME or NAME:PORT, with no scheme, path or wildcard")
    return text.lower()


Host = Annotated[str, pydantic.AfterValidator(_host)]


class File(WorkerKeys):
    model: str | None = None
    revision: str | None = None
    served_model_name: Annotated[list[str] | None, BeforeValidator(listed)] = None
    tokenizer: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, object] | None = None
    reasoning_parser: str | None = None
    hostname: str = "127.0.0.1"
    allowed_hosts: Annotated[list[Host], BeforeValidator(listed)] = []
    port: int = Field(8000, ge=0, le=65535)
    routers: int | None = Field(default=None, ge=1, le=64)
    router_nodes: list[str] = []
    admin_key: str | None = None
    tenants: list[TenantKeys] = []
    metrics_without_key: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"] | None, Lower] = None
    log_format: Annotated[Literal["text", "json"], Lower] = "text"
    ttft_goal_ms: float | None = Field(default=None, gt=0)
    max_open_choices: PositiveInt = 1024
    drain_timeout_ms: NonNegativeInt = 30_000
    allow_special_tokens_in_messages: bool = False
    cpus_per_rank: float = Field(default=1, ge=0.01)
    otlp_config: Otlp = Otlp()
    recovery_config: Recovery = Recovery()
    conditional_disagg_config: Conditional = Conditional()
    context_servers: Servers = Servers()
    generation_servers: Servers = Servers()
