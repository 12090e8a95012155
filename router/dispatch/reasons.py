"""Why a request was split, or was not. Users see these values."""

from enum import StrEnum


class Reason(StrEnum):
    SPLIT = "split"
    # The policy weighed the ways, and chose another.
    SHORT_PROMPT = "short_prompt"  # Its uncached part costs less to prefill than to hand over.
    CONTEXT_BUSY = "context_busy"  # A generation worker did both, as context workers had a queue.
    GENERATION_BUSY = "generation_busy"  # A context worker did both, to relieve the others.
    # There was no choice.
    BELOW_THRESHOLD = "below_threshold"  # `max_local_prefill_length` keeps it local.
    NO_CONTEXT_WORKER = "no_context_worker"  # None was ready, or could hold its prompt.
    NO_GENERATION_WORKER = "no_generation_worker"
    # Only for a later attempt of a request.
    RETRY = "retry"  # Its KV transfer failed, so its decoder prefills it.
    MIGRATION = "migration"  # Its stream moves to another worker.
