"""The HTTP routes."""

import asyncio
import time
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router import schema
from router.answer import Answer
from router.cluster import Cluster
from router.errors import ApiError
from router.intake import Intake, Order
from router.replies import Reply

MAX_BODY_BYTES = 16 << 20

_CLIENT_LEFT = 499


def create_app(cluster: Cluster, intake: Intake) -> FastAPI:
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

    def check_ready() -> None:
        if not cluster.roster.ready():
            raise ApiError("No worker is ready.", status=503)

    async def respond(request: Request, body: schema.Generation, orders: list[Order]) -> Response:
        check_ready()
        answer = Answer(cluster, intake.tokenizer, body, orders)
        watcher = asyncio.create_task(_abort_when_client_leaves(request, answer))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.remove)
        reply = Reply(answer, body, intake.model_name, intake.tokenizer)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(reply.events(), 200, headers, "text/event-stream")
        return Response(await reply.whole(), media_type="application/json")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = schema.Completion.parse(await _read(request))
        return await respond(request, body, await asyncio.to_thread(intake.completion, body))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = schema.Chat.parse(await _read(request))
        return await respond(request, body, await asyncio.to_thread(intake.chat, body))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> dict[str, Any]:
        body = schema.Tokenize.parse(await _read(request))
        tokens = await asyncio.to_thread(intake.tokenize, body)
        return {"count": len(tokens), "max_model_len": intake.max_seq_len, "tokens": tokens}

    @app.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        body = schema.Detokenize.parse(await _read(request))
        return {"prompt": await asyncio.to_thread(intake.detokenize, body)}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_model(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, Any]:
        check_ready()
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

    return app


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
    return bytes(body)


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
    return JSONResponse(error.body(), error.status)
