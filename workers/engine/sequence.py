"""A request's tokens inside a worker, the states that it passes through, and its steps."""

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from workers.cache.manager import Lease
from workers.cache.prefix import Prefix
from workers.engine.steps import Forward, NewRow, Sample
from workers.protocol import NO_TOKEN, Finish, Logprobs, Peer, Request, Token, TokenRules
from workers.speculation.guessers import Guesser


class SequenceStatus(Enum):
    WAITING = auto()  # It has no KV blocks: it is new, or was preempted.
    BLOCKED = auto()  # It was refused KV blocks, so no later sequence may have any.
    RECEIVING = auto()  # A KV transfer is filling its blocks.
    READY = auto()  # It has its blocks, and waits for a batch slot.
    RUNNING = auto()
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
    """It stands for all of a request's samples until their first tokens, and then forks."""

    request: Request
    prefix: Prefix
    samples: tuple[int, ...]
    prefiller: Peer | None = None  # the worker that has yet to prefill it for us
    outbound: str | None = None  # the KV transfer to the worker that we prefill it for
    status: SequenceStatus = SequenceStatus.WAITING
    lease: Lease | None = None
    scheduled: int = 0  # the tokens that are computed or in a step
    cached_tokens: int = 0
    admitted_s: float = 0.0
    has_passed: bool = False  # It is a light tenant's, and went ahead of another's prompt.
    prompt_logprobs: list[bytes | None] = field(default_factory=list)  # each chunk's, packed
    tokens: list[int] = field(init=False)  # the prompt and the output so far
    max_length: int = field(init=False)
    row: int | None = None  # in the persistent batch
    # Under overlap scheduling: its next token's index in the output of the step in flight.
    pending: int | None = None
    handed_over: Token | None = None  # that its prefiller sampled, until a step draws the next
    guesser: Guesser | None = None  # once it has been asked for a draft

    def __post_init__(self) -> None:
        self.tokens = self.prefix.tokens
        self.max_length = self.request.prompt_tokens + self.request.sampling.max_tokens

    def become(self, status: SequenceStatus) -> None:
        assert status in _TRANSITIONS[self.status], f"{self.status} cannot become {status}"
        self.status = status

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def position(self) -> int:
        """How many tokens it has generated, which is where the next stands in the output."""
        return len(self.tokens) - self.request.prompt_tokens

    @property
    def unscheduled(self) -> int:
        return len(self.tokens) - self.scheduled

    @property
    def priority(self) -> tuple[bool, int]:
        """Lower goes first: sequences that are past their prefill, and then by arrival."""
        return self.position == 0, self.request.order

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.sampling.prompt_logprobs and self.position == 0

    def new_row(self) -> NewRow:
        request, lease = self.request, self.lease
        assert self.row is not None and lease is not None
        sampling = request.sampling
        rules = sampling.rules
        needs_history = sampling.is_penalized or rules.is_masked
        # The ranks have the rest of the rules already, and it may be large.
        for_sampler = TokenRules(stop_tokens=rules.stop_tokens, logit_bias=rules.logit_bias)
        return NewRow(
            row=self.row,
            request=request.id,
            sampling=replace(sampling, rules=for_sampler),
            block_tables=[table.copy() for table in lease.block_tables],
            prompt_tokens=request.prompt_tokens,
            known_tokens=len(self.tokens),
            history=self.tokens.copy() if needs_history else [],
            dp_rank=lease.store.dp_rank,
            mask_key=rules.key if rules.is_masked else b"",
        )

    def describe(
        self,
        sample: int,
        token: int,
        logprobs: Logprobs | None,
        failure: Finish | None,
        now: float,
    ) -> Token:
        """The report of a token that was sampled to come next."""
        finish = None
        if failure:
            finish = failure
        elif token == NO_TOKEN or None in self.prompt_logprobs:
            finish = Finish.NOT_FINITE
        elif token in self.request.sampling.rules.stop_tokens:
            finish = Finish.STOP
        elif self.position + 1 >= self.request.sampling.max_tokens:
            finish = Finish.LENGTH
        return Token(
            self.request.id,
            sample,
            self.position,
            token,
            finish,
            logprobs,
            self.cached_tokens if self.position == 0 else 0,
            b"".join(filter(None, self.prompt_logprobs)) if self.needs_prompt_logprobs else None,
            now - self.admitted_s if self.position == 0 else 0.0,
        )


@dataclass(slots=True)
class Step:
    """The loops over a step's sequences are the engine's hot path, so they call few functions."""

    sequences: list[Sequence]  # for each span
    leases: list[Lease]  # The step holds them until it settles.
    forward: Forward
    prefilling: list[str]  # the requests whose prefill begins in it
    handed_over: list[Token] = field(default_factory=list)  # to report as the device begins it
    sample: Sample | None = None
    runs_ahead: bool = True  # whether the next step may be scheduled before its tokens are known
    lookahead: dict[int, int] = field(default_factory=dict)  # as in `Sample`, and so is the next
    following: dict[int, int] = field(default_factory=dict)

    def note_new_blocks(self, sequence: Sequence, lengths: list[int]) -> None:
        """Send the ranks what its block tables have gained since they had these lengths."""
        assert sequence.lease is not None and sequence.row is not None
        for group, table in enumerate(sequence.lease.block_tables):
            for place in range(lengths[group], len(table)):
                self.forward.new_blocks.append((group, sequence.row, place, table[place]))
