"""Writes log-probabilities in OpenAI's two shapes.

They become JSON as they come, because as objects they would take many times the reply's size.
"""

from collections.abc import Iterable

import msgspec

from router.answer import Scored
from router.tokenizer import Tokenizer

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_encode = msgspec.json.Encoder().encode


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, is_chat: bool) -> None:
        self._tokenizer = tokenizer
        self._row = self._chat_row if is_chat else self._completion_row
        names = (
            ["content"] if is_chat else ["tokens", "token_logprobs", "top_logprobs", "text_offset"]
        )
        self._columns = {name: bytearray() for name in names}

    def add(self, tokens: Iterable[Scored]) -> None:
        for scored in tokens:
            for column, cell in zip(self._columns.values(), self._row(scored), strict=True):
                column += b"," if column else b"["
                column += _encode(cell)

    def take(self) -> dict[str, msgspec.Raw] | None:
        """All that was added since the last call."""
        columns, self._columns = self._columns, {name: bytearray() for name in self._columns}
        if not any(columns.values()):
            return None
        for column in columns.values():
            column += b"]"
        return {name: msgspec.Raw(memoryview(column)) for name, column in columns.items()}

    def _chat_row(self, scored: Scored) -> list[object]:
        def entry(token: int, logprob: float) -> dict[str, object]:
            spelled = list(self._tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": max(_LEAST, logprob), "bytes": spelled}

        assert scored.score is not None
        top = [entry(*each) for each in scored.score.top]
        return [entry(scored.token, scored.score.logprob) | {"top_logprobs": top}]

    def _completion_row(self, scored: Scored) -> list[object]:
        if (score := scored.score) is None:
            return [self._name(scored.token), None, None, scored.offset]
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (scored.token, score.logprob)):
            top.setdefault(self._name(token), max(_LEAST, logprob))
        return [self._name(scored.token), max(_LEAST, score.logprob), top, scored.offset]

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")
