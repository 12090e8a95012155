"""Follows each prompt through the workers, until every sample of it has ended."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from router.errors import ApiError
from router.roster import Member, Roster, State
from workers.protocol import Cancel, PeerGone, Post, Report, Request, Sampling, Submit, Token

# A request that has outlived this many workers may be what kills them.
_MAX_DEATHS = 3


@dataclass(eq=False)
class Job:
    """One prompt. `deliver` gets each sample's tokens once and in order, or an error."""

    prompt: list[int]
    sampling: Sampling
    n: int
    deliver: Callable[[Token | ApiError], None]
    outputs: list[list[int]] = field(init=False)
    attempts: dict[int, "_Attempt"] = field(default_factory=dict)  # by unfinished sample
    outlived: set[Member] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.outputs = [[] for _ in range(self.n)]


@dataclass(eq=False)
class _Attempt:
    request: Request
    job: Job
    writer: Member
    reader: Member | None  # until it has read the prompt
    samples: set[int]


class Dispatcher:
    """Read and clear `posts` after any call."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.posts: list[Post] = []
        self._attempts: dict[str, _Attempt] = {}
        self._numbers = itertools.count()

    def submit(self, job: Job) -> None:
        self._attempt(job, tuple(range(job.n)), split=True)

    def cancel(self, job: Job, samples: Iterable[int]) -> None:
        by_attempt: dict[_Attempt, list[int]] = {}
        for sample in samples:
            if sample in job.attempts:
                by_attempt.setdefault(self._detach(job, sample), []).append(sample)
        for attempt, dropped in by_attempt.items():
            if attempt.writer.state is not State.DEAD:
                cancel = Cancel(attempt.request.id, tuple(dropped))
                self.posts.append(Post(attempt.writer.info.peer, cancel))

    def receive(self, report: Report) -> None:
        member = self.roster.members.get(report.incarnation)
        if member is not None and member.state is not State.DEAD:
            member.status = report.status
        for token in report.tokens:
            self._accept(token)
        for retry in report.retries:
            if attempt := self._attempts.get(retry.request):
                # Whatever broke the transfer may break the next, so the writer reads for itself.
                self._retry(attempt, retry.samples, split=False)

    def lose(self, member: Member) -> None:
        """The worker's processes have exited."""
        member.state = State.DEAD
        for other in self.roster.ready():
            self.posts.append(Post(other.info.peer, PeerGone(member.info.peer)))
        for attempt in list(self._attempts.values()):
            if member in (attempt.reader, attempt.writer):
                attempt.job.outlived.add(member)
            if member is attempt.writer:
                self._retry(attempt, sorted(attempt.samples), split=True)

    def _accept(self, token: Token) -> None:
        attempt = self._attempts.get(token.request)
        if attempt is None or token.sample not in attempt.samples:
            return
        output = attempt.job.outputs[token.sample]
        # Both workers of a pair report the first token.
        if token.position != len(output):
            return
        output.append(token.token)
        self._relieve_reader(attempt)
        if token.finish:
            self._detach(attempt.job, token.sample)
        attempt.job.deliver(token)

    def _retry(self, attempt: _Attempt, samples: Iterable[int], split: bool) -> None:
        job = attempt.job
        alike: dict[tuple[int, ...], list[int]] = {}
        for sample in samples:
            if sample in attempt.samples:
                alike.setdefault((sample,) if job.outputs[sample] else (), []).append(sample)
        for group in alike.values():
            if group[0] in attempt.samples:  # An earlier group may have failed the job.
                self._attempt(job, tuple(group), split)

    def _attempt(self, job: Job, samples: tuple[int, ...], split: bool) -> None:
        for sample in samples:
            if sample in job.attempts:
                self._detach(job, sample)
        tokens = job.prompt + job.outputs[samples[0]]
        total = len(job.prompt) + job.sampling.max_tokens
        reader, writer = self.roster.pair(len(tokens) if split else 0, total)
        if len(job.outlived) >= _MAX_DEATHS:
            self._fail(job, f"{_MAX_DEATHS} workers died while they served this request.")
            return
        if writer is None:
            self._fail(job, "No worker is ready to serve this request.")
            return
        request = Request(f"r{next(self._numbers)}", tokens, len(job.prompt), job.sampling, samples)
        attempt = self._attempts[request.id] = _Attempt(request, job, writer, reader, set(samples))
        job.attempts.update(dict.fromkeys(samples, attempt))
        writer.streams += len(samples)
        if reader is not None:
            reader.unread_tokens += len(tokens)
        self.posts.append(
            Post(writer.info.peer, Submit(request, reader.info.peer if reader else None))
        )

    def _fail(self, job: Job, message: str) -> None:
        self.cancel(job, range(job.n))
        job.deliver(ApiError(message, status=503))

    def _detach(self, job: Job, sample: int) -> _Attempt:
        attempt = job.attempts.pop(sample)
        attempt.samples.remove(sample)
        attempt.writer.streams -= 1
        if not attempt.samples:
            self._relieve_reader(attempt)
            del self._attempts[attempt.request.id]
        return attempt

    def _relieve_reader(self, attempt: _Attempt) -> None:
        if attempt.reader is not None:
            attempt.reader.unread_tokens -= len(attempt.request.tokens)
            attempt.reader = None
