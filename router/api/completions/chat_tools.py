"""A chat completion's `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, WrapValidator, model_validator

from router.api.schema.body import Body, TolerantBody
from router.api.schema.tools import MAX_TOOLS, Function, ToolMode, ToolUse
from router.conversation import Tool


class ChatTool(TolerantBody):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, data: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._as_sent = tool._as_sent or data
        return tool

    def to_tool(self) -> Tool:
        """The chat template gets it exactly as it was sent, with any fields that we ignore."""
        return self.function.to_tool(listing=self._as_sent)


ChatTools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _ChatAllowlist(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: ChatTools


class _ChatAllowlistChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _ChatAllowlist


def _with_one_error(value: object, validate: pydantic.ValidatorFunctionWrapHandler) -> object:
    """pydantic would give an error for each kind of choice, and the client sees only the first."""
    try:
        return validate(value)
    except pydantic.ValidationError:
        named = '{"type": "function", "function": {"name": ...}}'
        kinds = f'"none", "auto", "required", {named} or of the type "allowed_tools"'
        raise ValueError(f"must be {kinds}") from None


ChatToolChoice = Annotated[
    ToolMode | _ChatAllowlistChoice | ChatTool, WrapValidator(_with_one_error)
]


def tool_use(given: list[ChatTool], choice: ChatToolChoice, is_parallel: bool) -> ToolUse:
    tools = [tool.to_tool() for tool in given]
    match choice:
        case ChatTool(function=function):
            names = [function.name]
            return ToolUse(tools=tools, mode="required", chosen_names=names, may_call_many=False)
        case _ChatAllowlistChoice(allowed_tools=allowed):
            return ToolUse(
                tools=tools,
                mode=allowed.mode,
                chosen_names=[tool.function.name for tool in allowed.tools],
                may_call_many=is_parallel,
            )
        case _:
            return ToolUse(tools=tools, mode=choice, may_call_many=is_parallel)
