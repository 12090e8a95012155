"""A request's tokens inside a worker, and the statuses that it passes through."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from workers.kv.keys import Prefix
from workers.kv.manager import Lease
from workers.protocol import Peer, Request, Sharing, Standing, Tier, Token, router_of


class SequenceStatus(Enum):
    WAITING = auto()  # It has no KV blocks: it is new, or was preempted.
    BLOCKED = auto()  # It was refused KV blocks, so no later sequence may have any.
    LOADING = auto()  # It waits for its prefix from a peer or from disk, or for its images.
    RECEIVING = auto()  # Its prefiller is filling its blocks.
    READY = auto()  # It has its blocks, and waits for a batch slot.
    RUNNING = auto()  # It has a batch slot, which is a row of the row table.
    FINISHED = auto()


_S = SequenceStatus
_TRANSITIONS = {
    _S.WAITING: {_S.BLOCKED, _S.LOADING, _S.RECEIVING, _S.READY, _S.FINISHED},
    _S.BLOCKED: {_S.BLOCKED, _S.LOADING, _S.RECEIVING, _S.READY, _S.FINISHED},
    _S.LOADING: {_S.WAITING, _S.FINISHED},
    _S.RECEIVING: {_S.READY, _S.FINISHED},
    _S.READY: {_S.RUNNING, _S.WAITING, _S.FINISHED},
    _S.RUNNING: {_S.READY, _S.WAITING, _S.FINISHED},
    _S.FINISHED: set(),
}


class Source(NamedTuple):
    """A place that is thought to have a sequence's blocks before `end`."""

    end: int
    peer: Peer | None = None  # None is the disk.

    @property
    def tier(self) -> Tier:
        return Tier.PEER if self.peer else Tier.DISK


@dataclass(eq=False, slots=True)
class Sequence:
    """One sequence stands for all of a request's samples until their first tokens. Then it forks.

    How far a running sequence has been scheduled changes every step, so the row table keeps that.
    """

    request: Request
    prefix: Prefix
    samples: tuple[int, ...]
    prefiller: Peer | None = None  # the worker that has yet to prefill it for this one
    outbound: str | None = None  # the KV transfer to the worker that this one prefills it for
    status: SequenceStatus = SequenceStatus.WAITING
    lease: Lease | None = None
    row: int | None = None  # in the row table, while it runs
    resumes_at: int = 0  # While it has no row: the tokens that are computed, or in a step.
    cached_tokens: int = 0  # the tokens that it found in the prefix cache
    # Of those, the ones that came from other tiers than the device. Some may be counted twice.
    loaded_tokens: Counter[Tier] = field(default_factory=Counter)
    sharing: Sharing = field(default_factory=Sharing)
    sources: list[Source] = field(default_factory=list)  # that it has yet to try
    may_ask_disk: bool = False
    admitted_s: float = 0.0
    burst_ends_s: float = 0.0  # Until then, it may wait for the other prompts of its `Burst`.
    prompt_logprobs: list[bytes | None] = field(default_factory=list)  # each chunk's, packed
    # The token that its prefiller sampled. It is reported as the step for the next one begins.
    handed_over: Token | None = None
    tokens: list[int] = field(init=False)  # the prompt and the output so far
    max_length: int = field(init=False)
    router: str = field(init=False)  # the router that gets its tokens

    def __post_init__(self) -> None:
        self.tokens = self.prefix.tokens
        self.max_length = self.request.prompt_tokens + self.request.sampling.max_tokens
        self.router = router_of(self.request.id)

    def become(self, status: SequenceStatus) -> None:
        assert status in _TRANSITIONS[self.status], f"{self.status} cannot become {status}"
        self.status = status

    def hits_off_device(self) -> dict[Tier, int]:
        """`loaded_tokens`, cut down to `cached_tokens`. A block may be evicted after its load."""
        hits = {}
        left = self.cached_tokens
        for tier in (Tier.DISK, Tier.PEER, Tier.HOST):
            if tokens := min(left, self.loaded_tokens[tier]):
                hits[tier] = tokens
                left -= tokens
        return hits

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def generated(self) -> int:
        """How many tokens of its answer it has, from this worker or from others."""
        return len(self.tokens) - self.request.prompt_tokens

    @property
    def has_begun(self) -> bool:
        """Whether its answer has a token."""
        return len(self.tokens) > self.request.prompt_tokens

    @property
    def priority(self) -> tuple[bool, Standing]:
        """Lower goes first: answers that have begun, and then by the router's standing."""
        return not self.has_begun, self.request.standing

    @property
    def is_light_prompt(self) -> bool:
        return self.request.standing.is_light and not self.has_begun

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.sampling.prompt_logprobs and not self.has_begun
