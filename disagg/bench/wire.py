"""Just enough HTTP to read a stream. httpx would use CPU time that the server needs."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping

import httptools
import httpx

_tls = functools.cache(httpx.create_ssl_context)


class _Response(asyncio.Protocol):
    def __init__(self, take: Callable[[bytes], None]) -> None:
        self.ended: asyncio.Future[Exception | None] = asyncio.Future()
        self.on_body = take
        self.parser = httptools.HttpResponseParser(self)  # It looks up the callbacks now.

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.connection_lost(error)

    def on_message_complete(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


async def post(
    url: httpx.URL, headers: Mapping[str, str], body: bytes, take: Callable[[bytes], None]
) -> int:
    """Give each piece of the answer to `take` as it arrives, and return the status."""
    tls = _tls() if url.scheme == "https" else None
    transport, response = await asyncio.get_running_loop().create_connection(
        lambda: _Response(take), url.host, url.port or (443 if tls else 80), ssl=tls
    )
    lines = [f"POST {url.raw_path.decode()} HTTP/1.1", f"Host: {url.netloc.decode()}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    with contextlib.closing(transport):
        transport.write("\r\n".join([*lines, "", ""]).encode() + body)
        if error := await response.ended:
            raise ConnectionError(error)
    return response.parser.get_status_code()
