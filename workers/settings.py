"""What can be chosen about a worker. `disagg/config/keys.py` says which key sets each field."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

LONGEST_DRAFT = 16

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
QuantizationName = Literal["int8", "int4", "fp8"]


class SetupError(Exception):
    """A worker cannot start. The message is one line that says why, and what would work."""


class CheckpointError(SetupError):
    """The checkpoint is at fault, so trying again will not help until its files change."""


class TransferMode(StrEnum):
    ASYNC = "async"
    SYNC = "sync"


@dataclass(frozen=True)
class RankResources:
    """A rank's share of its machine."""

    threads: int
    memory_bytes: int
    gpu_share: float = 1.0  # of its GPU
    weight_sharers: int = 1  # on a CPU, how many ranks map the same copy of its weights


@dataclass(frozen=True)
class GraphSettings:
    """Which steps get a CUDA graph."""

    batch_sizes: tuple[int, ...] = ()  # If it is empty, we choose them, up to `max_batch_size`.
    max_batch_size: int = 0  # 0 is the worker's
    padding: bool = True  # whether a batch may use the graph of a larger one
    max_num_tokens: int | None = None  # of a step with prefill; None is the worker's


class DecodingType(StrEnum):
    NGRAM = "NGram"
    DRAFT_TARGET = "DraftTarget"
    MTP = "MTP"
    EAGLE3 = "Eagle3"


@dataclass(frozen=True)
class Speculation:
    kind: DecodingType
    max_draft_len: int
    model: str | None = None  # a hub name or a folder, for DraftTarget and Eagle3

    @property
    def has_model(self) -> bool:
        """Whether the drafter has weights and a KV cache."""
        return self.kind is not DecodingType.NGRAM

    @property
    def is_head(self) -> bool:
        """Whether the drafter reads the target's hidden states."""
        return self.has_model and self.kind is not DecodingType.DRAFT_TARGET


@dataclass(frozen=True)
class Balancing:
    """Expert-parallel load balancing (EPLB)."""

    window_steps: int = 1000  # whose tokens are counted
    interval_steps: int = 3000  # from one look at the counts to the next
    spare_experts: int = 0  # slots in each layer for copies of busy experts, over all ranks
    logs: bool = False  # whether each look says how even the load is


@dataclass(frozen=True)
class WorkerSettings:
    device: str = "cpu"
    dtype: DtypeName = "auto"
    quantization: QuantizationName | None = None  # to apply to an ordinary checkpoint as it loads
    fp8_cache: bool = False
    max_batch_size: int = 64
    max_num_tokens: int = 512
    max_seq_len: int | None = None
    overlap: bool = True
    cache_tokens: int | None = None
    tokens_per_block: int = 32
    block_reuse: bool = True
    host_cache_bytes: int = 0
    disk_cache_path: str | None = None
    disk_cache_bytes: int = 100 << 30
    rebalance: bool = False
    transfer_backend: str = "nixl"  # or "ucx"
    transfer_mode: TransferMode = TransferMode.ASYNC
    transfer_timeout_s: float = 60.0
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    attention_dp: bool = False
    dp_rank_width: int = 1  # With `attention_dp`, so many ranks divide the heads of each DP rank.
    expert_parallel: int | None = None  # None is `tensor_parallel`.
    balancing: Balancing | None = None
    graphs: GraphSettings | None = field(default_factory=GraphSettings)
    gpu_memory_fraction: float = 0.9
    fabric_memory: bool = False
    itl_goal_s: float | None = None  # None derives it from the measured decode step
    batch_invariant: bool = False
    speculation: Speculation | None = None
    enable_lora: bool = False
    max_loras: int = 8  # adapters on the device, and so in one batch
    max_lora_rank: int = 16
    max_cpu_loras: int = 32  # adapters that stay in host memory while no request needs them
    may_sleep: bool = False
    is_encoder: bool = False  # It loads only the vision tower.

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def uses_disk(self) -> bool:
        return bool(self.disk_cache_path and self.disk_cache_bytes and self.block_reuse)

    @property
    def dp_size(self) -> int:
        """How many DP ranks the worker has, each with a KV cache of its own."""
        return self.tensor_parallel // self.dp_rank_width if self.attention_dp else 1

    @property
    def expert_shares(self) -> int:
        """Into how many sets a layer's experts are divided."""
        return self.expert_parallel or self.tensor_parallel

    @property
    def expert_slices(self) -> int:
        """How many ranks hold the same set of experts, each with a slice of their width."""
        return self.tensor_parallel // self.expert_shares

    @property
    def balances_experts(self) -> bool:
        return self.balancing is not None and self.expert_shares > 1

    @property
    def batch_slots(self) -> int:
        """How many sequences a step can hold."""
        return min(self.max_batch_size * self.dp_size, self.max_num_tokens)
