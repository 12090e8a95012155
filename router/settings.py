"""What can be chosen about the router."""

from dataclasses import dataclass
from enum import StrEnum


class Pairing(StrEnum):
    LOAD_BALANCING = "load_balancing"
    ROUND_ROBIN = "round_robin"


@dataclass(frozen=True)
class RouterSettings:
    context_pairing: Pairing = Pairing.LOAD_BALANCING
    generation_pairing: Pairing = Pairing.LOAD_BALANCING
    # A prompt of at most this many tokens is read where it will be answered.
    max_local_prefill_tokens: int = 0
    # A worker that is silent for this long loses its requests, and then its life.
    suspect_after_s: float = 5.0
    replace_after_s: float = 20.0
    # How long a request waits while no worker can take it.
    wait_for_worker_s: float = 120.0
    max_open_choices: int = 1024
    otlp_traces_endpoint: str | None = None
