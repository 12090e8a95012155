"""The bodies of OpenAI's completions, with vLLM's further fields."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from router import request
from router.api import bounded_json
from router.api.body import Body
from router.errors import ApiError
from router.request import (
    MAX_LOGPROBS,
    Answer,
    Constraint,
    GenerationRequest,
    Json,
    Pattern,
    SamplingParams,
    Schema,
    Tokens,
)

MAX_CHOICES = 1024
MAX_TOOLS = 512

_Validate = pydantic.ValidatorFunctionWrapHandler
_COMPLETION_TOKENS = 16  # OpenAI's default
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_GUIDED = {f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")}
_THINKING_PARTS = {"thinking": "thinking", "reasoning": "text"}


def _prompts(value: object) -> object:
    """One prompt, as text or tokens, is a list of one."""
    tokens = isinstance(value, list) and value and not isinstance(value[0], str | list)
    return [value] if tokens else request.listed(value)


def _texts(parts: list[object], keys: Mapping[str, str]) -> list[str]:
    """`keys` names, for each type of part, the key that holds its text."""
    texts = []
    for part in parts:
        if isinstance(part, dict) and (key := keys.get(str(part.get("type")))):
            part = _joined(part.get(key) or "")
        if not isinstance(part, str):
            raise ValueError(
                "only parts of type 'text' are supported, with a string as 'text'. This server "
                "takes no images, audio or files, even for a multimodal model"
            )
        texts.append(part)
    return texts


def _joined(content: object) -> object:
    return "\n".join(_texts(content, _TEXT_PARTS)) if isinstance(content, list) else content


def _parsed(value: object) -> object:
    return bounded_json.parse(value.encode()) if isinstance(value, str) else value


def _arguments(value: object) -> object:
    """OpenAI sends a call's arguments as JSON text, and chat templates want the object."""
    with contextlib.suppress(ValueError):  # A call that max_tokens cut short comes back too.
        if isinstance(value, str):
            parsed = bounded_json.parse(value.strip().encode() or b"{}")
            return {} if parsed is None else parsed if isinstance(parsed, dict) else value
    return value


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self

    def to_schema(self) -> Schema | None:
        if self.json_schema:
            return Schema(self.json_schema.definition, self.json_schema.strict)
        return None if self.type == "text" else Schema({"type": "object"}, strict=True)


class StructuredOutputs(Body):
    definition: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = Field(
        default=None, alias="json"
    )
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None

    def answers(self) -> list[Answer]:
        definitions = [self.definition, {"type": "object"} if self.json_object else None]
        given: list[Answer] = [
            Schema(each, strict=False, is_checked=True) for each in definitions if each is not None
        ]
        given += [Pattern("regex", [self.regex])] if self.regex is not None else []
        given += [Pattern("grammar", [self.grammar])] if self.grammar is not None else []
        return given + ([Pattern("choice", self.choice)] if self.choice else [])


class Generation(Body, SamplingParams):
    """What both kinds of completion take."""

    model: str | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="before")
    @classmethod
    def _with_newer_names(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("structured_outputs"):
            return data
        older = {name: data[key] for key, name in _GUIDED.items() if key in data}
        return {k: v for k, v in data.items() if k not in _GUIDED} | {"structured_outputs": older}

    def _answer(self) -> tuple[Answer | None, str]:
        """What the answer must be, and the field that says so."""
        given, formatted = self.structured_outputs.answers(), self.response_format.to_schema()
        if len(given) + bool(formatted) > 1:
            message = "Give only one of response_format and the kinds of structured_outputs."
            raise ApiError(message, "structured_outputs")
        return (given[0], "structured_outputs") if given else (formatted, "response_format")

    def _params(self) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        fields = {name: getattr(self, name) for name in SamplingParams.model_fields}
        fields["max_tokens"] = self.max_completion_tokens or self.max_tokens
        return SamplingParams.model_construct(**fields)


class Completion(Generation):
    prompt: Annotated[list[str | Tokens], BeforeValidator(_prompts)] = Field(
        min_length=1, max_length=MAX_CHOICES
    )
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(f"prompts times n must be at most {MAX_CHOICES}.", "n")
        answer, field = self._answer()
        constraint = Constraint(answer, {}, field=field) if answer else None
        options = self.logprobs, self.echo, self.add_special_tokens, _COMPLETION_TOKENS
        return GenerationRequest(self.prompt, self._params(), constraint, *options)


class Function(Body):
    """Other fields are for the chat template to read."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        kinds = request.listed(self.parameters.get("type", "object"))
        if self.strict and not (isinstance(kinds, list) and "object" in kinds):
            raise ValueError("a strict function's parameters must be of type 'object'")
        return self


class Tool(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"] = "function"
    function: Function
    _as_sent: Any = None  # A chat template prints it, so its keys and their order matter.

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, data: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._as_sent = tool._as_sent or data
        return tool


class Called(Body):
    """Clients send a call back with whatever they have added to it."""

    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: Annotated[dict[str, Any] | str, BeforeValidator(_arguments)] = {}


class ToolCall(Body):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Body):
    """Other fields, such as a name, are for the chat template to read."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _as_templates_read_it(cls, data: Any) -> Any:
        """Thinking leaves the content, and a call in OpenAI's older form joins `tool_calls`."""
        if not isinstance(data, dict):
            return data
        data = data.copy()
        if data.get("content", "") is None:
            data["content"] = ""
        elif data.get("role") == "tool" and isinstance(data.get("content"), dict):
            data["content"] = json.dumps(data["content"], ensure_ascii=False)
        elif isinstance(parts := data.get("content"), list):
            kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
            typed = [each for each in zip(kinds, parts, strict=True) if "redacted" not in each[0]]
            data["content"] = [part for kind, part in typed if kind not in _THINKING_PARTS]
            thoughts = _texts([p for kind, p in typed if kind in _THINKING_PARTS], _THINKING_PARTS)
            if any(thoughts) and not data.get("reasoning_content"):
                data["reasoning_content"] = "\n".join(thoughts)
        if isinstance(data.get("function_call"), dict) and not data.get("tool_calls"):
            data["tool_calls"] = [{"function": data.pop("function_call")}]
        return data

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        may_be_empty = self.role in ("assistant", "tool", "function")
        if not (may_be_empty or "content" in self.model_fields_set):
            raise ValueError("content is required")
        return self

    def for_template(self) -> Json:
        turn = self.model_dump()
        # Chat templates know neither OpenAI's `developer` role nor its older `function` role.
        turn["role"] = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        if not turn["tool_calls"]:
            del turn["tool_calls"]  # Templates ask only whether the key is there.
        return turn


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class Allowing(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(Body):
    model_config = ConfigDict(extra="ignore")  # We write no summaries.

    effort: str | None = Field(default=None, pattern="^[a-z]{0,16}$")


class Conversation(Body):
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{0,16}$")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Allowing | Tool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _have_distinct_names(cls, tools: list[Tool]) -> list[Tool]:
        for name, count in Counter(tool.function.name for tool in tools).items():
            if count > 1:
                raise ValueError(f"{count} functions are named {name}")
        return tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _can_be_met(cls, value: object, validate: _Validate, info: pydantic.ValidationInfo) -> Any:
        try:
            choice = validate(value)
        except pydantic.ValidationError:
            named = '{"type": "function", "function": {"name": ...}}'
            kinds = f'"none", "auto", "required", {named} or of the type "allowed_tools"'
            raise ValueError(f"must be {kinds}") from None
        names = [tool.function.name for tool in info.data.get("tools", [])]
        mode, chosen = _allowed(choice, names)
        if unknown := set(chosen) - set(names):
            raise ValueError(f"no function in tools is named {min(unknown)}")
        if mode == "required" and not chosen:
            raise ValueError("a call is required, but there are no tools")
        return choice

    def to_conversation(self, messages: list[Message]) -> request.Conversation:
        return request.Conversation(
            [message.for_template() for message in messages],
            [tool._as_sent for tool in self.tools if self.tool_choice != "none"],
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
            self.reasoning.effort if self.reasoning_effort is None else self.reasoning_effort,
        )


class Chat(Generation, Conversation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    add_special_tokens: bool = False
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        prompts = [self.to_conversation(self.messages)]
        return GenerationRequest(
            prompts,
            self._params(),
            self._constraint(),
            logprobs,
            add_special_tokens=self.add_special_tokens,
        )

    def _constraint(self) -> Constraint | None:
        functions = {tool.function.name: tool.function for tool in self.tools}
        mode, names = _allowed(self.tool_choice, list(functions))
        schemas = {n: Schema(functions[n].parameters, functions[n].strict) for n in names}
        many = self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)
        answer, field = self._answer()
        return (
            Constraint(answer, schemas, mode == "required", many, field)
            if names or answer
            else None
        )


def _allowed(choice: str | Allowing | Tool, names: list[str]) -> tuple[str, list[str]]:
    """Whether a call is "required", and the functions that may be called."""
    if isinstance(choice, Allowing):
        return choice.allowed_tools.mode, [
            each.function.name for each in choice.allowed_tools.tools
        ]
    if isinstance(choice, Tool):
        return "required", [choice.function.name]
    return choice, [] if choice == "none" else names


class Tokenize(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    add_special_tokens: bool | None = None  # by default, to a prompt alone

    @property
    def adds_special(self) -> bool:
        return not self.messages if self.add_special_tokens is None else self.add_special_tokens

    def to_prompt(self) -> str | request.Conversation:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either prompt or messages.", "prompt")
        return self.to_conversation(self.messages) if self.messages else self.prompt or ""


class Detokenize(Body):
    model: str | None = None
    tokens: Tokens


class Counts(Body):
    """A role that is left out stays as it is."""

    context: StrictInt | None = Field(None, ge=0, le=1024)
    generation: StrictInt | None = Field(None, ge=1, le=1024)


class Upgrade(Body):
    model: str = Field(min_length=1, max_length=4096)
