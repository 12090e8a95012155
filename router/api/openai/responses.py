"""OpenAI's Responses API: its routes, its reply, and its typed stream events."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router.api.blocks import Block, BlockReply, Kind
from router.api.openai.responses_schema import Create, Item, qualified
from router.api.service import Service, json_response, respond
from router.errors import ApiError
from router.events import FinishReason
from router.generation import Generation
from router.request import GenerationRequest, Json

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"previous_response_id", "store", "temperature", "text", "tool_choice", "tools", "top_p"}
_NAMES = {  # the start of an item's id, and of its events' types
    Kind.TEXT: ("msg", "output_text"),
    Kind.REASONING: ("rs", "reasoning_text"),
    Kind.CALL: ("fc", "function_call_arguments"),
}


class _Stored(msgspec.Struct):
    """It has the whole conversation, so it outlives the responses before it."""

    response: Json
    input: msgspec.Raw


class _Reply(BlockReply):
    def __init__(
        self, generation: Generation, head: Json, keep: Callable[[Json], Awaitable[None]]
    ) -> None:
        super().__init__(generation)
        self._head = head | {
            "id": generation.id,
            "object": "response",
            "created_at": int(time.time()),
        }
        self._keep, self._numbers = keep, itertools.count()
        self._namespaced = {
            qualified(group["name"], tool["name"]): {
                "namespace": group["name"],
                "name": tool["name"],
            }
            for group in head["tools"]
            for tool in group.get("tools", ())
        }

    def begin(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        added = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind is not Kind.CALL:
            item["content"] = []
            added.append(self._about(block, "content_part.added", part=_part(block)))
        return added

    def grow(self, block: Block, text: str) -> list[Json]:
        return [self._about(block, f"{_NAMES[block.kind][1]}.delta", delta=text)]

    def close(self, block: Block) -> list[Json]:
        kind = f"{_NAMES[block.kind][1]}.done"
        item = self._item(block, self._status())
        if block.kind is Kind.CALL:
            done = [self._about(block, kind, arguments=block.text, name=item["name"])]
        else:
            done = [self._about(block, kind, text=block.text)]
            done.append(self._about(block, "content_part.done", part=_part(block)))
        return [*done, self._event("output_item.done", output_index=block.index, item=item)]

    def end(self) -> tuple[Json, list[Json]]:
        generation, response = self.generation, self._response(status := self._status())
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        return response, [self._event(status, response=response)]

    async def keep(self, reply: Json) -> None:
        await self._keep(reply)

    def fail(self, error: ApiError) -> list[Json]:
        failure = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=self._response("failed") | {"error": failure})]

    def _status(self) -> str:
        is_cut = self.finished and self.finished.reason is FinishReason.LENGTH
        return "incomplete" if is_cut else "completed"

    def _response(self, status: str) -> Json:
        last = "completed" if status == "completed" else "incomplete"
        output = [self._item(b, last if b is self.blocks[-1] else "completed") for b in self.blocks]
        nothing = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | nothing | {"status": status, "output": output}

    def _item(self, block: Block, status: str) -> Json:
        return _item(block, status) | self._namespaced.get(block.name, {})

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        fields |= {} if block.kind is Kind.CALL else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind is Kind.TEXT else {})


def _item(block: Block, status: str) -> Json:
    item: Json = {"id": _id(block), "status": status}
    if block.kind is Kind.CALL:
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    if block.kind is Kind.TEXT:
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
    return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}


class ResponsesRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._responses = service.peers.responses
        self.routes = [
            Route("/v1/responses", self._create, methods=["POST"]),
            Route("/v1/responses/{id}", self._stored, methods=["GET", "DELETE"]),
        ]

    async def _create(self, http: Request) -> Response:
        loop = asyncio.get_running_loop()

        def parse(raw: bytes) -> tuple[GenerationRequest, tuple[Json, bytes, bool]]:
            body, history = Create.parse(raw), []
            self._service.check_model(body.model)
            if name := body.previous_response_id:
                finding = self._find(http, name, "previous_response_id")
                earlier = _decode(asyncio.run_coroutine_threadsafe(finding, loop).result())
                items = msgspec.json.decode(earlier.input) + earlier.response["output"]
                history = list(map(Item.model_validate, items))
            items = [item.model_dump(exclude_defaults=True) for item in history + body.input]
            head = body.model_dump(include=_ECHOED) | {"model": self._service.model_name}
            kept = msgspec.json.encode(items) if body.store else b""
            return body.to_chat(history).to_request(), (head, kept, body.stream)

        async def keep(response: Json) -> None:
            if not kept:
                return
            data = msgspec.json.encode(_Stored(response, msgspec.Raw(kept)))
            if self._responses.has_room_for(data):
                await self._responses.put(_tenant(http), generation.id, data)
            else:
                response["store"] = False

        generation, (head, kept, streams) = await self._service.generate(http, "resp_", parse)
        reply = _Reply(generation, head, keep)
        return respond(http, reply.stream() if streams else await reply.whole())

    async def _stored(self, http: Request) -> Response:
        name = http.path_params["id"][:200]
        data = await self._find(http, name, None)
        if http.method == "DELETE":
            await self._responses.put(_tenant(http), name, None)
            return json_response({"id": name, "object": "response", "deleted": True})
        stored = await asyncio.to_thread(_decode, data)
        return json_response(stored.response)

    async def _find(self, http: Request, name: str, param: str | None) -> bytes:
        if (data := await self._responses.get(_tenant(http), name)) is None:
            message = (
                f"The response {name!r} was not found. It was never stored, or has been forgotten "
                "to make room. Send the whole conversation as input."
            )
            raise ApiError(message, param, 404, "previous_response_not_found" if param else None)
        return data


def _decode(data: bytes) -> _Stored:
    return msgspec.json.decode(data, type=_Stored)


def _tenant(http: Request) -> str:
    """A tenant can find only its own."""
    return str(http.scope["ticket"].tenant.name)
