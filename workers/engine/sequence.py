"""One line of tokens inside a worker."""

from dataclasses import dataclass, field

from workers.cache.manager import Lease
from workers.cache.prefix import Prefix
from workers.engine.steps import NO_TOKEN, Draw
from workers.protocol import Finish, Peer, Request, Score, Token


@dataclass(eq=False, slots=True)
class Sequence:
    """It stands for all its samples until their first tokens part them."""

    request: Request
    prefix: Prefix
    samples: tuple[int, ...]
    context: Peer | None = None  # who is to read its prompt, if not we
    outbound: str | None = None  # the transfer that takes its state to another worker
    inbound: str | None = None  # the transfer that is bringing its state
    compiling: bool = False  # its grammar is not ready
    refused: bool = False  # it has asked for memory in vain
    lease: Lease | None = None
    scheduled: int = 0  # the tokens that are computed or in a step
    cached_tokens: int = 0
    admitted_s: float = 0.0
    prompt_scores: list[bytes | None] = field(default_factory=list)  # each chunk's, packed
    ended: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.prefix.tokens

    @property
    def position(self) -> int:
        """Where the next token stands in the output."""
        return len(self.tokens) - self.request.prompt_tokens

    @property
    def unscheduled(self) -> int:
        return len(self.tokens) - self.scheduled

    @property
    def priority(self) -> tuple[bool, int]:
        """Lower goes first: answers that have begun, and then by arrival at the router."""
        return self.position == 0, self.request.order

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.score_prompt and self.position == 0

    @property
    def may_run_ahead(self) -> bool:
        """Whether its next step may be queued before the token that feeds it is known."""
        forks = self.position == 0 and len(self.request.samples) > 1
        stays = self.outbound is None and not forks
        return stays and self.position + 1 < self.request.sampling.max_tokens

    def draw(self, span: int, sample: int) -> Draw:
        s = self.request.sampling
        penalized = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        history = self.tokens.copy() if penalized or s.grammar else []
        return Draw(span, self.request.id, s, sample, self.position, history)

    def describe(self, sample: int, token: int, score: Score | None, now: float) -> Token:
        """The report of a token that was drawn to come next."""
        finish = None
        if token == NO_TOKEN or None in self.prompt_scores:
            finish = Finish.NOT_FINITE
        elif token in self.request.sampling.stop_tokens:
            finish = Finish.STOP
        elif self.position + 1 >= self.request.sampling.max_tokens:
            finish = Finish.LENGTH
        return Token(
            self.request.id,
            sample,
            self.position,
            token,
            finish,
            score,
            self.cached_tokens if self.position == 0 else 0,
            b"".join(filter(None, self.prompt_scores)) if self.scores_prompt else None,
            now - self.admitted_s if self.position == 0 else 0.0,
        )
