"""Picks one worker of a role for a request, by its load and by what its prefix cache holds."""

import bisect
import itertools
from collections.abc import Callable
from functools import cached_property

from router.dispatch.registry import WorkerHandle
from router.settings import Pairing
from workers.protocol import WorkerInfo, block_hash, snapshot_hash

# A stream's load, in prefill tokens, unless it has fewer left to generate
STREAM_TOKENS = 256


class CacheMisses:
    """How much of one sequence each worker lacks."""

    def __init__(self, tokens: list[int], salt: bytes, info: WorkerInfo) -> None:
        """All workers have the same blocks and state, so `info` may be any worker's."""
        self._tokens = tokens
        self._salt = salt
        self._block_tokens = info.fingerprint.tokens_per_block
        self._is_recurrent = any(group.recurrent for group in info.fingerprint.state)
        self._first_key = block_hash(salt, tokens[: self._block_tokens])

    def to_receive(self, worker: WorkerHandle) -> int:
        """The tokens whose KV a transfer would have to bring it."""
        return len(self._tokens) - self._held_blocks(worker) * self._block_tokens

    def to_compute(self, worker: WorkerHandle) -> int:
        """The tokens that it would prefill. A recurrent state goes on only from a snapshot."""
        blocks = self._held_blocks(worker)
        if self._is_recurrent:
            while blocks and snapshot_hash(self._keys[blocks - 1]) not in worker.cached:
                blocks -= 1
        return len(self._tokens) - blocks * self._block_tokens

    def _held_blocks(self, worker: WorkerHandle) -> int:
        """How many leading blocks it has. A prefix is evicted from its end, so we can bisect."""
        if self._first_key not in worker.cached:
            return 0
        return bisect.bisect_left(self._keys, True, key=lambda key: key not in worker.cached)

    @cached_property
    def _keys(self) -> list[bytes]:
        size = self._block_tokens
        starts = range(0, len(self._tokens) - size, size)
        blocks = (self._tokens[start : start + size] for start in starts)
        return list(itertools.accumulate(blocks, block_hash, initial=self._salt))[1:]


def pick(
    workers: list[WorkerHandle],
    pairing: Pairing,
    missing_tokens: Callable[[WorkerHandle], int],
    stream_tokens: int,
) -> WorkerHandle:
    """The least loaded. Of equals, it is the one that was picked longest ago."""

    def load(worker: WorkerHandle) -> int:
        if pairing is Pairing.ROUND_ROBIN:
            return 0
        tokens = worker.prefill_tokens + worker.streams * stream_tokens
        if pairing is Pairing.KV_CACHE_AWARE:
            tokens += missing_tokens(worker)
        return tokens

    return min(workers, key=lambda worker: (load(worker), worker.last_picked))
