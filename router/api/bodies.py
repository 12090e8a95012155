"""Reads requests' bodies, within a deadline for each and one memory budget for all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from router.errors import ApiError

MAX_BODY_BYTES = 16 << 20
MAX_TOTAL_BYTES = 128 << 20
# A body may pause this long, and fall this far behind the slowest rate.
PATIENCE_S = 20.0
SLOWEST_BYTES_PER_S = 64 << 10


class Bodies:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._arriving: dict[asyncio.Timeout, bytearray] = {}

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts against the budget until the block ends."""
        raw = await self._receive(request)
        self._held_bytes += len(raw)
        try:
            yield raw
        finally:
            self._held_bytes -= len(raw)

    async def _receive(self, request: Request) -> bytes:
        clock, raw = asyncio.get_running_loop().time, bytearray()
        began_s, deadline = clock(), asyncio.timeout(PATIENCE_S)
        self._arriving[deadline] = raw
        try:
            async with deadline:
                async for chunk in request.stream():
                    if deadline not in self._arriving:
                        raise TimeoutError
                    raw += chunk
                    self._held_bytes += len(chunk)
                    if len(raw) > MAX_BODY_BYTES:
                        message = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB."
                        raise ApiError(message, status=413)
                    earned_s = began_s + len(raw) / SLOWEST_BYTES_PER_S
                    deadline.reschedule(min(clock(), earned_s) + PATIENCE_S)
                    self._make_room()
                if deadline not in self._arriving:
                    raise TimeoutError
                return bytes(raw)
        except TimeoutError:
            if deadline in self._arriving:
                raise ApiError("The body stalled, or came too slowly.", status=408) from None
            message = "The server is receiving too many large bodies. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded") from None
        finally:
            self._drop(deadline)

    def _make_room(self) -> None:
        """Drop the largest unfinished body, so that stalled ones cannot lock small ones out."""
        while self._held_bytes > MAX_TOTAL_BYTES and self._arriving:
            largest = max(self._arriving, key=lambda each: len(self._arriving[each]))
            if len(self._arriving[largest]) <= SLOWEST_BYTES_PER_S:
                return  # The limit on connections bounds these.
            self._drop(largest)
            if not largest.expired():
                largest.reschedule(0)

    def _drop(self, deadline: asyncio.Timeout) -> None:
        raw = self._arriving.pop(deadline, bytearray())
        self._held_bytes -= len(raw)
        raw.clear()
