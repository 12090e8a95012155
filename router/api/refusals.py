"""Answers a request that has failed, in its API's shape, and counts and logs the failure."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from router.api.admission import ticket_of
from router.api.errors import anthropic_error_body, error_body
from router.api.sending import json_response
from router.api.service import client_request_id
from router.errors import ApiError, ClientLeft
from router.observability.dashboard import Dashboard
from router.observability.ids import listable
from router.observability.metrics import Metrics

log = logging.getLogger(__name__)

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class Refusals:
    def __init__(self, metrics: Metrics, dashboard: Dashboard) -> None:
        self._metrics = metrics
        self._dashboard = dashboard

    async def handle_error(self, http: Request, error: Exception) -> Response:
        """Starlette calls this with what a route has raised."""
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {http.url.path[:200]}", status=error.status_code)
        return self.refuse(http.scope, error if isinstance(error, ApiError) else ClientLeft())

    def refuse(self, scope: Scope, error: ApiError) -> Response:
        ticket = ticket_of(scope)
        self._metrics.tenants[ticket.tenant.name].errors[error.status] += 1
        # A request that has been given an id is logged by the request tracker.
        has_id = "X-Request-Id" in ticket.headers
        if scope["method"] != "GET" and not has_id:
            _log_refusal(scope, error)
        response = self._response(scope, error)
        response.headers.update(_HEADERS_BY_STATUS.get(error.status, {}) | ticket.headers)
        return response

    def _response(self, scope: Scope, error: ApiError) -> Response:
        opens_dashboard = scope["method"] == "GET" and scope["path"] == "/"
        if opens_dashboard and error.status == 401:
            # A browser cannot send a key until it has the page that asks for one.
            return self._dashboard.response(401)
        if scope["path"].startswith("/v1/messages"):
            return json_response(anthropic_error_body(error), error.status)
        return json_response(error_body(error), error.status)


def _log_refusal(scope: Scope, error: ApiError) -> None:
    client_id = client_request_id(scope)
    facts = {
        "path": listable(scope["path"][:200]),
        "tenant": ticket_of(scope).tenant.name,
        "status": error.status,
        "client_request_id": client_id and listable(client_id),
    }
    log.info("request refused", extra={"facts": facts})
