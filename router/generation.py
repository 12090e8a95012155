"""One request in progress: it submits the prompts, and turns the workers' tokens into events."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Job, Terms
from router.errors import ApiError
from router.events import Event
from router.observability.timing import Arrival
from router.observability.tracker import RequestTracker
from router.request import GenerationRequest
from router.text.output_processor import OutputProcessor
from router.text.preprocessor import PreparedPrompt
from router.text.tokenizer import Tokenizer
from workers.protocol import Token

# When a client is this many tokens behind, its generation is paused until it has caught up.
_BACKLOG_TOKENS = 2048
# The most tokens that one request processes before the others have a turn on the event loop.
_TURN_TOKENS = 128

AnswerCheck = Callable[[str], Awaitable[None]]  # It raises `ApiError` for a wrong answer.


@dataclass(frozen=True)
class _Passed:
    """A choice's last events, which were held back until its answer had passed its check."""

    choice: int
    events: list[Event]


class Generation:
    """It has `n` choices for each prompt. Its token counts cover the events taken so far."""

    def __init__(
        self,
        request: GenerationRequest,
        prompts: list[PreparedPrompt],
        terms: Terms,
        arrival: Arrival,
        tokenizer: Tokenizer,
        cluster: Cluster,
        tracker: RequestTracker,
        check: AnswerCheck | None = None,
    ) -> None:
        self.request, self.id, n = request, arrival.request_id, request.params.n
        self.prompt_tokens = sum(len(each.prompt.tokens) for each in prompts)
        self.completion_tokens = self.cached_tokens = 0
        self.choices = [OutputProcessor(request, p, tokenizer) for p in prompts for _ in range(n)]
        self.unfinished = len(self.choices)
        self._cluster, self._tracker = cluster, tracker
        self.terms, self._paused = terms, True
        self._wants_tokens = request.params.max_tokens != 0
        self._inbox: deque[tuple[int, Token | ApiError | _Passed]] = deque()
        self._check = check
        self._checks: list[asyncio.Task[None]] = []
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] = self._loop.create_future()
        self._jobs = [
            Job(each.prompt.tokens, each.sampling, n, partial(self._deliver, index), self.id, terms)
            for index, each in enumerate(prompts)
        ]
        self._stopwatches = [tracker.start(job, i, arrival) for i, job in enumerate(self._jobs)]

    def __enter__(self) -> None:
        """However the block ends, the generation is closed."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def more(self) -> Awaitable[None]:
        """Await this before each `take`, while any choice is `unfinished`.

        The first call submits the request to the dispatcher, as does the first after a pause.
        """
        self._waiter = self._loop.create_future()
        if self._inbox:
            self._loop.call_soon(self._wake)  # Other streams have a turn first.
        elif self._paused:
            self._resume()
        return self._waiter

    def take(self) -> Iterator[tuple[int, list[Event]]]:
        """A choice's index and its events, for each token that has come. Raises `ApiError`."""
        for _ in range(min(len(self._inbox), _TURN_TOKENS)):
            if not self._inbox:
                break
            prompt, token = self._inbox.popleft()
            if isinstance(token, ApiError):
                raise token
            if isinstance(token, _Passed):
                self.unfinished -= 1
                yield token.choice, token.events
                continue
            job, stopwatch = self._jobs[prompt], self._stopwatches[prompt]
            choice = self.choices[index := prompt * job.n + token.sample]
            if choice.is_finished:
                continue
            if stopwatch.ttft_s is None:
                self.cached_tokens += token.cached_tokens
            self.completion_tokens += self._wants_tokens
            self._tracker.mark(stopwatch, token, self._wants_tokens)
            events = choice.add(token)
            if choice.is_finished:
                stopwatch.unfinished -= 1
                self._cluster.cancel(job, [token.sample])
                if self._check and choice.json_answer is not None:
                    checked = self._deliver_after(self._check, choice.json_answer, index, events)
                    self._checks.append(asyncio.create_task(checked))
                    continue
                self.unfinished -= 1
            elif forced := choice.forced_tokens(token.position + 1):
                self._force(prompt, token, forced)
            if events:
                yield index, events

    def close(self, error: BaseException | None) -> None:
        """Free all that the workers hold for it, and record how it ended."""
        # The record comes first: to its timeline, a prefill that is cancelled is queued again.
        self._tracker.stop_all(self._stopwatches, error)
        self._cancel()
        for check in self._checks:
            check.cancel()
        if isinstance(error, ApiError):
            self._deliver(0, error)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    async def _deliver_after(
        self, check: AnswerCheck, answer: str, choice: int, events: list[Event]
    ) -> None:
        try:
            await check(answer)
        except ApiError as error:
            self._deliver(0, error)
        else:
            self._deliver(0, _Passed(choice, events))

    def _force(self, prompt: int, last: Token, forced: list[int]) -> None:
        """Go on from these tokens, in place of whatever the worker has generated after `last`."""
        job, sample, start = self._jobs[prompt], last.sample, last.position + 1
        job.outputs[sample][start:] = forced
        kept = [
            (p, t)
            for p, t in self._inbox
            if not isinstance(t, Token) or (p, t.sample) != (prompt, sample)
        ]
        tokens = (Token(last.request, sample, at, token) for at, token in enumerate(forced, start))
        self._inbox = deque([*((prompt, token) for token in tokens), *kept])
        if not self._paused:  # This replaces the sample's attempt, and keeps its batch slot.
            self._cluster.submit(job, [sample])

    def _resume(self) -> None:
        self._paused = False
        for number, job in enumerate(self._jobs):
            choices = self.choices[number * job.n :][: job.n]
            unfinished = [n for n, choice in enumerate(choices) if not choice.is_finished]
            self._cluster.submit(job, unfinished)

    def _pause(self) -> None:
        if len(self._inbox) >= _BACKLOG_TOKENS:
            self._cancel()

    def _cancel(self) -> None:
        self._paused = True
        for job in self._jobs:
            self._cluster.cancel(job, range(job.n))

    def _deliver(self, index: int, item: Token | ApiError | _Passed) -> None:
        self._inbox.append((index, item))
        self._wake()
        if len(self._inbox) == _BACKLOG_TOKENS:
            self._loop.call_soon(self._pause)

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
