"""Who gets in: only those with the key, and no more of them than we have room for."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from router.errors import ApiError

_OPEN_ROUTES = ("/health",)


@dataclass
class Ticket:
    """What one open request counts for. It is one until its body has been read."""

    door: "Door"
    choices: int = 0

    def admit(self, choices: int) -> None:
        """Others may have filled the server while the body was read."""
        if error := self.door.fullness(self.choices):
            raise error
        self.count(choices)

    def count(self, choices: int) -> None:
        self.door.open_choices += choices - self.choices
        self.choices = choices


class Door:
    """ASGI middleware. It refuses before any of the body is read."""

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        max_open_choices: int,
        refusal: Callable[[Scope, ApiError], Response],
    ) -> None:
        self.open_choices = 0
        self._app, self._api_key, self._limit = app, api_key, max_open_choices
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = scope["ticket"] = Ticket(self)
        if error := self._objection(scope):
            await self._refusal(scope, error)(scope, receive, send)
            return
        try:
            ticket.count(scope["method"] == "POST")
            await self._app(scope, receive, send)
        finally:
            ticket.count(0)

    def fullness(self, own_choices: int = 0) -> ApiError | None:
        if self.open_choices - own_choices < self._limit:
            return None
        message = f"The server is full: {self._limit} choices are open. Try again shortly."
        return ApiError(message, status=429, code="rate_limit_exceeded")

    def _objection(self, scope: Scope) -> ApiError | None:
        if self._api_key and scope["path"] not in _OPEN_ROUTES:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1").strip(), self._api_key.encode())
            if not (right and scheme.lower() == "bearer"):
                message = "This server needs its API key, as `Authorization: Bearer KEY`."
                return ApiError(message, status=401, code="invalid_api_key")
        return self.fullness() if scope["method"] == "POST" else None
