"""One streamed answer: when each part of it came, and what the server counted."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec

from disagg.client import EventParser, error_message


@dataclass(frozen=True)
class Limits:
    """The goals. A request is in time if it meets them all."""

    first_token_s: float = 3  # TTFT
    gap_s: float = 0.05  # each inter-token latency (ITL)
    tpot_s: float = math.inf  # the time per output token, which is their mean

    @classmethod
    def from_flags(cls, first_token_s: float, gap_ms: float | None, tpot_ms: float | None) -> Self:
        """A TPOT goal replaces the default ITL goal, which could otherwise overrule it."""
        if tpot_ms is None:
            return cls(first_token_s, gap_ms / 1e3 if gap_ms else cls.gap_s)
        return cls(first_token_s, gap_ms / 1e3 if gap_ms else math.inf, tpot_ms / 1e3)

    def __str__(self) -> str:
        goals = [f"TTFT within {self.first_token_s:g} s"]
        if self.gap_s < math.inf:
            goals.append(f"no ITL over {1e3 * self.gap_s:g} ms")
        if self.tpot_s < math.inf:
            goals.append(f"TPOT within {1e3 * self.tpot_s:g} ms")
        return ", ".join(goals)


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

    @property
    def tpot_s(self) -> float:
        """Over its tokens and not its chunks, as vLLM and AIPerf count it. One token has none."""
        return sum(self.itls_s) / (self.tokens - 1) if self.tokens > 1 else 0

    def began_within(self, limits: Limits) -> bool:
        return bool(self.arrivals_s) and self.ttft_s <= limits.first_token_s

    def kept_pace(self, limits: Limits) -> bool:
        return max(self.itls_s, default=0) <= limits.gap_s and self.tpot_s <= limits.tpot_s

    def meets(self, limits: Limits) -> bool:
        is_whole = self.tokens > 0 and not self.error
        return is_whole and self.began_within(limits) and self.kept_pace(limits)


def throughput(streams: Sequence[Stream]) -> float:
    """Tokens a second, from the first request to the last token."""
    if not (tokens := sum(s.tokens for s in streams)):
        return 0
    end_s = max(s.arrivals_s[-1] if s.arrivals_s else s.sent_s for s in streams)
    return tokens / (end_s - min(s.sent_s for s in streams))
