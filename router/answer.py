"""The one path by which tokens become an answer: its text, its end, and its usage."""

import asyncio
import itertools
import uuid
from collections import deque
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from router import schema
from router.cluster import Cluster
from router.dispatcher import Job
from router.errors import ApiError
from router.intake import Order
from router.monitor import Monitor
from router.text import Detokenizer, StopStrings
from router.timing import Arrival
from router.tokenizer import Tokenizer
from workers.protocol import Finish, Score, Token, unpack_scores

# When a client is this many tokens behind, its answer is set aside until it has caught up.
_BACKLOG_TOKENS = 2048
# The most that one answer writes before the others have a turn.
_TURN_TOKENS = 128


@dataclass(frozen=True, slots=True)
class Scored:
    token: int
    score: Score | None  # Nothing predicts a prompt's first token.
    offset: int  # in the choice's text


class Piece(Struct):
    """What one token adds to a choice."""

    index: int
    text: str = ""
    tokens: list[int] = []
    scored: list[Scored] = []
    finish: Finish | None = None
    is_holding: bool = False  # Some text of the tokens so far has yet to come.
    echoed: Iterator[Scored] | None = None  # the prompt's, which come first and may be many


class Choice:
    def __init__(self, index: int, order: Order, body: schema.Generation, tokenizer: Tokenizer):
        self.ended = False
        self._index, self._order, self._body = index, order, body
        # A completion continues its prompt's text, and a chat message starts afresh.
        before = order.prompt.tokens if isinstance(body, schema.Completion) else []
        self._text = Detokenizer(tokenizer, before, body.skip_special_tokens)
        self._stops = StopStrings([s for s in body.stop if s], body.include_stop_str_in_output)
        self._offset = 0
        self._only_reads = body.asked_tokens == 0

    def add(self, token: Token) -> Piece:
        piece = Piece(self._index)
        if token.position == 0 and isinstance(self._body, schema.Completion) and self._body.echo:
            self._echo(piece, token.prompt_scores)
        if self._only_reads:
            piece.finish = Finish.LENGTH
        else:
            self._write(piece, token)
        self.ended = piece.finish is not None
        return piece

    def _write(self, piece: Piece, token: Token) -> None:
        piece.tokens.append(token.token)
        if token.score is not None:
            piece.scored.append(Scored(token.token, token.score, self._offset))
        text = self._last_text(token) if token.finish else self._text.add(token.token)
        self._offset += len(text)
        piece.text += self._stops.add(text, armed=token.position >= self._body.min_tokens)
        piece.finish = Finish.STOP if self._stops.found else token.finish
        if piece.finish:
            piece.text += self._stops.held
        piece.is_holding = bool(self._stops.held) or self._text.is_holding

    def _last_text(self, token: Token) -> str:
        silent = token.finish is Finish.STOP and not self._body.include_stop_str_in_output
        return ("" if silent else self._text.add(token.token)) + self._text.rest()

    def _echo(self, piece: Piece, packed: bytes | None) -> None:
        prompt = self._order.prompt
        piece.text, self._offset = prompt.text, len(prompt.text)
        if packed is not None:
            scores = itertools.chain([None], unpack_scores(packed, len(prompt.tokens) - 1))
            piece.echoed = map(Scored, prompt.tokens, scores, prompt.offsets)


class Answer:
    """All the choices of one HTTP request. Its counts cover the pieces taken so far."""

    def __init__(
        self,
        cluster: Cluster,
        monitor: Monitor,
        tokenizer: Tokenizer,
        body: schema.Generation,
        orders: list[Order],
        arrival: Arrival,
    ) -> None:
        self.id = f"{'chatcmpl' if isinstance(body, schema.Chat) else 'cmpl'}-{uuid.uuid4().hex}"
        self.orders = orders
        self.prompt_tokens = sum(len(order.prompt.tokens) for order in orders)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.choices = [
            Choice(index, orders[index // body.n], body, tokenizer)
            for index in range(len(orders) * body.n)
        ]
        self.unfinished = len(self.choices)
        self._cluster, self._monitor = cluster, monitor
        self._paused = True
        self._inbox: deque[tuple[int, Token | ApiError]] = deque()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] = self._loop.create_future()
        self._jobs = [
            Job(order.prompt.tokens, order.sampling, body.n, partial(self._deliver, index), self.id)
            for index, order in enumerate(orders)
        ]
        self._stopwatches = [monitor.start(job, i, arrival) for i, job in enumerate(self._jobs)]

    def __enter__(self) -> None:
        """However the block ends, the answer is closed."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def more(self) -> Awaitable[None]:
        """Await this before each `take`, while any choice is `unfinished`. The first submits."""
        self._waiter = self._loop.create_future()
        if self._inbox:
            self._loop.call_soon(self._wake)  # Other streams have a turn first.
        elif self._paused:
            self._resume()
        return self._waiter

    def take(self) -> Iterator[Piece]:
        """The text that has come, or some of it."""
        for _ in range(min(len(self._inbox), _TURN_TOKENS)):
            index, token = self._inbox.popleft()
            if isinstance(token, ApiError):
                raise token
            job, stopwatch = self._jobs[index], self._stopwatches[index]
            choice = self.choices[index * job.n + token.sample]
            if choice.ended:
                continue
            piece = choice.add(token)
            if stopwatch.first_token_s is None:
                self.cached_tokens += token.cached_tokens
            self.completion_tokens += len(piece.tokens)
            self._monitor.mark(stopwatch, token, len(piece.tokens))
            if piece.finish:
                self.unfinished -= 1
                stopwatch.unfinished -= 1
                self._cluster.cancel(job, [token.sample])
            yield piece

    def close(self, error: BaseException | None) -> None:
        """Free all that the workers hold for it, and record how it ended."""
        self._cancel()
        for stopwatch in self._stopwatches:
            self._monitor.stop(stopwatch, error)
        if isinstance(error, ApiError):
            self._deliver(0, error)

    def _resume(self) -> None:
        self._paused = False
        for number, job in enumerate(self._jobs):
            choices = self.choices[number * job.n :][: job.n]
            self._cluster.submit(job, [n for n, choice in enumerate(choices) if not choice.ended])

    def _set_aside(self) -> None:
        if len(self._inbox) >= _BACKLOG_TOKENS:
            self._cancel()

    def _cancel(self) -> None:
        self._paused = True
        for job in self._jobs:
            self._cluster.cancel(job, range(job.n))

    def _deliver(self, index: int, item: Token | ApiError) -> None:
        self._inbox.append((index, item))
        self._wake()
        if len(self._inbox) == _BACKLOG_TOKENS:
            self._loop.call_soon(self._set_aside)

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
