"""What the commands that talk to a running server share."""

import httpx
import msgspec


class Refused(Exception):
    """A command cannot go on. The message is one line for the user."""


class EventParser:
    """Server-sent events whose data is one JSON object. Text is split only at real newlines."""

    def __init__(self) -> None:
        self._partial = self._other = b""

    @property
    def other(self) -> bytes:
        """All that was not an event, such as the body of an error."""
        return self._other + self._partial

    def feed(self, data: bytes) -> list[bytes]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        self._other += b"".join(line.strip() for line in lines if not line.startswith(b"data:"))
        events = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        return [event for event in events if event.endswith(b"}")]


def connect(url: str, api_key: str | None) -> httpx.Client:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    _check(httpx.URL(base))
    headers = {b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
    timeout = httpx.Timeout(None, connect=5)
    return httpx.Client(base_url=base, headers=headers, timeout=timeout, trust_env=False)


def _check(url: httpx.URL) -> None:
    """The resolver would wrap a large port round to another, and crash on an empty label."""
    if (url.port or 0) > 65535:
        raise httpx.InvalidURL("a port is at most 65535")
    try:
        url.host.encode("idna")
    except UnicodeError:
        raise httpx.InvalidURL("a label of the host is empty or too long") from None


def accepted(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        unknown = f"{response.url} answered {response.status_code}. Is it a disagg server?"
        raise Refused(error_message(response.read(), unknown))
    return response


def error_message(body: bytes, otherwise: str = "") -> str:
    """The message in an error's body, as one line that is safe to print."""
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
        text = otherwise or body.decode(errors="replace")
    return "".join(c if c.isprintable() else " " for c in text[:500])


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
