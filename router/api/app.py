"""The whole HTTP application, and the routes that operate and observe the server."""

import logging
from collections.abc import Mapping
from importlib.metadata import version

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from router.api.admission import AdmissionControl
from router.api.anthropic import AnthropicRoutes
from router.api.errors import anthropic_error_body, error_body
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
    operating = _OperatingRoutes(service)
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect), operating.handle_error)
    routes = OpenAiRoutes(service).routes + operating.routes
    routes += ResponsesRoutes(service).routes + AnthropicRoutes(service).routes
    app = Starlette(routes=routes, exception_handlers=handlers)
    return AdmissionControl(
        app, service.cluster.registry.settings, service.peers, operating.refusal
    )


class _OperatingRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._dashboard = service, Dashboard()
        self._registry, self._metrics = service.cluster.registry, service.tracker.metrics
        self.routes = [
            Route("/", self._page),
            Route("/health", self._health),
            Route("/health/live", self._live),
            Route("/model", self._set_model, methods=["PUT"]),
            Route("/version", self._version),
            Route("/cluster_info", self._cluster_info),
            Route("/metrics", self._prometheus),
            Route("/perf_metrics", self._perf_metrics),
            Route("/scale", self._set_counts, methods=["PUT"]),
        ]

    def refusal(self, scope: Scope, error: ApiError) -> Response:
        self._metrics.errors.labels(error.status).inc()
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
        if all(worker.is_lost for worker in self._registry.workers.values()):
            raise ApiError("No worker is left, and none could be replaced.", status=503)
        return json_response({"status": "ok"})

    async def _version(self, _: Request) -> Response:
        return json_response({"version": version("disagg")})

    async def _cluster_info(self, http: Request) -> Response:
        peers, only = self._service.peers, _only_tenant(http)
        workers = [
            {"id": worker.id, "role": worker.role, "state": worker.state, "pids": worker.info.pids}
            | {"system_fingerprint": f"fp_{worker.version}"}
            | {"drafter": (drafts := worker.info.settings.speculation) and drafts.kind}
            | msgspec.structs.asdict(worker.status)
            for worker in self._registry.workers.values()
        ]
        latest = {(router.id, router.pid): router for router in (*peers.routers, peers.me)}
        routers = [{"id": r.id, "state": r.state, "pid": r.pid} for r in latest.values()]
        choices = peers.open_choices + peers.open_elsewhere
        tenants = [
            {"name": tenant.name, "weight": tenant.weight, "open_choices": choices[tenant.name]}
            for tenant in self._registry.settings.tenants
            if only in (None, tenant.name)
        ]
        parts = {"workers": workers, "routers": routers, "tenants": tenants}
        return json_response(parts | {"run_id": peers.run_id, "only_tenant": only})

    async def _prometheus(self, _: Request) -> Response:
        return Response(self._metrics.render(), media_type=self._metrics.CONTENT_TYPE)

    async def _perf_metrics(self, http: Request) -> Response:
        try:
            since = float(http.query_params.get("since", 0))
        except ValueError:
            raise ApiError("since must be a Unix time, in seconds.", "since") from None
        return json_response(self._service.tracker.recent(since, _only_tenant(http)))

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
        return await self._cluster_info(http)


def _only_tenant(http: Request) -> str | None:
    """The one tenant whose requests this caller may see, or None if it may see all."""
    ticket = http.scope["ticket"]
    return None if ticket.is_admin or ticket.tenant.api_key is None else ticket.tenant.name
