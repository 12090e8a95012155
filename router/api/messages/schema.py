"""The body of Anthropic's Messages API, and the request that it makes."""

from typing import Any, Literal

from pydantic import Field

from router.api.messages.content import ContentBlocks, InputMessage, to_turns
from router.api.schema.answers import Effort
from router.api.schema.body import Body
from router.api.schema.tools import MAX_TOOLS, Function, ToolMode, ToolUse
from router.conversation import Conversation
from router.errors import ApiError
from router.request import (
    MAX_STOP_STRINGS,
    CommonSampling,
    GenerationRequest,
    Schema,
    StopString,
    ThinkingBudget,
    sampling_params,
)

_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


class _MessagesToolType(Body):
    type: Literal["custom"] = "custom"  # The other types are run by Anthropic's own servers.


# The last base's fields are checked first. So a tool of another type is refused for its type, and
# not for the schema that it lacks.
class _MessagesTool(Function, _MessagesToolType):
    model_config = Function.model_config

    parameters: dict[str, Any] = Field(alias="input_schema")


class _MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: ThinkingBudget | None = None
    display: str = ""


class _OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")

    def to_schema(self) -> Schema:
        return Schema(self.definition, strict=True)


class _OutputConfig(Body):
    effort: Effort = ""
    format: _OutputFormat | None = None


class CreateMessage(Body, CommonSampling):
    model: str | None = None
    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    system: ContentBlocks = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stream: bool = False
    tools: list[_MessagesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _MessagesToolChoice = _MessagesToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    context_management: Any = None  # It lets a server drop old turns, which we never do.
    chat_template_kwargs: dict[str, Any] = {}

    def to_request(self) -> GenerationRequest:
        tool_use = self._tool_use()
        conversation = self._conversation(tool_use)
        answer, answer_field = self._answer_format()
        if answer and conversation.continue_final_message:
            message = f"messages cannot end with the assistant's if {answer_field} is set."
            raise ApiError(message, "messages")
        params = sampling_params(
            self,
            max_tokens=self.max_tokens,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            stop=self.stop_sequences,
        )
        return GenerationRequest(
            prompts=[conversation],
            params=params,
            constraint=tool_use.constraint(answer, answer_field),
            # The API makes every request name a `max_tokens`, so clients name a large one.
            lowers_max_tokens=True,
        )

    def to_conversation(self) -> Conversation:
        return self._conversation(self._tool_use())

    def _conversation(self, tool_use: ToolUse) -> Conversation:
        turns = to_turns(self.system, self.messages)
        return Conversation(
            turns=turns,
            field="messages",
            tools=tool_use.shown_tools,
            continue_final_message=turns[-1].role == "assistant",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._reasoning_effort(),
        )

    def _tool_use(self) -> ToolUse:
        choice = self.tool_choice
        names_one = choice.type == "tool"
        return ToolUse(
            tools=[tool.to_tool() for tool in self.tools],
            mode=_TOOL_MODES[choice.type],
            chosen_names=[choice.name] if names_one else None,
            may_call_many=not (names_one or choice.disable_parallel_tool_use),
        )

    def _reasoning_effort(self) -> str | None:
        if self.thinking is None:
            return None
        return "none" if self.thinking.type == "disabled" else self.output_config.effort

    def _answer_format(self) -> tuple[Schema | None, str]:
        """What the answer must be, and the field that says so."""
        if self.output_config.format:
            return self.output_config.format.to_schema(), "output_config.format"
        if self.output_format:
            return self.output_format.to_schema(), "output_format"
        return None, ""
