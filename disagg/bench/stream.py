"""One streamed answer: when each part of it came, and what the server counted."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from disagg.client import EventParser, error_message


@dataclass(frozen=True)
class Limits:
    """The SLO: the longest TTFT and inter-token latency (ITL) that count as in time."""

    first_token_s: float = 3
    gap_s: float = 0.05


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, object] | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        said = (value for key, value in (self.delta or {}).items() if key != "role")
        return not (self.text or any(said) or self.token_ids or self.finish_reason)


class _Chunk(msgspec.Struct):
    id: str = ""
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Stream:
    """Tokens that come in one chunk are one arrival, as they are to a user."""

    sent_s: float = field(default_factory=time.perf_counter)
    arrivals_s: list[float] = field(default_factory=list)
    id: str = ""
    prompt_tokens: int = 0
    tokens: int = 0
    error: str | None = None
    asked_tokens: int = 0
    _parser: EventParser = field(default_factory=EventParser)

    def read(self, data: bytes) -> None:
        now_s = time.perf_counter()
        for event in self._parser.feed(data):
            self._note(event, now_s)

    def _note(self, event: bytes, now_s: float) -> None:
        try:
            chunk = _decode(event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.error = f"it sent an event that cannot be read ({error})"
            return
        self.id = chunk.id or self.id
        if chunk.error:
            self.error = error_message(event)
        # Many servers open a stream with a chunk that has only a role, before any prefill.
        if chunk.choices and (self.arrivals_s or not all(c.is_empty for c in chunk.choices)):
            self.arrivals_s.append(now_s)
        if chunk.usage:
            self.prompt_tokens = chunk.usage.prompt_tokens
            self.tokens = chunk.usage.completion_tokens

    def end(self, status: int) -> None:
        if status >= 300:
            self.error = f"{status}: {error_message(self._parser.other)}"
        elif not (self.tokens and self.arrivals_s):
            self.error = self.error or "the stream ended with no count of tokens"
        else:
            del self.arrivals_s[self.tokens :]  # llama.cpp ends with a chunk that has no token.

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def itls_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)]

    def began_within(self, limits: Limits) -> bool:
        return bool(self.arrivals_s) and self.ttft_s <= limits.first_token_s

    def meets(self, limits: Limits) -> bool:
        smooth = max(self.itls_s, default=0) <= limits.gap_s
        return self.tokens > 0 and not self.error and self.began_within(limits) and smooth


def throughput(streams: Sequence[Stream]) -> float:
    """Tokens a second, from the first request to the last token."""
    if not (tokens := sum(s.tokens for s in streams)):
        return 0
    end_s = max(s.arrivals_s[-1] if s.arrivals_s else s.sent_s for s in streams)
    return tokens / (end_s - min(s.sent_s for s in streams))
