"""Sends a reply, as JSON or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from router.api.admission import ticket_of


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def respond(http: Request, reply: bytes | AsyncIterator[bytes]) -> Response:
    """`reply` is a generation's whole JSON, or its stream of server-sent events."""
    headers = ticket_of(http.scope).headers
    if isinstance(reply, bytes):
        return Response(reply, headers=headers, media_type="application/json")
    headers["Cache-Control"] = "no-cache"
    return _EventStream(reply, headers=headers, media_type="text/event-stream")


class _EventStream(StreamingResponse):
    """Writes past Starlette's wrappers, which would slow each token.

    Unlike its base class, it does not watch for the client to leave. The request's ticket does.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # Waking a task resumes each of its frames. This one is deep in middleware, so the tokens
        # are sent by a new task.
        await asyncio.create_task(self._send_body(ticket_of(scope).send))
        await send({"type": "http.response.body"})

    async def _send_body(self, bare_send: Send) -> None:
        async for data in self.body_iterator:
            await bare_send({"type": "http.response.body", "body": data, "more_body": True})
