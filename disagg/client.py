"""`disagg status`, `scale` and `chat`: small clients of a running server."""

import json
import sys
from collections.abc import Iterator

import httpx

_COLUMNS = {
    "WORKER": "{id}",
    "ROLE": "{role}",
    "STATE": "{state}",
    "RUNNING": "{running}",
    "WAITING": "{waiting}",
    "BLOCKS": "{blocks_in_use}/{blocks_total}",
    "TRANSFERS": "{transfers_in_flight}",
    "BYTES SENT": "{bytes_sent:,}",
    "BYTES RECEIVED": "{bytes_received:,}",
}


class Refused(Exception):
    """A command cannot go on. The message is one line for the user."""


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


def status(server: httpx.Client) -> None:
    workers = _accepted(server.get("/cluster_info", timeout=10)).json()["workers"]
    rows = [list(_COLUMNS), *([cell.format(**w) for cell in _COLUMNS.values()] for w in workers)]
    print("\n".join(aligned(rows)))


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def scale(server: httpx.Client, context: int | None, generation: int | None) -> None:
    if context is None and generation is None:
        raise Refused("give --context N, --generation N, or both.")
    _accepted(server.put("/scale", json={"context": context, "generation": generation}))
    status(server)


def chat(server: httpx.Client, message: str | None) -> None:
    """Answer one message or, without one, hold a conversation on standard input."""
    _accepted(server.get("/health", timeout=10))
    history: list[dict[str, str]] = []
    for text in [message] if message else _typed():
        history.append({"role": "user", "content": text})
        answer = ""
        for piece in _stream(server, history):
            answer += piece
            # A model must not be able to drive the terminal.
            shown = (c for c in piece if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
            print("".join(shown), end="", flush=True)
        print()
        history.append({"role": "assistant", "content": answer})


def _typed() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if text.strip():
            yield text


def _stream(server: httpx.Client, messages: list[dict[str, str]]) -> Iterator[str]:
    body = {"messages": messages, "stream": True}
    with server.stream("POST", "/v1/chat/completions", json=body) as response:
        unread = b""
        # Not iter_lines, which also splits at Unicode line separators inside the text.
        for data in _accepted(response).iter_bytes():
            *events, unread = (unread + data).split(b"\n\n")
            for event in (e.removeprefix(b"data: ") for e in events if e != b"data: [DONE]"):
                chunk = json.loads(event)
                if "error" in chunk:
                    raise Refused(chunk["error"]["message"])
                yield chunk["choices"][0]["delta"].get("content") or ""


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code}. Is it a disagg server?"
    raise Refused(message)
