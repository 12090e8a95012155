"""Picks one worker of a role for a request, by its load and by what its prefix cache holds."""

import bisect
import itertools
from collections.abc import Callable
from functools import cached_property

from router.dispatch.registry import WorkerHandle
from router.settings import Pairing
from workers.protocol import WorkerInfo, block_key, root_key, snapshot_key

# A stream's load, in prefill tokens, unless it has fewer left to generate
STREAM_TOKENS = 256


class _BlockKeys:
    """One sequence's keys, as the workers of one version compute them."""

    def __init__(self, tokens: list[int], salt: bytes, info: WorkerInfo) -> None:
        self._tokens = tokens
        self._block_tokens = info.fingerprint.tokens_per_block
        self._root = root_key(info.fingerprint, salt)
        self.first = block_key(self._root, tokens[: self._block_tokens])

    @cached_property
    def all(self) -> list[bytes]:
        size = self._block_tokens
        starts = range(0, len(self._tokens) - size, size)
        blocks = (self._tokens[start : start + size] for start in starts)
        return list(itertools.accumulate(blocks, block_key, initial=self._root))[1:]


class CacheMisses:
    """How much of one sequence each worker lacks."""

    def __init__(self, tokens: list[int], salt: bytes) -> None:
        self._tokens = tokens
        self._salt = salt
        self._keys: dict[str, _BlockKeys] = {}  # by version. Fingerprints differ in nothing else.

    def to_receive(self, worker: WorkerHandle) -> int:
        """The tokens whose KV a transfer would have to bring it."""
        return self._tokens_after(self._held_blocks(worker), worker)

    def to_compute(self, worker: WorkerHandle) -> int:
        """The tokens that it would prefill. A recurrent state goes on only from a snapshot."""
        blocks = self._held_blocks(worker)
        if blocks and any(group.recurrent for group in worker.info.fingerprint.state):
            keys = self._keys_of(worker).all
            while blocks and snapshot_key(keys[blocks - 1]) not in worker.cached:
                blocks -= 1
        return self._tokens_after(blocks, worker)

    def _tokens_after(self, blocks: int, worker: WorkerHandle) -> int:
        return len(self._tokens) - blocks * worker.info.fingerprint.tokens_per_block

    def _held_blocks(self, worker: WorkerHandle) -> int:
        """How many leading blocks it has. A prefix is evicted from its end, so we can bisect."""
        keys = self._keys_of(worker)
        if keys.first not in worker.cached:
            return 0
        return bisect.bisect_left(keys.all, True, key=lambda key: key not in worker.cached)

    def _keys_of(self, worker: WorkerHandle) -> _BlockKeys:
        if worker.version not in self._keys:
            keys = _BlockKeys(self._tokens, self._salt, worker.info)
            self._keys[worker.version] = keys
        return self._keys[worker.version]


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
