"""The HTTP routes."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from router import schema
from router.answer import Answer
from router.bodies import Bodies
from router.cluster import Cluster
from router.dashboard import Dashboard
from router.door import Door, Ticket
from router.errors import ApiError, ClientLeft
from router.grammar import Constraint
from router.intake import Intake, Order, constraint_of, with_grammar
from router.monitor import Monitor
from router.replies import Reply
from router.timing import Arrival
from workers.protocol import Role

if TYPE_CHECKING:
    from router.traces import Traces

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_Body = TypeVar("_Body", bound=schema.Body)
_Generation = TypeVar("_Generation", bound=schema.Generation)
_Taken = TypeVar("_Taken")


def create_app(
    cluster: Cluster,
    intake: Intake,
    scale: Callable[[Mapping[Role, int]], Awaitable[None]],
    api_key: str | None,
    traces: "Traces | None" = None,
) -> Door:
    app = FastAPI(openapi_url=None)
    monitor, dashboard = Monitor(cluster, intake.model_name, traces), Dashboard()
    created, bodies = int(time.time()), Bodies()
    grammar_thread = ThreadPoolExecutor(1, "grammar")

    def refusal(scope: Scope, error: ApiError) -> Response:
        monitor.metrics.errors.labels(error.status).inc()
        # A browser cannot send a key until it has the page that asks for one.
        is_page = error.status == 401 and (scope["method"], scope["path"]) == ("GET", "/")
        response = dashboard.response(401) if is_page else JSONResponse(error.body(), error.status)
        response.headers.update(_ERROR_HEADERS.get(error.status, {}) | _id_header(scope))
        return response

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {request.url.path[:200]}", status=error.status_code)
        return refusal(request.scope, error if isinstance(error, ApiError) else ClientLeft())

    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    def card() -> dict[str, Any]:
        return {
            "id": intake.model_name,
            "object": "model",
            "created": created,
            "owned_by": "disagg",
            "max_model_len": cluster.roster.limits().max_seq_len,
        }

    @contextlib.asynccontextmanager
    async def read(
        request: Request, kind: type[_Body], take: Callable[[Intake, _Body], _Taken]
    ) -> AsyncIterator[tuple[_Body, _Taken]]:
        def parse_and_take() -> tuple[_Body, _Taken]:
            body = kind.parse(raw)
            return body, take(now, body)

        ticket: Ticket = request.scope["ticket"]
        async with contextlib.AsyncExitStack() as held:
            raw = await ticket.unless_interrupted(held.enter_async_context(bodies.read(request)))
            ticket.watch(request.receive)
            if request.method == "POST":
                ticket.admit(1)
            now = dataclasses.replace(intake, limits=cluster.roster.limits())
            yield await ticket.unless_interrupted(asyncio.to_thread(parse_and_take))

    async def write_grammar(constraint: Constraint) -> str:
        """However many new schemas come, they take no thread that other requests need."""
        writer, abandoned = intake.tokenizer.grammars, threading.Event()
        if grammar := writer.known(constraint):
            return grammar
        try:
            return await asyncio.wrap_future(
                grammar_thread.submit(writer.write, constraint, abandoned)
            )
        finally:
            abandoned.set()

    async def respond(
        request: Request,
        kind: type[_Generation],
        take: Callable[[Intake, _Generation], list[Order]],
    ) -> Response:
        trace = (request.headers.get(name, "") for name in ("traceparent", "tracestate"))
        arrival = Arrival(time.monotonic(), time.time(), *trace)
        ticket: Ticket = request.scope["ticket"]
        async with read(request, kind, take) as (body, orders):
            if constraint := constraint_of(body):
                grammar = await ticket.unless_interrupted(write_grammar(constraint))
                orders = [with_grammar(order, grammar) for order in orders]
        ticket.admit(len(orders) * body.n)
        answer = Answer(cluster, monitor, intake.tokenizer, body, orders, arrival)
        request.scope["answer_id"] = answer.id
        ticket.interrupted.add_done_callback(lambda error: answer.close(error.result()))
        try:
            # Once a stream has begun, it is too late for an error's status.
            if not cluster.roster.ready():
                await ticket.unless_interrupted(cluster.until_ready())
        except ApiError as error:
            answer.close(error)
            raise
        reply = Reply(answer, body, intake.model_name, intake.tokenizer)
        headers = _id_header(request.scope)
        if body.stream:
            headers["Cache-Control"] = "no-cache"
            return StreamingResponse(reply.events(), 200, headers, "text/event-stream")
        return Response(await reply.whole(), 200, headers, "application/json")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, schema.Completion, Intake.completion)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, schema.Chat, Intake.chat)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        async with read(request, schema.Tokenize, Intake.tokenize) as (_, tokens):
            longest = cluster.roster.limits().max_seq_len
            return _json({"count": len(tokens), "max_model_len": longest, "tokens": tokens})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with read(request, schema.Detokenize, Intake.detokenize) as (_, text):
            return _json({"prompt": text})

    @app.put("/scale")
    async def set_counts(request: Request) -> Response:
        async with read(request, schema.Counts, lambda *_: None) as (body, _):
            counts = {Role(role): count for role, count in body if count is not None}
        # A change that has begun goes on, even if its client leaves.
        await request.scope["ticket"].unless_interrupted(asyncio.shield(scale(counts)))
        return await cluster_info()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_model(name)
        return card()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        if not cluster.roster.ready():
            raise ApiError("No worker is ready.", status=503)
        return {"status": "ok"}

    @app.get("/version")
    async def our_version() -> dict[str, Any]:
        return {"version": version("disagg")}

    @app.get("/cluster_info")
    async def cluster_info() -> Response:
        workers = [
            {"id": member.id, "role": member.role, "state": member.state, "pids": member.info.pids}
            | msgspec.structs.asdict(member.status)
            for member in cluster.roster.members.values()
        ]
        return _json({"workers": workers})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(monitor.metrics.render(), media_type=monitor.metrics.CONTENT_TYPE)

    @app.get("/perf_metrics")
    async def perf_metrics(request: Request) -> Response:
        try:
            since = float(request.query_params.get("since", 0))
        except ValueError:
            raise ApiError("since must be a Unix time, in seconds.", "since") from None
        return _json(monitor.recent(since))

    @app.get("/")
    async def page() -> Response:
        return dashboard.response()

    return Door(app, api_key, cluster.roster.settings.max_open_choices, refusal)


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def _id_header(scope: Scope) -> dict[str, str]:
    return {"X-Request-Id": scope["answer_id"]} if "answer_id" in scope else {}
