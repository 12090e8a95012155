"""Writes a generation's events in OpenAI's formats, whole or as server-sent events."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from router import events
from router.api.errors import error_body
from router.api.openai import schema
from router.api.openai.logprobs import LogprobsWriter
from router.errors import ApiError
from router.generation import Generation
from router.request import GenerationRequest, Json
from router.text.tokenizer import Tokenizer

_ECHOED_AT_ONCE = 16  # About a millisecond's work, after which other requests have a turn.
_encode = msgspec.json.Encoder().encode


class Options(msgspec.Struct, frozen=True):
    """All that a reply needs of the request's body, which may be too large to keep."""

    is_chat: bool
    stream: bool
    stream_options: schema.StreamOptions
    return_token_ids: bool
    hides_reasoning: bool = False


class ChoiceWriter:
    """`add` a choice's events, and `take` what they amount to: once, or for each chunk."""

    def __init__(self, request: GenerationRequest, options: Options, tokenizer: Tokenizer) -> None:
        self._options = options
        self._may_call = bool(request.constraint and request.constraint.functions)
        wants_logprobs = request.logprobs is not None
        shape: Literal["chat", "completion"] = "chat" if options.is_chat else "completion"
        self._logprobs = LogprobsWriter(tokenizer, shape) if wants_logprobs else None
        wants_prompts = request.params.prompt_logprobs is not None
        self._of_prompt = LogprobsWriter(tokenizer, "prompt") if wants_prompts else None
        self._thoughts: list[str] = []
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._names: dict[int, str] = {}
        self._arguments: dict[int, list[str]] = {}
        self._reason: str | None = None
        self._has_begun = self._has_called = False

    async def add(self, added: list[events.Event]) -> None:
        for event in added:
            match event:
                case events.Sampled():
                    self._tokens.append(event.token)
                    if self._logprobs:
                        self._logprobs.add([event])
                case events.Text():
                    self._texts.append(event.text)
                case events.Reasoning() if not self._options.hides_reasoning:
                    self._thoughts.append(event.text)
                case events.ToolCallStart(index, name):
                    self._names[index], self._arguments[index], self._has_called = name, [], True
                case events.ToolCallArguments(index, text):
                    self._arguments.setdefault(index, []).append(text)
                case events.Finished(reason):
                    self._reason = reason
                case events.PromptLogprobs(tokens, is_echo):
                    writer = self._logprobs if is_echo else self._of_prompt
                    while writer and (some := list(itertools.islice(tokens, _ECHOED_AT_ONCE))):
                        writer.add(some)
                        await asyncio.sleep(0)

    def take(self, index: int) -> Json:
        options, text = self._options, "".join(self._texts)
        logprobs = self._logprobs and self._logprobs.take()
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": self._reason}
        if options.is_chat:
            choice["delta" if options.stream else "message"] = self._message(text)
        else:
            choice["text"] = text
        if self._of_prompt:
            choice |= self._of_prompt.take() or {}
        if options.return_token_ids:
            choice["token_ids"] = self._tokens
        self._tokens, self._texts, self._arguments, self._has_begun = [], [], {}, True
        return choice

    def _message(self, text: str) -> Json:
        message: Json = {} if self._has_begun else {"role": "assistant"}
        # Clients join the deltas, and a message of calls alone has null for its content.
        is_text = not self._may_call or (self._reason and not self._has_called)
        message["content"] = text if is_text else text or None
        if self._thoughts:
            message["reasoning"] = message["reasoning_content"] = "".join(self._thoughts)
            self._thoughts = []
        if self._arguments:
            message["tool_calls"] = [self._call(index) for index in self._arguments]
        return message

    def _call(self, index: int) -> Json:
        call: Json = {"index": index} if self._options.stream else {}
        function = {"arguments": "".join(self._arguments[index])}
        if name := self._names.pop(index, None):  # Only a call's first chunk names it.
            call |= {"id": f"call_{uuid.uuid4().hex}", "type": "function"}
            function = {"name": name} | function
        return call | {"function": function}


class Reply:
    def __init__(self, generation: Generation, options: Options, model: str, tokenizer: Tokenizer):
        self._generation, self._options = generation, options
        request = generation.request
        self._writers = [ChoiceWriter(request, options, tokenizer) for _ in generation.choices]
        chat_object = "chat.completion.chunk" if options.stream else "chat.completion"
        self._head = {
            "id": generation.id,
            "object": chat_object if options.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> bytes:
        with (generation := self._generation):
            while generation.unfinished:
                await generation.more()
                for index, added in generation.take():
                    await self._writers[index].add(added)
        choices = [writer.take(index) for index, writer in enumerate(self._writers)]
        reply = self._head | self._fingerprint() | {"choices": choices, "usage": self._usage()}
        for choice in choices if self._options.is_chat else ():  # vLLM has a chat's at the top.
            reply |= {key: choice.pop(key) for key in {"prompt_logprobs"} & choice.keys()}
        return _encode(reply)

    async def stream(self) -> AsyncIterator[bytes]:
        """A chunk for each token. Those that are ready together go out in one write."""
        options = self._options.stream_options
        chunk = self._head | ({"usage": None} if options.include_usage else {})
        counts_each = options.include_usage and options.continuous_usage_stats
        request = self._generation.request
        is_plain = not (counts_each or self._options.return_token_ids) and request.logprobs is None
        # Most of a choice's chunks differ only in their text. These are the bytes around it.
        frames: dict[int, tuple[bytes, bytes, bytes]] = {}
        unsent: list[bytes] = []
        begun = 0  # how many choices have had a chunk
        try:
            with (generation := self._generation):
                while generation.unfinished:
                    if unsent:
                        yield b"".join(unsent)
                        unsent.clear()
                    await generation.more()
                    if "system_fingerprint" not in chunk:
                        chunk |= self._fingerprint()
                    for index, added in generation.take():
                        last, frame = added[-1], frames.get(index)
                        if frame and len(added) == 2 and type(last) is events.Text and last.text:
                            unsent.append(frame[0] + _encode(last.text) + frame[2])
                            continue
                        # OpenAI's client needs a chat's choices to begin in their order.
                        for earlier in range(begun, index if self._options.is_chat else 0):
                            unsent.append(await self._chunk(chunk, earlier, [], counts_each))
                        begun = max(begun, index + 1)
                        unsent.append(await self._chunk(chunk, index, added, counts_each))
                        if is_plain and not frame:
                            blank = await self._chunk(chunk, index, [events.Text("\0")], False)
                            frames[index] = blank.rpartition(_encode("\0"))
            if options.include_usage:
                unsent.append(_event(chunk | {"choices": [], "usage": self._usage()}))
        except ApiError as error:
            unsent.append(_event(error_body(error)))
        yield b"".join(unsent) + b"data: [DONE]\n\n"

    async def _chunk(
        self, head: Json, index: int, added: list[events.Event], counts: bool
    ) -> bytes:
        await self._writers[index].add(added)
        head["choices"] = [self._writers[index].take(index)]
        if counts:
            head["usage"] = self._usage()
        return _event(head)

    def _fingerprint(self) -> Json:
        """It is known once a worker has been asked."""
        version = self._generation.terms.version
        return {} if version is None else {"system_fingerprint": f"fp_{version}"}

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        }


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)
