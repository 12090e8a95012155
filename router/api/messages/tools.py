"""The Messages API's `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.schema.body import Body, OpenBody, TolerantBody, note_ignored
from router.api.schema.toolbox import Toolbox
from router.api.schema.tools import Function, ToolMode, ToolUse
from router.errors import ApiError

_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}
_TOOL_SEARCH = "tool_search_tool_"
# How the types begin of those tools of Anthropic's servers that a model can do without.
_DISPENSABLE = ("web_search_", "web_fetch_", "advisor_", _TOOL_SEARCH)


class _ClientToolType(Body):
    type: Literal["custom"] = "custom"  # The other types are defined or run by Anthropic.


# The last base's fields are checked first. So a tool of another type is refused for its type, and
# not for the schema that it lacks.
class ClientTool(Function, _ClientToolType):
    model_config = Function.model_config

    parameters: dict[str, Any] = Field(alias="input_schema")
    defer_loading: bool = False


class _ServerTool(TolerantBody):
    """The model is not told of it."""

    type: str


def _read_tool(data: object) -> Body:
    match data:
        case {"type": str(kind)} if kind.startswith(_DISPENSABLE):
            note_ignored("tool", kind)
            return _ServerTool.model_validate(data)
    return ClientTool.model_validate(data)


MessagesTool = Annotated[ClientTool | _ServerTool, BeforeValidator(_read_tool)]


def toolbox(given: list[MessagesTool]) -> Toolbox:
    own = [tool for tool in given if isinstance(tool, ClientTool)]
    if given and not own:  # Claude Code's web search is such a request. It must not be made up.
        message = f"tools.0.type: only Anthropic's servers can run {given[0].type[:100]}."
        raise ApiError(message, "tools.0.type")
    # We run no search for tools, so the model is shown all that one could have found.
    shows_all = any(tool.type.startswith(_TOOL_SEARCH) for tool in given)
    deferred = {tool.name for tool in own if tool.defer_loading and not shows_all}
    return Toolbox([tool.to_tool() for tool in own], deferred)


class MessagesToolChoice(OpenBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_use(self, tools: Toolbox) -> ToolUse:
        names_one = self.type == "tool"
        return tools.use(
            _TOOL_MODES[self.type],
            chosen=[self.name] if names_one else None,
            may_call_many=not (names_one or self.disable_parallel_tool_use),
        )
