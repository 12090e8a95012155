"""The Responses API's `tools` and `tool_choice`.

Models know only functions. So each tool that the client runs is shown as a function, and its calls
are turned back into items of that tool's own type.
"""

import dataclasses
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from router.api.schema.body import Body, OpenBody, TolerantBody, note_ignored, reader_by_type
from router.api.schema.toolbox import Toolbox
from router.api.schema.tools import FUNCTION_NAME, MAX_TOOLS, Function, ToolMode, ToolUse
from router.conversation import TEXT_PARAMETER, Pattern, Tool

SEARCH_FUNCTION = "tool_search"

# How the types begin of those tools of OpenAI's servers that a model can do without. Codex offers
# them unasked.
_DISPENSABLE = ("web_search", "image_generation")
_ONE_TEXT = {
    "type": "object",
    "properties": {TEXT_PARAMETER: {"type": "string", "description": "The tool's whole input."}},
    "required": [TEXT_PARAMETER],
    "additionalProperties": False,
}


class CallType(StrEnum):
    FUNCTION = "function_call"
    CUSTOM = "custom_tool_call"
    SEARCH = "tool_search_call"


@dataclasses.dataclass(frozen=True)
class Callee:
    """What the client calls a tool, and the type of item that it expects for a call."""

    type: CallType
    name: str
    namespace: str = ""


@dataclasses.dataclass(frozen=True)
class ClientFunction:
    tool: Tool
    callee: Callee
    is_deferred: bool = False


def qualified_name(namespace: str, name: str) -> str:
    """What the model calls a function. Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class _FunctionTool(Function):
    type: Literal["function"]
    defer_loading: bool = False

    def functions(self, namespace: str = "") -> list[ClientFunction]:
        tool = self.model_copy(update={"name": qualified_name(namespace, self.name)}).to_tool()
        callee = Callee(CallType.FUNCTION, self.name, namespace)
        return [ClientFunction(tool, callee, self.defer_loading)]


class _TextInput(OpenBody):
    type: Literal["text"] = "text"


class _GrammarInput(OpenBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


_read_input_format = reader_by_type({"text": _TextInput, "grammar": _GrammarInput})


class _CustomTool(TolerantBody):
    """It takes free text, or the text of a grammar."""

    type: Literal["custom"]
    name: str = Field(pattern=FUNCTION_NAME)
    description: str = ""
    format: Annotated[_TextInput | _GrammarInput, BeforeValidator(_read_input_format)] = (
        _TextInput()
    )
    defer_loading: bool = False

    def functions(self, namespace: str = "") -> list[ClientFunction]:
        description = f"{self.description}\nGive its text as the argument `{TEXT_PARAMETER}`."
        pattern = None
        if isinstance(self.format, _GrammarInput):
            syntax = self.format.syntax
            description += f" The text must match this {syntax} grammar:\n{self.format.definition}"
            pattern = Pattern("regex" if syntax == "regex" else "grammar", [self.format.definition])
        name = qualified_name(namespace, self.name)
        function = Function(name=name, description=description.lstrip(), parameters=_ONE_TEXT)
        tool = dataclasses.replace(function.to_tool(), strict=True, text_pattern=pattern)
        callee = Callee(CallType.CUSTOM, self.name, namespace)
        return [ClientFunction(tool, callee, self.defer_loading)]


_read_member = reader_by_type({"function": _FunctionTool, "custom": _CustomTool})
_Member = Annotated[_FunctionTool | _CustomTool, BeforeValidator(_read_member)]


class _Namespace(OpenBody):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _makes_valid_names(self) -> Self:
        for tool in self.tools:
            name = qualified_name(self.name, tool.name)
            if not re.fullmatch(FUNCTION_NAME, name):
                raise ValueError(f"the joined name {name[:200]!r} must match '{FUNCTION_NAME}'")
        return self

    def functions(self) -> list[ClientFunction]:
        return [function for tool in self.tools for function in tool.functions(self.name)]


class _ToolSearch(TolerantBody):
    """A search among the deferred tools. We run none ourselves."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def functions(self) -> list[ClientFunction]:
        if self.execution == "server":
            return []
        function = Function(
            name=SEARCH_FUNCTION, description=self.description, parameters=self.parameters
        )
        return [ClientFunction(function.to_tool(), Callee(CallType.SEARCH, SEARCH_FUNCTION))]


class _ServerTool(Body):
    """The model is not told of it."""

    model_config = ConfigDict(extra="allow")  # The response repeats it.

    type: str

    def functions(self) -> list[ClientFunction]:
        return []


_read_client_tool = reader_by_type(
    {
        "function": _FunctionTool,
        "custom": _CustomTool,
        "namespace": _Namespace,
        "tool_search": _ToolSearch,
    }
)


def _read_tool(data: object) -> Body:
    match data:
        case {"type": str(kind)} if kind.startswith(_DISPENSABLE):
            note_ignored("tool", kind)
            return _ServerTool.model_validate(data)
    return _read_client_tool(data)


ResponsesTool = Annotated[
    _FunctionTool | _CustomTool | _Namespace | _ToolSearch | _ServerTool,
    BeforeValidator(_read_tool),
]
ResponsesTools = Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


def functions_of(given: Iterable[ResponsesTool]) -> list[ClientFunction]:
    return [function for tool in given for function in tool.functions()]


def toolbox(functions: list[ClientFunction]) -> Toolbox:
    """Unless the client can search for its deferred tools, the model is shown them all."""
    can_search = any(each.callee.type is CallType.SEARCH for each in functions)
    deferred = {each.tool.name for each in functions if each.is_deferred and can_search}
    return Toolbox([each.tool for each in functions], deferred)


class _NamedTool(TolerantBody):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""

    @property
    def function_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class _AllowedTools(OpenBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


_read_mode = TypeAdapter[ToolMode](ToolMode).validate_python
_read_named_choice = reader_by_type(
    {"function": _NamedTool, "custom": _NamedTool, "allowed_tools": _AllowedTools}
)


def _read_choice(data: object) -> object:
    return _read_named_choice(data) if isinstance(data, dict) else _read_mode(data)


ResponsesToolChoice = Annotated[
    ToolMode | _AllowedTools | _NamedTool, BeforeValidator(_read_choice)
]


def tool_use(tools: Toolbox, choice: ResponsesToolChoice, is_parallel: bool) -> ToolUse:
    match choice:
        case _NamedTool():
            return tools.use("required", [choice.function_name], may_call_many=False)
        case _AllowedTools():
            return tools.use(
                choice.mode, [each.function_name for each in choice.tools], is_parallel
            )
        case _:
            return tools.use(choice, None, is_parallel)
