"""The bodies of completions, chat completions and tokenizing, and the requests that they make."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from router.api.completions import chat_tools
from router.api.completions.answer_formats import ResponseFormat, StructuredOutputs
from router.api.completions.chat_messages import ChatMessage
from router.api.schema.answers import Effort, ReasoningOptions
from router.api.schema.body import Body
from router.api.schema.content import check_question
from router.api.schema.tools import ToolUse
from router.conversation import Conversation
from router.errors import ApiError
from router.request import (
    AnswerFormat,
    Constraint,
    GenerationRequest,
    SamplingParams,
    Tokens,
    listed,
)

MAX_CHOICES = 1024

_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API
# vLLM's older fields, each with its key in `structured_outputs`.
_GUIDED_FIELDS = {f"guided_{key}": key for key in ("json", "regex", "choice", "grammar")}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CompletionFields(Body, SamplingParams):
    """The fields that a completion and a chat completion both have."""

    model: str | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="before")
    @classmethod
    def _accept_guided_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("structured_outputs"):
            return data
        guided = {key: data[field] for field, key in _GUIDED_FIELDS.items() if field in data}
        others = {field: value for field, value in data.items() if field not in _GUIDED_FIELDS}
        return others | {"structured_outputs": guided}

    def _answer_format(self) -> tuple[AnswerFormat | None, str]:
        """What the answer must be, and the field that says so."""
        structured = self.structured_outputs.to_formats()
        response_format = self.response_format.to_schema()
        if not structured:
            return response_format, "response_format"
        if response_format or len(structured) > 1:
            message = "Give only one of response_format and the kinds of structured_outputs."
            raise ApiError(message, "structured_outputs")
        return structured[0], "structured_outputs"

    def _sampling_params(self) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        fields = {name: getattr(self, name) for name in SamplingParams.model_fields}
        fields["max_tokens"] = self.max_completion_tokens or self.max_tokens
        return SamplingParams.model_construct(**fields)


def _listed_prompts(value: object) -> object:
    """One prompt, as text or as tokens, stands for a list of one."""
    is_tokens = isinstance(value, list) and value and not isinstance(value[0], str | list)
    return [value] if is_tokens else listed(value)


class Completion(CompletionFields):
    prompt: Annotated[list[str | Tokens], BeforeValidator(_listed_prompts)] = Field(
        min_length=1, max_length=MAX_CHOICES
    )
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)

    def to_request(self) -> GenerationRequest:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(f"prompts times n must be at most {MAX_CHOICES}.", "n")
        answer, answer_field = self._answer_format()
        return GenerationRequest(
            prompts=self.prompt,
            params=self._sampling_params(),
            constraint=Constraint(answer=answer, answer_field=answer_field) if answer else None,
            logprobs=self.logprobs,
            echo=self.echo,
            repeats_prompt_ids=self.return_token_ids,
            add_special_tokens=self.add_special_tokens,
            default_max_tokens=_DEFAULT_COMPLETION_TOKENS,
        )


class _TemplateFields(Body):
    """The fields that, with the messages, decide a chat's prompt."""

    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, str]] | None = Field(None, fail_fast=True)
    tools: chat_tools.ChatTools = []
    tool_choice: chat_tools.ChatToolChoice = "auto"
    parallel_tool_calls: bool = True

    def _tool_use(self) -> ToolUse:
        return chat_tools.tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)

    def _conversation(self, messages: list[ChatMessage], tool_use: ToolUse) -> Conversation:
        effort = self.reasoning.effort if self.reasoning_effort is None else self.reasoning_effort
        turns = [each.to_turn(f"messages.{at}.content") for at, each in enumerate(messages)]
        check_question(turns)
        documents = {} if self.documents is None else {"documents": self.documents}
        return Conversation(
            turns=turns,
            field="messages",
            tools=tool_use.shown_tools,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=documents | self.chat_template_kwargs,
            reasoning_effort=effort,
        )


class Chat(CompletionFields, _TemplateFields):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    add_special_tokens: bool = False
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    def to_request(self) -> GenerationRequest:
        tool_use = self._tool_use()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        answer, answer_field = self._answer_format()
        if answer and self.continue_final_message:  # A grammar starts at the answer's beginning.
            message = f"continue_final_message cannot be used with {answer_field}."
            raise ApiError(message, "continue_final_message")
        return GenerationRequest(
            prompts=[self._conversation(self.messages, tool_use)],
            params=self._sampling_params(),
            constraint=tool_use.constraint(answer, answer_field),
            logprobs=self.top_logprobs if self.logprobs else None,
            logprobs_field="top_logprobs",
            add_special_tokens=self.add_special_tokens,
        )


class Tokenize(_TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, fail_fast=True)
    add_special_tokens: bool | None = None

    @property
    def adds_special_tokens(self) -> bool:
        if self.add_special_tokens is None:
            return not self.messages  # A chat template writes them itself.
        return self.add_special_tokens

    def to_prompt(self) -> str | Conversation:
        tool_use = self._tool_use()
        if self.messages and self.prompt is None:
            return self._conversation(self.messages, tool_use)
        if self.prompt is not None and not self.messages:
            return self.prompt
        raise ApiError("Give either prompt or messages.", "prompt")


class Detokenize(Body):
    model: str | None = None
    tokens: Tokens
