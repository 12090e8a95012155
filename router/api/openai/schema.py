"""The bodies of requests. A field that we would not honour is refused, never ignored."""

import contextlib
import difflib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from router import request
from router.api import bounded_json
from router.errors import ApiError
from router.request import Constraint, GenerationRequest, Json, SamplingParams, Schema, Tokens

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_TOOLS = 512

_Validate = pydantic.ValidatorFunctionWrapHandler
_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_FIELDS = 256
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THINKING_PARTS = {"thinking": "thinking", "reasoning": "text"}

# Fields that only label a request or tune OpenAI's own service. None changes the answer.
_LABELS = {
    "include_obfuscation", "metadata", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user",
}  # fmt: skip
# Features that we or a route lack, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}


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
            raise ValueError("only parts of type 'text' are supported, with a string as 'text'")
        texts.append(part)
    return texts


def _joined(content: object) -> object:
    return "\n".join(_texts(content, _TEXT_PARTS)) if isinstance(content, list) else content


def _arguments(value: object) -> object:
    """OpenAI sends a call's arguments as JSON text, and chat templates want the object."""
    with contextlib.suppress(ValueError):  # A call that max_tokens cut short comes back too.
        if isinstance(value, str):
            parsed = bounded_json.parse(value.strip().encode() or b"{}")
            return {} if parsed is None else parsed if isinstance(parsed, dict) else value
    return value


class Body(pydantic.BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:  # Each unknown field would cost an error, with the GIL held.
            raise ValueError(f"an object may have at most {_MAX_FIELDS} fields")
        return {
            key: value
            for key, value in data.items()
            if value is not None
            and key not in _LABELS
            and (value not in _UNSUPPORTED.get(key, ()) or key in cls.model_fields)
        }

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = bounded_json.parse(raw)
        except ValueError as error:
            raise ApiError(f"The body {error}.") from None
        if not isinstance(data, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as invalid:
            first = invalid.errors(include_url=False)[0]
        param = ".".join(str(part) for part in first["loc"] if part != "str")[:200]
        if first["type"] != "extra_forbidden":
            cause = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'The body'}: {cause}", param or None)
        near = difflib.get_close_matches(param, cls.model_fields, 1, 0.8)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise ApiError(f"{param} is not supported.{hint}", param)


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


class Generation(Body, SamplingParams):
    """What both kinds of completion take."""

    model: str | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _params(self) -> SamplingParams:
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
        answer = self.response_format.to_schema()
        constraint = Constraint(answer, {}) if answer else None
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


class Conversation(Body):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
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
            raise ValueError(f'must be "none", "auto", "required" or {named}') from None
        names = [tool.function.name for tool in info.data.get("tools", [])]
        if isinstance(choice, Tool) and choice.function.name not in names:
            raise ValueError(f"no function in tools is named {choice.function.name}")
        if choice == "required" and not names:
            raise ValueError("a call is required, but there are no tools")
        return choice

    def to_conversation(self, messages: list[Message]) -> request.Conversation:
        return request.Conversation(
            [message.for_template() for message in messages],
            [tool._as_sent for tool in self.tools if self.tool_choice != "none"],
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
        )


class Chat(Generation, Conversation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        prompts = [self.to_conversation(self.messages)]
        return GenerationRequest(prompts, self._params(), self._constraint(), logprobs)

    def _constraint(self) -> Constraint | None:
        choice, must_call = self.tool_choice, self.tool_choice not in ("none", "auto")
        named = choice.function.name if isinstance(choice, Tool) else None
        # Leave out parameters that are not enforced, or they would defeat the grammar cache.
        functions = {
            each.name: Schema(each.parameters if each.strict or must_call else {}, each.strict)
            for each in (tool.function for tool in self.tools)
            if choice != "none" and named in (None, each.name)
        }
        answer, many = self.response_format.to_schema(), self.parallel_tool_calls and not named
        return Constraint(answer, functions, must_call, many) if functions or answer else None


class Tokenize(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    add_special_tokens: bool = True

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
