"""What a choice's tokens amount to. Each API turns these events into its own replies."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from workers.protocol import Logprobs


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


class ChoiceToken(Struct, frozen=True):
    token: int
    logprobs: Logprobs | None  # None if they were not asked for, and for a prompt's first token
    offset: int  # where the token starts in the choice's text


class PromptLogprobs(Struct, frozen=True):
    tokens: Iterator[ChoiceToken]  # There may be very many, so take a few at a time.
    is_echo: bool = True  # Whether `echo` asked for them, rather than `prompt_logprobs`.


class Text(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class ToolCallStart(Struct, frozen=True):
    index: int
    name: str


class ToolCallArguments(Struct, frozen=True):
    index: int
    text: str


class Finished(Struct, frozen=True):
    reason: FinishReason
    stop_string: str | None = None


Parsed = Text | Reasoning | ToolCallStart | ToolCallArguments
Event = PromptLogprobs | ChoiceToken | Parsed | Finished
