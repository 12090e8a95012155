"""Picks one worker of a role for a request, by its load and by what its prefix cache holds."""

from collections.abc import Callable

from router.dispatch.registry import WorkerHandle
from router.settings import Pairing

# A stream's load, in prefill tokens, unless it has fewer left to generate
STREAM_TOKENS = 256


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
