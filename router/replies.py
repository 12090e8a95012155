"""Writes an answer in OpenAI's formats, whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from router import schema
from router.answer import Answer, Piece, Scored
from router.errors import ApiError
from router.messages import MessageWriter
from router.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_MANY_SCORES = 64  # More than these are written on a thread, so that other streams go on.
_encode = msgspec.json.Encoder().encode


class Reply:
    def __init__(
        self, answer: Answer, body: schema.Generation, model_name: str, tokenizer: Tokenizer
    ) -> None:
        self._answer, self._body, self._tokenizer = answer, body, tokenizer
        self._writers: dict[int, MessageWriter] = {}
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
        choices = [Piece(index) for index in range(len(answer.choices))]
        with answer:
            while answer.unfinished:
                await answer.more()
                for piece in answer.take():
                    choices[piece.index].extend(piece)
            if sum(len(choice.scored) for choice in choices) > _MANY_SCORES:
                written = [await asyncio.to_thread(self._encoded, choice) for choice in choices]
            else:
                written = [self._encoded(choice) for choice in choices]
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
                        if len(piece.scored) > _MANY_SCORES:
                            chunk["choices"] = [await asyncio.to_thread(self._encoded, piece)]
                        else:
                            chunk["choices"] = [self._choice(piece)]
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

    def _encoded(self, piece: Piece) -> msgspec.Raw:
        return msgspec.Raw(_encode(self._choice(piece)))

    def _choice(self, piece: Piece) -> Json:
        if piece.index not in self._writers:
            order = self._answer.orders[piece.index // self._body.n]
            form = self._tokenizer.template.call_format
            self._writers[piece.index] = MessageWriter(self._body, order, form)
        delta = self._writers[piece.index].add(piece)
        choice: Json = {
            "index": piece.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if self._chat:
            choice["delta" if self._body.stream else "message"] = delta.message
        else:
            choice["text"] = piece.text
        if piece.scored:
            write = self._chat_logprobs if self._chat else self._completion_logprobs
            choice["logprobs"] = write(piece.scored)
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _chat_logprobs(self, scored: list[Scored]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelled = list(self._tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelled}

        return {
            "content": [
                entry(s.token, s.score.logprob) | {"top_logprobs": [entry(*t) for t in s.score.top]}
                for s in scored
                if s.score
            ]
        }

    def _completion_logprobs(self, scored: list[Scored]) -> Json:
        def top(s: Scored) -> dict[str, float] | None:
            if s.score is None:
                return None
            named: dict[str, float] = {}
            for token, logprob in (*s.score.top, (s.token, s.score.logprob)):
                named.setdefault(self._name(token), _finite(logprob))
            return named

        return {
            "tokens": [self._name(s.token) for s in scored],
            "token_logprobs": [s.score and _finite(s.score.logprob) for s in scored],
            "top_logprobs": [top(s) for s in scored],
            "text_offset": [s.offset for s in scored],
        }

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)
