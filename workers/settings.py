"""What can be chosen about a worker."""

from dataclasses import dataclass
from enum import StrEnum


class SetupError(Exception):
    """A worker cannot start. The message is one line that says why, and what would work."""


class TransferMode(StrEnum):
    ASYNC = "async"
    SYNC = "sync"


@dataclass(frozen=True)
class WorkerSettings:
    dtype: str = "auto"
    max_batch_size: int = 64
    max_num_tokens: int = 256
    max_seq_len: int | None = None
    overlap: bool = True
    cache_tokens: int | None = None
    tokens_per_block: int = 32
    block_reuse: bool = True
    host_cache_bytes: int = 0
    rebalance: bool = False
    transfer_mode: TransferMode = TransferMode.ASYNC
    transfer_timeout_s: float = 60.0
