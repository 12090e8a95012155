"""Turns a choice's text into OpenAI's message: its content, its tool calls and why it ended."""

import uuid
from typing import Any

import msgspec

from router import schema
from router.answer import Piece
from router.calls import CallFormat, CallPart, CallReader, Said
from router.errors import ApiError
from router.intake import Order
from workers.protocol import Finish

Json = dict[str, Any]


class Delta(msgspec.Struct, frozen=True):
    message: Json
    finish_reason: str | None


class MessageWriter:
    """Give it one choice's pieces in order, or all of them as one."""

    def __init__(self, body: schema.Generation, order: Order, form: CallFormat) -> None:
        self._body, self._order = body, order
        names = [each.name for each in body.callable] if isinstance(body, schema.Chat) else []
        self._reader = CallReader(form, names) if names else None
        self._texts: list[str] = []

    def add(self, piece: Piece) -> Delta:
        reader, first = self._reader, not self._texts
        self._texts.append(piece.text)
        if not (first or reader or piece.finish):
            return Delta({"content": piece.text}, None)
        said = reader.add(piece.text, piece.finish is not None) if reader else Said(piece.text)
        if isinstance(self._body, schema.Chat) and self._body.must_call:
            said.content = ""  # It can only be the start of a call that was cut short.
        message: Json = {"role": "assistant"} if first else {}
        has_called = reader is not None and reader.calls > 0
        # Clients join the deltas, and a message of calls alone has null for its content.
        is_text = reader is None or (piece.finish is not None and not has_called)
        message["content"] = said.content if is_text else said.content or None
        if said.calls:
            message["tool_calls"] = [self._call(part) for part in said.calls]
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

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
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
