"""A request's tokens inside a worker, and the statuses that it passes through."""

from dataclasses import dataclass, field
from enum import Enum, auto

from workers.kv.keys import Prefix
from workers.kv.manager import Lease
from workers.protocol import Peer, Request, Standing, Token, router_of


class SequenceStatus(Enum):
    WAITING = auto()  # It has no KV blocks: it is new, or was preempted.
    BLOCKED = auto()  # It was refused KV blocks, so no later sequence may have any.
    RECEIVING = auto()  # A connector is filling its blocks.
    READY = auto()  # It has its blocks, and waits for a batch slot.
    RUNNING = auto()  # It has a batch slot, which is a row of the row table.
    FINISHED = auto()


_S = SequenceStatus
_TRANSITIONS = {
    _S.WAITING: {_S.BLOCKED, _S.RECEIVING, _S.READY, _S.FINISHED},
    _S.BLOCKED: {_S.BLOCKED, _S.RECEIVING, _S.READY, _S.FINISHED},
    _S.RECEIVING: {_S.READY, _S.FINISHED},
    _S.READY: {_S.RUNNING, _S.WAITING, _S.FINISHED},
    _S.RUNNING: {_S.READY, _S.WAITING, _S.FINISHED},
    _S.FINISHED: set(),
}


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
    admitted_s: float = 0.0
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
