"""The Responses API's `tools` and `tool_choice`."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from router.api.schema.body import Body, TolerantBody, reader_by_type
from router.api.schema.tools import FUNCTION_NAME, MAX_TOOLS, Function, ToolMode, ToolUse
from router.conversation import Json, Tool


def qualified_name(namespace: str, name: str) -> str:
    """What the model calls a function. Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class _FunctionTool(Function):
    type: Literal["function"]


class _Namespace(Body):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[_FunctionTool] = Field(max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _makes_valid_names(self) -> Self:
        for tool in self.tools:
            name = qualified_name(self.name, tool.name)
            if not re.fullmatch(FUNCTION_NAME, name):
                raise ValueError(f"the joined name {name[:200]!r} must match '{FUNCTION_NAME}'")
        return self

    def to_tools(self) -> list[Tool]:
        return [
            tool.model_copy(update={"name": qualified_name(self.name, tool.name)}).to_tool()
            for tool in self.tools
        ]


class _OfflineSearch(TolerantBody):
    """Codex always offers a search of OpenAI's own index. The model is not told of it."""

    type: Literal["web_search"]
    external_web_access: Literal[False]


# The other types of tool are run by OpenAI's own servers.
_read_client_tool = reader_by_type({"function": _FunctionTool, "namespace": _Namespace})


def _read_tool(data: object) -> Body:
    match data:
        case {"type": "web_search", "external_web_access": False}:
            return _OfflineSearch.model_validate(data)
    return _read_client_tool(data)


ResponsesTool = Annotated[_FunctionTool | _Namespace | _OfflineSearch, BeforeValidator(_read_tool)]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_FunctionTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


_read_mode = TypeAdapter[ToolMode](ToolMode).validate_python
_read_named_choice = reader_by_type({"function": _FunctionTool, "allowed_tools": _AllowedTools})


def _read_choice(data: object) -> object:
    return _read_named_choice(data) if isinstance(data, dict) else _read_mode(data)


ResponsesToolChoice = Annotated[
    ToolMode | _AllowedTools | _FunctionTool, BeforeValidator(_read_choice)
]


def tool_use(given: list[ResponsesTool], choice: ResponsesToolChoice, is_parallel: bool) -> ToolUse:
    tools = [tool.to_tool() for tool in given if isinstance(tool, _FunctionTool)]
    for namespace in _namespaces(given):
        tools += namespace.to_tools()
    match choice:
        case _FunctionTool(name=name):
            return ToolUse(tools=tools, mode="required", chosen_names=[name], may_call_many=False)
        case _AllowedTools():
            return ToolUse(
                tools=tools,
                mode=choice.mode,
                chosen_names=[tool.name for tool in choice.tools],
                may_call_many=is_parallel,
            )
        case _:
            return ToolUse(tools=tools, mode=choice, may_call_many=is_parallel)


def namespaced_functions(given: list[ResponsesTool]) -> dict[str, Json]:
    """The `namespace` and `name` of each function that has both, by the model's name for it."""
    return {
        qualified_name(namespace.name, tool.name): {"namespace": namespace.name, "name": tool.name}
        for namespace in _namespaces(given)
        for tool in namespace.tools
    }


def _namespaces(given: list[ResponsesTool]) -> list[_Namespace]:
    return [tool for tool in given if isinstance(tool, _Namespace)]
