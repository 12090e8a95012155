"""What every API's edge shares: reading a body, preparing its request, and starting generation."""

import asyncio
import contextlib
import dataclasses
import hashlib
import re
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from router.api.admission import Ticket
from router.api.bodies import Bodies
from router.api.constraints import Constraints, Enforcement
from router.api.fair_threads import FairThreads
from router.dispatch.cluster import Cluster
from router.dispatch.dispatcher import Terms
from router.errors import ApiError
from router.generation import Generation
from router.observability.timing import Arrival
from router.observability.tracker import RequestTracker
from router.peers import Peers
from router.request import GenerationRequest
from router.settings import Limits, Tenant
from router.text.preprocessor import PreparedPrompt, Preprocessor, with_final_rules

# More threads would only take the GIL from the event loop. One is kept for other tenants.
_TEXT_THREADS_PER_TENANT = 4

_Parsed = TypeVar("_Parsed")
_Prepared = tuple[GenerationRequest, list[PreparedPrompt], _Parsed]


class Service:
    def __init__(
        self,
        names: Sequence[str],
        preprocessor: Preprocessor,
        cluster: Cluster,
        tracker: RequestTracker,
    ) -> None:
        self.names, self.model_name, self.preprocessor = names, names[0], preprocessor
        self.cluster, self.tracker = cluster, tracker
        self.peers = Peers(cluster, tracker)
        self._bodies = Bodies()
        self._text_threads = FairThreads(
            "text", _TEXT_THREADS_PER_TENANT + 1, _TEXT_THREADS_PER_TENANT
        )
        self._constraints = Constraints(preprocessor.tokenizer.grammars)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} is not served here. {self.model_name!r} is."
            raise ApiError(message, "model", 404, "model_not_found")

    @contextlib.asynccontextmanager
    async def read(
        self, http: Request, parse: Callable[[bytes, Limits], _Parsed]
    ) -> AsyncIterator[_Parsed]:
        """`parse` runs off the event loop. The body counts against the budget within the block."""
        ticket: Ticket = http.scope["ticket"]
        async with contextlib.AsyncExitStack() as held:
            raw = await ticket.unless_interrupted(held.enter_async_context(self._bodies.read(http)))
            ticket.watch(http.receive)
            if http.method == "POST":
                ticket.admit(1)
            limits = self.cluster.registry.limits()
            work = self._text_threads.run(ticket.tenant, partial(parse, raw, limits))
            yield await ticket.unless_interrupted(work)

    async def generate(
        self,
        http: Request,
        prefix: str,
        parse: Callable[[bytes], tuple[GenerationRequest, _Parsed]],
    ) -> tuple[Generation, _Parsed]:
        """Waits until a worker is ready: once a stream has begun, no HTTP error can be sent."""

        ticket: Ticket = http.scope["ticket"]
        abandoned = threading.Event()
        ticket.interrupted.add_done_callback(lambda _: abandoned.set())

        def prepare(raw: bytes, limits: Limits) -> _Prepared[_Parsed]:
            request, rest = parse(raw)
            prompts = self.preprocessor.prepare(request, limits, abandoned)
            return dataclasses.replace(request, prompts=()), prompts, rest

        parent, state = (http.headers.get(name, "") for name in ("traceparent", "tracestate"))
        ids = prefix + uuid.uuid4().hex, client_request_id(http.scope)
        arrival = Arrival(time.monotonic(), time.time(), parent, state, *ids)
        async with self.read(http, prepare) as (request, prompts, rest):
            salt = _salt(ticket.tenant, request)
            enforcement = Enforcement()
            if constraint := prompts[0].constraint:
                constraint = dataclasses.replace(constraint, salt=salt)
                work = self._constraints.enforce(constraint, ticket.tenant, abandoned)
                enforcement = await ticket.unless_interrupted(work)
            prompts = with_final_rules(prompts, enforcement.grammar, salt)
        ticket.admit(len(prompts) * request.params.n)
        ticket.headers["X-Request-Id"], tokenizer = arrival.request_id, self.preprocessor.tokenizer
        if arrival.client_request_id:
            ticket.headers["X-Client-Request-Id"] = arrival.client_request_id
        terms = Terms(ticket.tenant, request.params.priority, salt)
        if constraint:
            terms.grammar_field = "tools" if constraint.functions else constraint.field
        generation = Generation(
            request,
            prompts,
            terms,
            arrival,
            tokenizer,
            self.cluster,
            self.tracker,
            enforcement.check,
        )
        ticket.interrupted.add_done_callback(lambda error: generation.close(error.result()))
        try:
            if not self.cluster.registry.ready():
                await ticket.unless_interrupted(self.cluster.until_ready())
        except ApiError as error:
            generation.close(error)
            raise
        return generation, rest


def client_request_id(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    given = headers.get("x-client-request-id") or headers.get("x-request-id")
    return given and re.sub("[^ -~]", "?", given[:128])


def _salt(tenant: Tenant, request: GenerationRequest) -> bytes:
    """Its length is no block hash's, so no salt can stand for another's prefix."""
    parts = tenant.name if tenant.private_cache else None, request.params.cache_salt
    return hashlib.sha256(msgspec.json.encode(parts)).digest()[:17] if any(parts) else b""


def respond(http: Request, answer: bytes | AsyncIterator[bytes]) -> Response:
    """With JSON, or with server-sent events."""
    headers = http.scope["ticket"].headers
    if isinstance(answer, bytes):
        return Response(answer, 200, headers, "application/json")
    headers["Cache-Control"] = "no-cache"
    return _EventStream(answer, 200, headers, "text/event-stream")


class _EventStream(StreamingResponse):
    """Its ticket sees the client leave. Starlette's wrappers would slow each token."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # Waking a task resumes every frame of it, and this one is deep in middleware.
        await asyncio.create_task(self._send_body(scope["ticket"].send))
        await send({"type": "http.response.body"})

    async def _send_body(self, bare_send: Send) -> None:
        async for data in self.body_iterator:
            await bare_send({"type": "http.response.body", "body": data, "more_body": True})


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
