"""The whole HTTP application, and the routes that operate the server."""

import logging
from collections.abc import Mapping
from importlib.metadata import version

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from router.api.admission import AdmissionControl
from router.api.anthropic import AnthropicRoutes
from router.api.errors import anthropic_error_body, error_body
from router.api.observing import ObservingRoutes
from router.api.openai.responses import ResponsesRoutes
from router.api.openai.routes import OpenAiRoutes
from router.api.openai.schema import Counts, Upgrade
from router.api.service import Service, client_request_id, json_response
from router.errors import ApiError, ClientLeft
from router.observability.dashboard import Dashboard
from router.observability.ids import listable
from workers.protocol import Role

log = logging.getLogger(__name__)

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def create_app(service: Service) -> AdmissionControl:
    observing = ObservingRoutes(service)
    operating = _OperatingRoutes(service, observing)
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), operating.handle_error)
    routes = OpenAiRoutes(service).routes + operating.routes + observing.routes
    routes += ResponsesRoutes(service).routes + AnthropicRoutes(service).routes
    app = Starlette(routes=routes, exception_handlers=handlers)
    return AdmissionControl(
        app, service.cluster.registry.settings, service.peers, operating.refusal
    )


class _OperatingRoutes:
    def __init__(self, service: Service, observing: ObservingRoutes) -> None:
        self._service = service
        self._observing = observing
        self._dashboard = Dashboard()
        self._registry = service.cluster.registry
        self._metrics = service.tracker.metrics
        self.routes = [
            Route("/", self._page),
            Route("/health", self._health),
            Route("/health/live", self._live),
            Route("/model", self._set_model, methods=["PUT"]),
            Route("/version", self._version),
            Route("/scale", self._set_counts, methods=["PUT"]),
        ]

    def refusal(self, scope: Scope, error: ApiError) -> Response:
        self._metrics.tenants[scope["ticket"].tenant.name].errors[error.status] += 1
        if scope["method"] != "GET" and "X-Request-Id" not in scope["ticket"].headers:
            client_id = client_request_id(scope)
            facts = {
                "path": listable(scope["path"][:200]),
                "tenant": scope["ticket"].tenant.name,
                "status": error.status,
                "client_request_id": client_id and listable(client_id),
            }
            log.info("request refused", extra={"facts": facts})
        shape = anthropic_error_body if scope["path"].startswith("/v1/messages") else error_body
        response = json_response(shape(error), error.status)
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

    async def _live(self, _: Request) -> Response:
        if self._service.peers.failure:  # Its text stays out, since this route needs no key.
            raise ApiError("The server cannot mend itself. Its log says why.", status=503)
        if all(worker.is_lost for worker in self._registry.workers.values()):
            raise ApiError("No worker is left, and none could be replaced.", status=503)
        return json_response({"status": "ok"})

    async def _version(self, _: Request) -> Response:
        return json_response({"version": version("disagg")})

    async def _set_counts(self, http: Request) -> Response:
        async with self._service.read(http, lambda raw, _: Counts.parse(raw)) as body:
            counts = {Role(role): count for role, count in body if count is not None}
        return await self._change(http, counts, None)

    async def _set_model(self, http: Request) -> Response:
        async with self._service.read(http, lambda raw, _: Upgrade.parse(raw)) as body:
            model = body.model
        return await self._change(http, {}, model)

    async def _change(
        self, http: Request, counts: Mapping[Role, int], model: str | None
    ) -> Response:
        """A change that has begun goes on, even if its client leaves."""
        await http.scope["ticket"].unless_interrupted(self._service.peers.change(counts, model))
        return await self._observing.cluster_info(http)
