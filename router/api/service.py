"""What every API's edge shares: reading a body, preparing its request, and starting generation."""

import asyncio
import contextlib
import dataclasses
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from router.api.admission import Ticket
from router.api.bodies import Bodies
from router.dispatch.cluster import Cluster
from router.errors import ApiError
from router.generation import Generation
from router.observability.timing import Arrival
from router.observability.tracker import RequestTracker
from router.request import Constraint, GenerationRequest
from router.settings import Limits
from router.text.preprocessor import PreparedPrompt, Preprocessor

_Parsed = TypeVar("_Parsed")
_Prepared = tuple[GenerationRequest, list[PreparedPrompt], _Parsed]


class Service:
    def __init__(
        self, model_name: str, preprocessor: Preprocessor, cluster: Cluster, tracker: RequestTracker
    ) -> None:
        self.model_name, self.preprocessor = model_name, preprocessor
        self.cluster, self.tracker = cluster, tracker
        self._bodies = Bodies()
        # Grammars compile on a thread of their own, so that they cannot starve tokenizing.
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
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
            yield await ticket.unless_interrupted(asyncio.to_thread(parse, raw, limits))

    async def generate(
        self,
        http: Request,
        prefix: str,
        parse: Callable[[bytes], tuple[GenerationRequest, _Parsed]],
    ) -> tuple[Generation, _Parsed]:
        """Waits until a worker is ready: once a stream has begun, no HTTP error can be sent."""

        def prepare(raw: bytes, limits: Limits) -> _Prepared[_Parsed]:
            request, rest = parse(raw)
            prompts = self.preprocessor.prepare(request, limits)
            return dataclasses.replace(request, prompts=()), prompts, rest

        ticket: Ticket = http.scope["ticket"]
        parent, state = (http.headers.get(name, "") for name in ("traceparent", "tracestate"))
        arrival = Arrival(time.monotonic(), time.time(), parent, state, prefix + uuid.uuid4().hex)
        async with self.read(http, prepare) as (request, prompts, rest):
            if request.constraint:
                grammar = await ticket.unless_interrupted(self._grammar(request.constraint))
                prompts = [prompt.with_grammar(grammar) for prompt in prompts]
        ticket.admit(len(prompts) * request.params.n)
        ticket.headers["X-Request-Id"], tokenizer = arrival.request_id, self.preprocessor.tokenizer
        generation = Generation(request, prompts, arrival, tokenizer, self.cluster, self.tracker)
        ticket.interrupted.add_done_callback(lambda error: generation.close(error.result()))
        try:
            if not self.cluster.registry.ready():
                await ticket.unless_interrupted(self.cluster.until_ready())
        except ApiError as error:
            generation.close(error)
            raise
        return generation, rest

    async def _grammar(self, constraint: Constraint) -> str:
        grammars, abandoned = self.preprocessor.tokenizer.grammars, threading.Event()
        if grammar := grammars.known(constraint):
            return grammar
        try:
            work = self._grammar_thread.submit(grammars.write, constraint, abandoned)
            return await asyncio.wrap_future(work)
        finally:
            abandoned.set()


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
