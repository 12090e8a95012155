"""Turns a choice's text into OpenAI's message: its content, its tool calls and why it ended."""

import itertools
import uuid
from typing import Any

import msgspec

from router import schema
from router.answer import Piece
from router.calls import CallFormat, CallPart, CallReader
from router.errors import ApiError
from router.intake import Order
from workers.protocol import Finish

Json = dict[str, Any]


class Delta(msgspec.Struct, frozen=True):
    message: Json
    finish_reason: str | None


class MessageWriter:
    """`add` one choice's pieces in order, and `take` what they amount to, once or many times."""

    def __init__(self, body: schema.Generation, order: Order, form: CallFormat) -> None:
        self._body, self._order = body, order
        names = [each.name for each in body.callable] if isinstance(body, schema.Chat) else []
        self._reader = CallReader(form, names) if names else None
        self._texts: list[str] = []
        self._content: list[str] = []
        self._calls: list[CallPart] = []
        self._last = Piece(0)
        self._has_begun = False

    @property
    def is_holding(self) -> bool:
        """Whether some text of the pieces so far has yet to be placed."""
        held = self._last.is_holding or (self._reader is not None and self._reader.is_holding)
        return held and not self._last.finish

    def add(self, piece: Piece) -> None:
        self._last = piece
        self._texts.append(piece.text)
        if self._reader is None:
            self._content.append(piece.text)
            return
        said = self._reader.add(piece.text, piece.finish is not None)
        self._calls += said.calls
        # Where a call is a must, content can only be the start of one that was cut short.
        if not (isinstance(self._body, schema.Chat) and self._body.must_call):
            self._content.append(said.content)

    def take(self) -> Delta:
        reader, piece, content = self._reader, self._last, "".join(self._content)
        message: Json = {} if self._has_begun else {"role": "assistant"}
        self._content, self._has_begun = [], True
        has_called = reader is not None and reader.calls > 0
        # Clients join the deltas, and a message of calls alone has null for its content.
        is_text = reader is None or (piece.finish is not None and not has_called)
        message["content"] = content if is_text else content or None
        if self._calls:
            calls, self._calls = itertools.groupby(self._calls, lambda part: part.index), []
            message["tool_calls"] = [self._call(list(parts)) for _, parts in calls]
        if piece.finish is not Finish.STOP:
            return Delta(message, piece.finish)
        if self._is_complete():
            return Delta(message, "tool_calls" if has_called else piece.finish)
        last = piece.tokens[-1]
        if last in self._body.stop_token_ids or last not in self._order.sampling.stop_tokens:
            return Delta(message, piece.finish)  # The request's own stop cut it short.
        # A worker whose grammar fails can only end the answer.
        field = "tools" if reader else "response_format"
        raise ApiError(f"{field}: the schema proved too complex to follow to its end.", field)

    def _call(self, parts: list[CallPart]) -> Json:
        call: Json = {"index": parts[0].index} if self._body.stream else {}
        arguments = "".join(part.arguments for part in parts)
        if parts[0].name is None:
            return call | {"function": {"arguments": arguments}}
        function = {"name": parts[0].name, "arguments": arguments}
        return call | {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}

    def _is_complete(self) -> bool:
        body, reader = self._body, self._reader
        if reader is not None and reader.calls:
            return not reader.is_inside_call
        if isinstance(body, schema.Chat) and body.must_call:
            return False
        if body.response_format.type == "text":
            return True
        echoed = (
            self._order.prompt.text if isinstance(body, schema.Completion) and body.echo else ""
        )
        try:
            msgspec.json.decode("".join(self._texts).removeprefix(echoed), type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        except RecursionError:
            pass  # It is too deep to check, which is no fault of the grammar's.
        return True
