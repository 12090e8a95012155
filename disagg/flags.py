"""What a user can say on the command line, or to `disagg.serve`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flags:
    """The options of `disagg serve` and `disagg.serve`. None leaves the choice to the file."""

    model: str | os.PathLike[str] | None = None
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None
    context: int | None = None
    generation: int | None = None
    host: str | None = None
    port: int | None = None
    dtype: str | None = None
    device: str | None = None
    transfer: str | None = None
    split: str | None = None
    ray_address: str | None = None
    api_key: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    speculative_config: str | Mapping[str, Any] | None = None  # JSON, in which null turns it off
    revision: str | None = None
    served_model_name: str | Sequence[str] | None = None
    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    default_chat_template_kwargs: str | Mapping[str, Any] | None = None
    reasoning_parser: str | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    block_size: int | None = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool | None = None
    routers: int | None = None
    admin_key: str | None = None
    log_level: str | None = None
    log_format: str | None = None
    allowed_hosts: str | Sequence[str] | None = None
