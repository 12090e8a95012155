"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, StrictInt
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from router import schema
from router.answer import Answer
from router.cluster import Cluster
from router.door import Door, refusal
from router.errors import ApiError
from router.intake import Intake, Order
from router.replies import Reply
from workers.protocol import Role

MAX_BODY_BYTES = 16 << 20

_CLIENT_LEFT = 499
_Body = TypeVar("_Body", bound=schema.Body)
_Taken = TypeVar("_Taken")


class Counts(schema.Body):
    """A role that is left out stays as it is."""

    context: StrictInt | None = Field(None, ge=0, le=1024)
    generation: StrictInt | None = Field(None, ge=1, le=1024)


def create_app(
    cluster: Cluster,
    intake: Intake,
    scale: Callable[[Mapping[Role, int]], Awaitable[None]],
    api_key: str | None,
) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    card = {
        "id": intake.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "disagg",
        "max_model_len": intake.max_seq_len,
    }
    watchers: set[asyncio.Task[None]] = set()

    async def respond(request: Request, body: schema.Generation, orders: list[Order]) -> Response:
        answer = Answer(cluster, intake.tokenizer, body, orders)
        request.scope["ticket"].count(len(answer.choices))
        watcher = asyncio.create_task(_abort_when_client_leaves(request, answer))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.remove)
        # Once a stream has begun, it is too late for an error's status.
        await cluster.until_ready(unless=watcher)
        reply = Reply(answer, body, intake.model_name, intake.tokenizer)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(reply.events(), 200, headers, "text/event-stream")
        return Response(await reply.whole(), media_type="application/json")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, *await _read(request, schema.Completion, intake.completion))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, *await _read(request, schema.Chat, intake.chat))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        _, tokens = await _read(request, schema.Tokenize, intake.tokenize)
        content = {"count": len(tokens), "max_model_len": intake.max_seq_len, "tokens": tokens}
        return Response(msgspec.json.encode(content), media_type="application/json")

    @app.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        _, text = await _read(request, schema.Detokenize, intake.detokenize)
        return {"prompt": text}

    @app.put("/scale")
    async def set_counts(request: Request) -> dict[str, Any]:
        _, counts = await _read(request, Counts, lambda body: body.model_dump(exclude_none=True))
        await scale({Role(role): count for role, count in counts.items()})
        return await cluster_info()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_model(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, Any]:
        if not cluster.roster.ready():
            raise ApiError("No worker is ready.", status=503)
        return {"status": "ok"}

    @app.get("/version")
    async def our_version() -> dict[str, Any]:
        return {"version": version("disagg")}

    @app.get("/cluster_info")
    async def cluster_info() -> dict[str, Any]:
        return {
            "workers": [
                {"id": member.id, "role": member.role, "state": member.state}
                | {"pids": member.info.pids}
                | msgspec.structs.asdict(member.status)
                for member in cluster.roster.members.values()
            ]
        }

    return Door(app, api_key, cluster.roster.settings.max_open_choices)


async def _read(
    request: Request, kind: type[_Body], take: Callable[[_Body], _Taken]
) -> tuple[_Body, _Taken]:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)

    def parse_and_take() -> tuple[_Body, _Taken]:
        body = kind.parse(bytes(raw))
        return body, take(body)

    return await asyncio.to_thread(parse_and_take)


async def _abort_when_client_leaves(request: Request, answer: Answer) -> None:
    # The server also says this once the response is complete, so the task always ends.
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.abort(ApiError("The client left.", status=_CLIENT_LEFT))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.url.path[:200]}", status=error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("The client left.", status=_CLIENT_LEFT)
    return refusal(error)
