"""The whole HTTP application, and the routes that operate and observe the server."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from router.api.admission import AdmissionControl
from router.api.errors import error_body
from router.api.openai.routes import OpenAiRoutes
from router.api.openai.schema import Counts
from router.api.service import Service, json_response
from router.errors import ApiError, ClientLeft
from router.observability.dashboard import Dashboard
from workers.protocol import Role

Scale = Callable[[Mapping[Role, int]], Awaitable[None]]

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def create_app(service: Service, scale: Scale, api_key: str | None) -> AdmissionControl:
    operating = _OperatingRoutes(service, scale)
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), operating.handle_error)
    routes = OpenAiRoutes(service).routes + operating.routes
    app = Starlette(routes=routes, exception_handlers=handlers)
    most = service.cluster.registry.settings.max_open_choices
    return AdmissionControl(app, api_key, most, operating.refusal)


class _OperatingRoutes:
    def __init__(self, service: Service, scale: Scale) -> None:
        self._service, self._scale, self._dashboard = service, scale, Dashboard()
        self._registry, self._metrics = service.cluster.registry, service.tracker.metrics
        self.routes = [
            Route("/", self._page),
            Route("/health", self._health),
            Route("/version", self._version),
            Route("/cluster_info", self._cluster_info),
            Route("/metrics", self._prometheus),
            Route("/perf_metrics", self._perf_metrics),
            Route("/scale", self._set_counts, methods=["PUT"]),
        ]

    def refusal(self, scope: Scope, error: ApiError) -> Response:
        self._metrics.errors.labels(error.status).inc()
        response = json_response(error_body(error), error.status)
        # A browser cannot send a key until it has the page that asks for one.
        if error.status == 401 and (scope["method"], scope["path"]) == ("GET", "/"):
            response = self._dashboard.response(401)
        response.headers.update(_ERROR_HEADERS.get(error.status, {}) | scope["ticket"].headers)
        return response

    async def handle_error(self, http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {http.url.path[:200]}", status=error.status_code)
        return self.refusal(http.scope, error if isinstance(error, ApiError) else ClientLeft())

    async def _page(self, _: Request) -> Response:
        return self._dashboard.response()

    async def _health(self, _: Request) -> Response:
        if not self._registry.ready():
            raise ApiError("No worker is ready.", status=503)
        return json_response({"status": "ok"})

    async def _version(self, _: Request) -> Response:
        return json_response({"version": version("disagg")})

    async def _cluster_info(self, _: Request) -> Response:
        workers = [
            {"id": worker.id, "role": worker.role, "state": worker.state, "pids": worker.info.pids}
            | msgspec.structs.asdict(worker.status)
            for worker in self._registry.workers.values()
        ]
        return json_response({"workers": workers})

    async def _prometheus(self, _: Request) -> Response:
        return Response(self._metrics.render(), media_type=self._metrics.CONTENT_TYPE)

    async def _perf_metrics(self, http: Request) -> Response:
        try:
            since = float(http.query_params.get("since", 0))
        except ValueError:
            raise ApiError("since must be a Unix time, in seconds.", "since") from None
        return json_response(self._service.tracker.recent(since))

    async def _set_counts(self, http: Request) -> Response:
        async with self._service.read(http, lambda raw, _: Counts.parse(raw)) as body:
            counts = {Role(role): count for role, count in body if count is not None}
        # A change that has begun goes on, even if its client leaves.
        change = asyncio.gather(self._scale(counts), return_exceptions=True)
        (error,) = await http.scope["ticket"].unless_interrupted(asyncio.shield(change))
        if error:
            raise error
        return await self._cluster_info(http)
