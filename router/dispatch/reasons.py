"""Why a request was split, or was not. Users see these values."""

from enum import StrEnum


class Reason(StrEnum):
    SPLIT = "split"
    # The policy weighed the ways, and chose another.
    SHORT_PROMPT = "short_prompt"  # Even an idle context worker would not have helped.
    CONTEXT_BUSY = "context_busy"  # Context workers had a queue, or were decoding.
    GENERATION_BUSY = "generation_busy"  # A context worker did both, to relieve the others.
    # There was no choice.
    BELOW_THRESHOLD = "below_threshold"  # `max_local_prefill_length` keeps it local.
    NO_CONTEXT_WORKER = "no_context_worker"  # None was ready, or could hold its prompt.
    NO_GENERATION_WORKER = "no_generation_worker"
    # Only for a later attempt of a request.
    RETRY = "retry"  # Its KV transfer failed, so its decoder prefills it.
    MIGRATION = "migration"  # Its stream moves to another worker.
