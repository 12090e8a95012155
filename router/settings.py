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
