"""Follows each prompt through the workers, until every sample of it has ended."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from router.errors import ApiError
from router.policy import Plan, Policy
from router.roster import Member, Roster
from workers.protocol import PING_S, Cancel, Finish, Post, Report, Request, Sampling, Submit, Token

# A request that has outlived this many workers may be what kills them.
_MAX_DEATHS = 3
# One that has since written this many tokens is not.
_CLEARING_TOKENS = 64
_NOT_FINITE = (
    "The model's logits for this request are NaN or infinite. Either a weight is damaged, or a "
    "value overflowed. If the server runs in float16, try bfloat16 or float32."
)


@dataclass
class Journey:
    """Where a prompt has been, and what its first token took."""

    reader: str | None = None  # the worker that read it for another
    writers: list[str] = field(default_factory=list)
    prefill_s: float = 0.0
    transfer_s: float = 0.0  # only the part after the prefill
    recoveries: int = 0


@dataclass(eq=False)
class Job:
    """One prompt. `deliver` gets each sample's tokens once and in order, or an error."""

    prompt: list[int]
    sampling: Sampling
    n: int
    deliver: Callable[[Token | ApiError], None]
    label: str = "request"  # what logs call it
    journey: Journey = field(default_factory=Journey)
    on_prefill: Callable[[], None] = lambda: None  # A worker has begun on the prompt.
    order: int | None = None  # of its first submission
    outputs: list[list[int]] = field(init=False)
    attempts: dict[int, "_Attempt"] = field(default_factory=dict)  # by unfinished sample
    outlived: list[Member] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outputs = [[] for _ in range(self.n)]


@dataclass(eq=False)
class _Attempt:
    request: Request
    job: Job
    samples: set[int]
    writer: Member | None = None  # None while there is no worker to ask
    reader: Member | None = None  # until it has read the prompt; it may be the writer
    unread_tokens: int = 0


class Dispatcher:
    """Read and clear `posts` after any call."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.posts: list[Post] = []
        self.recoveries = 0  # attempts that were made again, after a failed transfer or worker
        self._policy = Policy(roster)
        self._attempts: dict[str, _Attempt] = {}
        self._stranded: dict[_Attempt, float] = {}  # with how long each has lacked a writer
        self._numbers, self._arrivals = itertools.count(), itertools.count()

    def submit(self, job: Job, samples: Iterable[int]) -> None:
        """Have these samples written, each from its last token."""
        if job.order is None:
            job.order = next(self._arrivals)
        self._attempt_each(job, samples, split=True)

    def cancel(self, job: Job, samples: Iterable[int]) -> None:
        by_attempt: dict[_Attempt, list[int]] = {}
        for sample in samples:
            if sample in job.attempts:
                by_attempt.setdefault(self._detach(job, sample), []).append(sample)
        for attempt, dropped in by_attempt.items():
            if attempt.writer and not attempt.writer.dead:
                cancel = Cancel(attempt.request.id, tuple(dropped))
                self.posts.append(Post(attempt.writer.peer, cancel))

    def receive(self, report: Report) -> None:
        for name in report.prefilling:
            if attempt := self._attempts.get(name):
                attempt.job.on_prefill()
        for token in report.tokens:
            self._accept(token)
        for retry in report.retries:
            attempt = self._attempts.get(retry.request)
            if attempt and (samples := attempt.samples & {*retry.samples}):
                self._count_recovery(attempt.job)
                # Whatever broke the transfer may break the next, so a writer reads for itself.
                self._attempt_each(attempt.job, samples, split=False)

    def evacuate(self, member: Member) -> None:
        """Move its streams to other workers, as soon as there are any."""
        for attempt in self._attempts.values():
            involved = member in (attempt.reader, attempt.writer)
            if involved and not member.answers and member not in attempt.job.outlived:
                attempt.job.outlived.append(member)
            if member is attempt.writer:
                self._stranded.setdefault(attempt, 0.0)
        self.rescue()

    def rescue(self) -> None:
        """Find workers for what is stranded."""
        for attempt in list(self._stranded):
            if attempt not in self._stranded:
                continue  # Its job has failed meanwhile.
            writer = attempt.writer
            if writer and writer.answers and not writer.draining:
                del self._stranded[attempt]
            elif self.roster.ready(None, _total_tokens(attempt.job)):
                if writer and writer.answers:
                    unbegun = [n for n in attempt.samples if not attempt.job.outputs[n]]
                    self._attempt_each(attempt.job, unbegun, split=True)
                    self._hand_over(attempt, needs_slot=False)
                    continue
                if writer:
                    self._count_recovery(attempt.job)
                self._attempt_each(attempt.job, attempt.samples, split=True)

    def tick(self) -> None:
        """Call this every `PING_S`."""
        self._policy.tick()
        self.rescue()
        limit_s = self.roster.settings.wait_for_worker_s
        for attempt in list(self._stranded):
            if attempt in self._stranded and not (attempt.writer and attempt.writer.answers):
                self._stranded[attempt] += PING_S
                if self._stranded[attempt] > limit_s:
                    self._fail(attempt.job, f"No worker could take this request in {limit_s:g} s.")

    def _accept(self, token: Token) -> None:
        attempt = self._attempts.get(token.request)
        if attempt is None or token.sample not in attempt.samples:
            return
        job, request = attempt.job, attempt.request
        if token.finish is Finish.NOT_FINITE:
            self._fail(job, _NOT_FINITE, status=500)
            return
        output = job.outputs[token.sample]
        if token.position == 0:
            job.journey.prefill_s, job.journey.transfer_s = token.prefill_s, token.transfer_s
        # Both workers of a pair report the first token.
        if token.position != len(output):
            return
        output.append(token.token)
        if len(job.prompt) + len(output) - len(request.tokens) == _CLEARING_TOKENS:
            job.outlived.clear()
        self._relieve_reader(attempt)
        if token.finish:
            self._detach(job, token.sample)
        job.deliver(token)

    def _attempt_each(self, job: Job, samples: Iterable[int], split: bool) -> None:
        alike: dict[tuple[int, ...], list[int]] = {}
        for sample in sorted(samples):
            alike.setdefault((sample,) if job.outputs[sample] else (), []).append(sample)
        if alike and sum(not member.answers for member in job.outlived) >= _MAX_DEATHS:
            self._fail(job, f"{_MAX_DEATHS} workers died while they served this request.")
            return
        for group in alike.values():
            self.cancel(job, group)
            tokens = job.prompt + job.outputs[group[0]]
            plan = self._policy.plan(tokens, _total_tokens(job), split)
            if plan and plan.clears_reader and plan.reader and plan.reader.streams:
                for attempt in [a for a in self._attempts.values() if a.writer is plan.reader]:
                    self._hand_over(attempt, needs_slot=True)
            self._attempt(job, group, tokens, plan)

    def _hand_over(self, attempt: _Attempt, needs_slot: bool) -> None:
        """Move each stream that has begun to a worker with room for it. The others stay."""
        job, holder = attempt.job, attempt.writer
        assert holder is not None
        for sample in sorted(sample for sample in attempt.samples if job.outputs[sample]):
            tokens = job.prompt + job.outputs[sample]
            if plan := self._policy.hand_over(tokens, _total_tokens(job), holder, needs_slot):
                self.cancel(job, [sample])
                self._attempt(job, [sample], tokens, plan)

    def _attempt(self, job: Job, samples: list[int], tokens: list[int], plan: Plan | None) -> None:
        name, order = f"{job.label}/{next(self._numbers)}", job.order or 0
        request = Request(name, tokens, len(job.prompt), job.sampling, tuple(samples), order)
        attempt = self._attempts[name] = _Attempt(request, job, set(samples))
        job.attempts.update(dict.fromkeys(samples, attempt))
        if plan is None:
            self._stranded[attempt] = 0.0
        else:
            self._start(attempt, plan)

    def _start(self, attempt: _Attempt, plan: Plan) -> None:
        request, journey = attempt.request, attempt.job.journey
        writer, reader = plan.writer, plan.reader
        attempt.writer, attempt.reader = writer, reader or writer
        attempt.unread_tokens = plan.unread_tokens
        attempt.reader.unread_tokens += plan.unread_tokens
        writer.streams += len(request.samples)
        writer.grants += reader is not None
        if writer.id not in journey.writers:
            journey.writers.append(writer.id)
        if len(request.tokens) == request.prompt_tokens:
            journey.reader = reader.id if reader else None
        self.posts.append(Post(writer.peer, Submit(request, reader.peer if reader else None)))

    def _count_recovery(self, job: Job) -> None:
        self.recoveries += 1
        job.journey.recoveries += 1

    def _fail(self, job: Job, message: str, status: int = 503) -> None:
        self.cancel(job, range(job.n))
        job.deliver(ApiError(message, status=status))

    def _detach(self, job: Job, sample: int) -> _Attempt:
        attempt = job.attempts.pop(sample)
        attempt.samples.remove(sample)
        if attempt.writer:
            attempt.writer.streams -= 1
        if not attempt.samples:
            self._relieve_reader(attempt)
            del self._attempts[attempt.request.id]
            self._stranded.pop(attempt, None)
        return attempt

    def _relieve_reader(self, attempt: _Attempt) -> None:
        if attempt.reader and attempt.writer:
            attempt.reader.unread_tokens -= attempt.unread_tokens
            attempt.writer.grants -= attempt.reader is not attempt.writer
            attempt.reader = None


def _total_tokens(job: Job) -> int:
    return len(job.prompt) + job.sampling.max_tokens
