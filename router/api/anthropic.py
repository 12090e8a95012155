"""Anthropic's Messages API. A request is read as the chat completion that it amounts to."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router.api.blocks import Block, BlockReply, Kind
from router.api.body import Body
from router.api.errors import anthropic_error_body
from router.api.openai.schema import MAX_TOOLS, Chat
from router.api.service import Service, json_response, respond
from router.errors import ApiError
from router.events import FinishReason
from router.generation import Generation
from router.request import GenerationRequest, Json
from router.settings import Limits

_REASONS = {FinishReason.LENGTH: "max_tokens", FinishReason.TOOL_CALLS: "tool_use"}
# Claude Code begins with this line. It differs each time, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def _blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Content(Body):
    """Clients send blocks back with whatever has been added to them."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[Any] = ""


_Contents = Annotated[list[_Content], Field(fail_fast=True), BeforeValidator(_blocks)]


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: _Contents

    def turns(self) -> list[Json]:
        """Each tool's result is a turn of its own, before the rest."""
        of = {
            kind: [b for b in self.content if b.type == kind]
            for kind in ("text", "tool_use", "tool_result")
        }
        turn: Json = {"role": self.role, "content": [block.text for block in of["text"]]}
        if thinking := "\n".join(filter(None, (block.thinking for block in self.content))):
            turn["reasoning_content"] = thinking
        calls = (
            {"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in of["tool_use"]
        )
        results: list[Json] = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.content}
            for block in of["tool_result"]
        ]
        return results + [turn | {"tool_calls": list(calls)}] * bool(of["text"] or not results)


class _Tool(Body):
    model_config = ConfigDict(extra="ignore")

    type: Literal["custom"] = "custom"  # The others are run by Anthropic's own servers.
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")
    strict: bool | None = None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = ""


class _Format(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Body):
    effort: str = ""
    format: _Format | None = None


class Messages(Body):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    system: _Contents = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] = []
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    context_management: Any = None  # It lets a server drop old turns, which we never do.
    chat_template_kwargs: dict[str, Any] = {}

    def to_chat(self) -> Chat:
        same = {"max_tokens", "temperature", "top_p", "top_k", "seed", "chat_template_kwargs"}
        same |= {"priority", "cache_salt"}
        turns = [turn for message in self.messages for turn in message.turns()]
        system = [block.text for block in self.system if not block.text.startswith(_BILLING)]
        choice, thinking = self.tool_choice, self.thinking
        chat = self.model_dump(include=same) | {
            "messages": [{"role": "system", "content": system}] * bool(system) + turns,
            "continue_final_message": turns[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            "tools": [
                {
                    "type": "function",
                    "function": tool.model_dump(exclude={"type"}, exclude_none=True),
                }
                for tool in self.tools
            ],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        if thinking:
            chat["reasoning_effort"] = (
                "none" if thinking.type == "disabled" else self.output_config.effort
            )
            chat["thinking_token_budget"] = thinking.budget_tokens
        if form := self.output_config.format or self.output_format:
            wanted = {"schema": form.definition, "strict": True}
            chat["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return Chat.check(chat)


class _Reply(BlockReply):
    def __init__(self, generation: Generation, model: str) -> None:
        super().__init__(generation)
        self._head = {"id": generation.id, "type": "message", "role": "assistant", "model": model}

    def begin(self) -> list[Json]:
        nothing: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self._head | nothing | self._usage()}]

    def open(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grow(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def close(self, block: Block) -> list[Json]:
        delta = {"type": "signature_delta", "signature": block.id}
        signed: list[Json] = [{"type": "content_block_delta", "index": block.index, "delta": delta}]
        stop = {"type": "content_block_stop", "index": block.index}
        return [*signed * (block.kind is Kind.REASONING), stop]

    def end(self) -> tuple[Json, list[Json]]:
        assert self.finished is not None
        stop = self.finished.stop_string
        reason = _REASONS.get(self.finished.reason, "stop_sequence" if stop else "end_turn")
        ending = {"stop_reason": reason, "stop_sequence": stop}
        whole = self._head | {"content": list(map(_content, self.blocks))} | ending | self._usage()
        last = {"type": "message_delta", "delta": ending} | self._usage()
        return whole, [last, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [anthropic_error_body(error)]

    def _usage(self) -> Json:
        generation, cached = self.generation, self.generation.cached_tokens
        counts = {"input_tokens": generation.prompt_tokens - cached}
        counts |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"usage": counts | {"output_tokens": generation.completion_tokens}}


def _content(block: Block) -> Json:
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is Kind.REASONING:
        # Nothing checks a signature here, but some clients drop thinking that has none.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    try:
        given = msgspec.json.decode(block.text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):  # It has just begun, or was cut short.
        given = msgspec.Raw(b"{}")
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": given}


class AnthropicRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("/v1/messages", self._messages, methods=["POST"]),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
        ]

    async def _messages(self, http: Request) -> Response:
        def parse(raw: bytes) -> tuple[GenerationRequest, bool]:
            body = self._read(raw)
            return replace(body.to_chat().to_request(), lowers_max_tokens=True), body.stream

        generation, streams = await self._service.generate(http, "msg_", parse)
        reply = _Reply(generation, self._service.model_name)
        return respond(http, reply.stream() if streams else await reply.whole())

    async def _count_tokens(self, http: Request) -> Response:
        def count(raw: bytes, limits: Limits) -> int:
            chat, tokenize = self._read(raw).to_chat(), self._service.preprocessor.tokenize
            return len(tokenize(chat.to_conversation(chat.messages), False, limits))

        async with self._service.read(http, count) as tokens:
            return json_response({"input_tokens": tokens})

    def _read(self, raw: bytes) -> Messages:
        body = Messages.parse(raw)
        self._service.check_model(body.model)
        return body
