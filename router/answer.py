"""The one path by which tokens become an answer: its text, its end, and its usage."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

from router import schema
from router.cluster import Cluster
from router.dispatcher import Job
from router.errors import ApiError
from router.intake import Order
from router.text import Detokenizer, StopStrings
from router.tokenizer import Prompt, Tokenizer
from workers.protocol import Finish, Score, Token

# When a client is this many tokens behind, its answer is set aside until it has caught up.
_BACKLOG_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Scored:
    token: int
    score: Score | None  # Nothing predicts a prompt's first token.
    offset: int  # in the choice's text


@dataclass(slots=True)
class Piece:
    """A stretch of one choice."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    finish: Finish | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.scored += later.scored
        self.finish = later.finish


class Choice:
    def __init__(self, index: int, order: Order, body: schema.Generation, tokenizer: Tokenizer):
        self.ended = False
        self._index, self._order, self._body, self._tokenizer = index, order, body, tokenizer
        # A completion continues its prompt's text, and a chat message starts afresh.
        before = order.prompt.tokens if isinstance(body, schema.Completion) else []
        self._text = Detokenizer(tokenizer, before, body.skip_special_tokens)
        self._stops = StopStrings([s for s in body.stop if s], body.include_stop_str_in_output)
        self._offset = 0

    def add(self, token: Token) -> Piece:
        piece = Piece(self._index)
        if token.position == 0 and isinstance(self._body, schema.Completion) and self._body.echo:
            self._echo(piece, token.prompt_scores)
        if self._body.max_tokens == 0 and not self._body.max_completion_tokens:
            piece.finish = Finish.LENGTH
        else:
            self._write(piece, token)
        self.ended = piece.finish is not None
        return piece

    def _write(self, piece: Piece, token: Token) -> None:
        piece.tokens.append(token.token)
        if token.score is not None:
            piece.scored.append(Scored(token.token, token.score, self._offset))
        silent = token.finish is Finish.STOP and not self._body.include_stop_str_in_output
        text = "" if silent else self._text.add(token.token)
        if token.finish:
            text += self._text.rest()
        self._offset += len(text)
        piece.text += self._stops.add(text, armed=token.position >= self._body.min_tokens)
        piece.finish = Finish.STOP if self._stops.found else token.finish
        if piece.finish:
            piece.text += self._stops.held

    def _echo(self, piece: Piece, scores: list[Score] | None) -> None:
        prompt = self._order.prompt
        if not prompt.offsets:
            prompt = self._spell(prompt.tokens)
        piece.text, self._offset = prompt.text, len(prompt.text)
        if scores is not None:
            piece.scored += map(Scored, prompt.tokens, [None, *scores], prompt.offsets)

    def _spell(self, tokens: list[int]) -> Prompt:
        detokenizer = Detokenizer(self._tokenizer, [], self._body.skip_special_tokens)
        text, offsets = "", []
        for token in tokens:
            offsets.append(len(text))
            text += detokenizer.add(token)
        return Prompt(tokens, text + detokenizer.rest(), offsets)


class Answer:
    """All the choices of one HTTP request. Its counts cover the pieces yielded so far."""

    def __init__(
        self, cluster: Cluster, tokenizer: Tokenizer, body: schema.Generation, orders: list[Order]
    ) -> None:
        self.orders = orders
        self.prompt_tokens = sum(len(order.prompt.tokens) for order in orders)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.choices = [
            Choice(index, orders[index // body.n], body, tokenizer)
            for index in range(len(orders) * body.n)
        ]
        self._cluster = cluster
        self._paused = True
        self._inbox: asyncio.Queue[tuple[int, Token | ApiError]] = asyncio.Queue()
        self._jobs = [
            Job(order.prompt.tokens, order.sampling, body.n, partial(self._deliver, number))
            for number, order in enumerate(orders)
        ]

    async def pieces(self) -> AsyncIterator[Piece]:
        """Submit the prompts, and yield text as it comes. However this ends, all is freed."""
        unfinished, uncounted = len(self.choices), set(self._jobs)
        try:
            while unfinished:
                if self._paused and self._inbox.empty():
                    self._resume()
                number, token = await self._inbox.get()
                if isinstance(token, ApiError):
                    raise token
                job = self._jobs[number]
                choice = self.choices[number * job.n + token.sample]
                if choice.ended:
                    continue
                piece = choice.add(token)
                self.completion_tokens += len(piece.tokens)
                if job in uncounted:
                    uncounted.remove(job)
                    self.cached_tokens += token.cached_tokens
                if piece.finish:
                    unfinished -= 1
                    self._cluster.cancel(job, [token.sample])
                yield piece
        finally:
            self._cancel()

    def abort(self, error: ApiError) -> None:
        self._cancel()
        self._deliver(0, error)

    def _resume(self) -> None:
        self._paused = False
        for number, job in enumerate(self._jobs):
            choices = self.choices[number * job.n :][: job.n]
            self._cluster.submit(job, [n for n, choice in enumerate(choices) if not choice.ended])

    def _set_aside(self) -> None:
        if self._inbox.qsize() >= _BACKLOG_TOKENS:
            self._cancel()

    def _cancel(self) -> None:
        self._paused = True
        for job in self._jobs:
            self._cluster.cancel(job, range(job.n))

    def _deliver(self, number: int, item: Token | ApiError) -> None:
        self._inbox.put_nowait((number, item))
        if self._inbox.qsize() == _BACKLOG_TOKENS:
            asyncio.get_running_loop().call_soon(self._set_aside)
