"""The functions that a request offers, and which of them the model may call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from router.api.schema.body import TolerantBody
from router.conversation import Json, Tool
from router.errors import ApiError
from router.request import AnswerFormat, Constraint, Schema, listed

MAX_TOOLS = 512
FUNCTION_NAME = r"^[a-zA-Z0-9_.:/-]{1,128}$"

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

ToolMode = Literal["none", "auto", "required"]


class Function(TolerantBody):
    name: str = Field(pattern=FUNCTION_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        types = listed((self.parameters or {}).get("type", "object"))
        takes_an_object = isinstance(types, list) and "object" in types
        if self.strict and not takes_an_object:
            raise ValueError("a strict function's schema must be of type 'object'")
        return self

    def to_tool(self, listing: Json | None = None) -> Tool:
        """Without a `listing`, the chat template gets it in the form that most templates read."""
        if listing is None:
            function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
            listing = {"type": "function", "function": function}
        return Tool(
            name=self.name,
            parameters=_NO_PARAMETERS if self.parameters is None else self.parameters,
            strict=bool(self.strict),
            listing=listing,
        )


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ApiError(f"tools: {count} functions are named {name}", "tools")
    return {tool.name: tool for tool in tools}


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What any API's `tools` and `tool_choice` amount to. It raises ApiError if they disagree."""

    tools: Sequence[Tool]
    # Those that stand at the top of the prompt, if the conversation has added or removed any.
    listed_tools: Sequence[Tool] | None = None
    mode: ToolMode
    chosen_names: Sequence[str] | None = None  # None lets the model call any of the tools.
    may_call_many: bool

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise ApiError(f"tools: there may be at most {MAX_TOOLS} functions", "tools")
        if unknown := set(self._callable_names) - by_name(self.tools).keys():
            message = f"tool_choice: no function in tools is named {min(unknown)[:200]}"
            raise ApiError(message, "tool_choice")
        if self.mode == "required" and not self._callable_names:
            raise ApiError("tool_choice: a call is required, but there are no tools", "tool_choice")

    @property
    def shown_tools(self) -> Sequence[Tool]:
        """The tools that the prompt tells the model of."""
        # A template explains how to call only if it is given some tool.
        return () if self.mode == "none" else self.listed_tools or self.tools

    def constraint(self, answer: AnswerFormat | None, answer_field: str) -> Constraint | None:
        """What the model must write, given also the format that any answer must have."""
        parameters = {
            tool.name: Schema(tool.parameters, tool.strict, text_pattern=tool.text_pattern)
            for tool in self.tools
        }
        functions = {name: parameters[name] for name in self._callable_names}
        if not (functions or answer):
            return None
        return Constraint(
            answer=answer,
            answer_field=answer_field,
            functions=functions,
            must_call=self.mode == "required",
            may_call_many=self.may_call_many,
        )

    @property
    def _callable_names(self) -> Sequence[str]:
        if self.chosen_names is None:
            return [] if self.mode == "none" else [tool.name for tool in self.tools]
        return self.chosen_names
