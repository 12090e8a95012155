"""Writes an answer in OpenAI's formats, whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from router import schema
from router.answer import Answer, Piece
from router.errors import ApiError
from router.intake import Order
from router.logprobs import LogprobsWriter
from router.messages import MessageWriter
from router.tokenizer import Tokenizer

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode


class ChoiceWriter:
    def __init__(self, index: int, body: schema.Generation, order: Order, tokenizer: Tokenizer):
        self._index, self._body, self._chat = index, body, isinstance(body, schema.Chat)
        self._message = MessageWriter(body, order, tokenizer.template.call_format)
        is_scored = order.sampling.logprobs is not None
        self._logprobs = LogprobsWriter(tokenizer, self._chat) if is_scored else None
        self._tokens: list[int] = []

    @property
    def is_ready(self) -> bool:
        """A chunk's log-probabilities belong to its own text, so they wait for any that is held."""
        return self._logprobs is None or not self._message.is_holding

    async def add(self, piece: Piece) -> None:
        self._message.add(piece)
        self._tokens += piece.tokens
        if self._logprobs:
            if piece.echoed:
                await asyncio.to_thread(self._logprobs.add, piece.echoed)
            self._logprobs.add(piece.scored)

    def take(self) -> Json:
        delta, tokens, self._tokens = self._message.take(), self._tokens, []
        choice: Json = {
            "index": self._index,
            "logprobs": self._logprobs and self._logprobs.take(),
            "finish_reason": delta.finish_reason,
        }
        if self._chat:
            choice["delta" if self._body.stream else "message"] = delta.message
        else:
            choice["text"] = delta.message["content"]
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
        return choice


class Reply:
    def __init__(
        self, answer: Answer, body: schema.Generation, model_name: str, tokenizer: Tokenizer
    ) -> None:
        self._answer, self._body = answer, body
        self._writers = [
            ChoiceWriter(index, body, answer.orders[index // body.n], tokenizer)
            for index in range(len(answer.choices))
        ]
        self._chat = isinstance(body, schema.Chat)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": answer.id,
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> bytes:
        answer = self._answer
        with answer:
            while answer.unfinished:
                await answer.more()
                for piece in answer.take():
                    await self._writers[piece.index].add(piece)
            written = [writer.take() for writer in self._writers]
        return _encode(self._head | {"choices": written, "usage": self._usage()})

    async def events(self) -> AsyncIterator[bytes]:
        """An event for each token. Those that are ready together go out in one write."""
        answer, options = self._answer, self._body.stream_options
        chunk = self._head | ({"usage": None} if options.include_usage else {})
        counts_each = options.include_usage and options.continuous_usage_stats
        unsent: list[bytes] = []
        try:
            with answer:
                while answer.unfinished:
                    if unsent:
                        yield b"".join(unsent)
                        unsent.clear()
                    await answer.more()
                    for piece in answer.take():
                        writer = self._writers[piece.index]
                        await writer.add(piece)
                        if not writer.is_ready:
                            continue
                        chunk["choices"] = [writer.take()]
                        if counts_each:
                            chunk["usage"] = self._usage()
                        unsent.append(_event(chunk))
            if options.include_usage:
                unsent.append(_event(self._head | {"choices": [], "usage": self._usage()}))
        except ApiError as error:
            unsent.append(_event(error.body()))
        yield b"".join(unsent) + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        answer = self._answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        }


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)
