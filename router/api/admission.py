"""Admission control: the API key, the limit on open choices, and ending open requests early."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from router.errors import ApiError, ClientLeft

_OPEN_ROUTES = ("/health",)
_Result = TypeVar("_Result")
_Refusal = Callable[[Scope, ApiError], Response]


class Ticket:
    """An open request's count against the limit, and how it learns that it must end early."""

    def __init__(self, admission: "AdmissionControl") -> None:
        self.admission, self.choices = admission, 0
        self.interrupted: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        self.headers: dict[str, str] = {}  # for its response, even if that is an error
        self._watcher: asyncio.Task[None] | None = None

    def interrupt(self, error: ApiError) -> None:
        if not self.interrupted.done():
            self.interrupted.set_result(error)

    def watch(self, receive: Receive) -> None:
        """Call this once the body has been read."""

        async def until_gone() -> None:
            # The server also says this once the response is complete, so the task always ends.
            while (await receive())["type"] != "http.disconnect":
                pass
            self.interrupt(ClientLeft())

        self._watcher = asyncio.create_task(until_gone())

    async def unless_interrupted(self, work: Awaitable[_Result]) -> _Result:
        """An interruption cancels the work, and so takes it out of any thread's queue."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.interrupted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        task.cancel()
        raise self.interrupted.result()

    def admit(self, choices: int) -> None:
        """Check the limit again: other requests may have come while the body was read."""
        if error := self.admission.error_if_full(self.choices):
            raise error
        self.count(choices)

    def count(self, choices: int) -> None:
        self.admission.open_choices += choices - self.choices
        self.choices = choices


class AdmissionControl:
    """ASGI middleware. It refuses before any of the body is read."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_open_choices: int, refusal: _Refusal):
        self.open_choices = 0
        self._app, self._api_key, self._limit = app, api_key, max_open_choices
        self._refusal = refusal
        self._tickets: set[Ticket] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = scope["ticket"] = Ticket(self)
        if error := self._check(scope):
            await self._refusal(scope, error)(scope, receive, send)
            return
        self._tickets.add(ticket)
        try:
            await self._app(scope, receive, send)
        finally:
            self._tickets.remove(ticket)
            ticket.count(0)

    def interrupt_all(self, error: ApiError) -> None:
        for ticket in self._tickets:
            ticket.interrupt(error)

    def error_if_full(self, own_choices: int = 0) -> ApiError | None:
        if self.open_choices - own_choices < self._limit:
            return None
        message = f"The server is full: {self._limit} choices are open. Try again shortly."
        return ApiError(message, status=429, code="rate_limit_exceeded")

    def _check(self, scope: Scope) -> ApiError | None:
        if self._api_key and scope["path"] not in _OPEN_ROUTES:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1").strip(), self._api_key.encode())
            if not (right and scheme.lower() == "bearer"):
                message = "This server needs its API key, as `Authorization: Bearer KEY`."
                return ApiError(message, status=401, code="invalid_api_key")
        return self.error_if_full() if scope["method"] == "POST" else None
