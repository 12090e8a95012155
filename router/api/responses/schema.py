"""The body of OpenAI's Responses API, and the request that it makes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.responses.items import Item, MessageItem, to_turns
from router.api.responses.tools import ResponsesTool, ResponsesToolChoice, tool_use
from router.api.schema.answers import ANY_OBJECT, NamedSchema, ReasoningOptions
from router.api.schema.body import Body, reader_by_type
from router.api.schema.tools import MAX_TOOLS
from router.conversation import Conversation, Json
from router.errors import ApiError
from router.request import (
    CommonSampling,
    GenerationRequest,
    Schema,
    ThinkingBudget,
    sampling_params,
)

# The fields of a request that its response repeats, apart from `text`.
_REPEATED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
}


class _SchemalessFormat(Body):
    type: Literal["text", "json_object"] = "text"

    def to_schema(self) -> Schema | None:
        return ANY_OBJECT if self.type == "json_object" else None


class _SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


_read_format = reader_by_type(
    {"text": _SchemalessFormat, "json_object": _SchemalessFormat, "json_schema": _SchemaFormat},
    default="text",
)
_TextFormat = Annotated[_SchemalessFormat | _SchemaFormat, BeforeValidator(_read_format)]


class _TextConfig(Body):
    format: _TextFormat = _SchemalessFormat()

    def as_sent(self) -> Json:
        given = self.format.model_dump(by_alias=True, exclude_unset=True)
        return {"format": {"type": self.format.type} | given}


def _listed_items(value: object) -> object:
    """Plain text stands for one message from the user."""
    return [{"content": value}] if isinstance(value, str) else value


class CreateResponse(Body, CommonSampling):
    model: str | None = None
    input: Annotated[list[Item], Field(fail_fast=True), BeforeValidator(_listed_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=200)
    store: bool = True
    stream: bool = False
    stream_options: Any = None
    max_tool_calls: int | None = None  # It limits only the tools that OpenAI's servers run.
    include: list[Literal["reasoning.encrypted_content"]] = []  # Our reasoning is in plain text.
    metadata: dict[str, str] = Field({}, max_length=16)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[ResponsesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: ThinkingBudget | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def to_request(self, history: list[Item]) -> GenerationRequest:
        """`history` is the conversation up to the end of the previous response."""
        items = history + self.input
        if self.instructions:
            items.insert(0, MessageItem(role="system", content=self.instructions))
        if not items:
            raise ApiError("input must not be empty.", "input")
        tools = tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)
        conversation = Conversation(
            turns=to_turns(items),
            field="input",
            tools=tools.shown_tools,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        params = sampling_params(
            self,
            max_tokens=self.max_output_tokens,
            thinking_token_budget=self.thinking_token_budget,
        )
        return GenerationRequest(
            prompts=[conversation],
            params=params,
            constraint=tools.constraint(self.text.format.to_schema(), "text.format"),
            max_tokens_field="max_output_tokens",
        )

    def repeated_fields(self) -> Json:
        """The part of the request that its response repeats."""
        return self.model_dump(include=_REPEATED_FIELDS) | {"text": self.text.as_sent()}
