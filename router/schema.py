"""The bodies of requests. A field that we would not honour is refused, never ignored."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from router import bounded_json
from router.errors import ApiError

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_NAMED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_TOOLS = 512

_MAX_FIELDS = 256
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THINKING_PARTS = {"thinking": "thinking", "reasoning": "text"}

# These label a request, or tune a service that we are not. None changes the answer.
_LABELS = frozenset(
    {
        "include_obfuscation",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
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


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _prompts(value: object) -> object:
    """One prompt, as text or tokens, is a list of one."""
    tokens = isinstance(value, list) and value and not isinstance(value[0], str | list)
    return [value] if tokens else _listed(value)


def _texts(parts: list[object], keys: Mapping[str, str]) -> list[str]:
    """`keys` names, for each type of part, the key that holds its text."""
    texts = []
    for part in parts:
        if isinstance(part, dict) and (key := keys.get(str(part.get("type")))):
            part = _joined(part.get(key))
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


def _few_tokens(value: object) -> object:
    if isinstance(value, dict | list) and len(value) > MAX_NAMED_TOKENS:
        raise ValueError(f"at most {MAX_NAMED_TOKENS} tokens may be named")
    return value


Bias = Annotated[float, Field(ge=-100, le=100)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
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
        except ValidationError as invalid:
            first = invalid.errors(include_url=False)[0]
        param = ".".join(str(part) for part in first["loc"] if part != "str")[:200]
        if first["type"] != "extra_forbidden":
            cause = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'The body'}: {cause}", param or None)
        near = difflib.get_close_matches(param, cls.model_fields, 1, 0.8)
        raise ApiError(
            f"{param} is not supported." + (f" Did you mean {near[0]}?" if near else ""), param
        )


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


class Generation(Body):
    """What both kinds of completion take. None stands for the model's default."""

    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Bias], BeforeValidator(_few_tokens)] = {}
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed)] = Field(
        [], max_length=64
    )
    stop_token_ids: Annotated[Tokens, BeforeValidator(_few_tokens)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Completion(Generation):
    prompt: Annotated[list[str | Tokens], BeforeValidator(_prompts)] = Field(
        min_length=1, max_length=MAX_CHOICES
    )
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


class Function(Body):
    """Other fields are for the chat template to read."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        kinds = _listed(self.parameters.get("type", "object"))
        if self.strict and not (isinstance(kinds, list) and "object" in kinds):
            raise ValueError("a strict function's parameters must be of type 'object'")
        return self


class Tool(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"] = "function"
    function: Function
    _as_sent: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._as_sent = tool._as_sent or data
        return tool

    @property
    def as_sent(self) -> dict[str, Any]:
        """A template writes it into the prompt, so its keys and their order matter."""
        return self._as_sent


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
        if not (isinstance(data, dict) and data.get("role") == "assistant"):
            return data
        data = data.copy()
        if isinstance(parts := data.get("content"), list):
            kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
            typed = [each for each in zip(kinds, parts, strict=True) if "redacted" not in each[0]]
            data["content"] = [part for kind, part in typed if kind not in _THINKING_PARTS]
            thoughts = _texts([p for kind, p in typed if kind in _THINKING_PARTS], _THINKING_PARTS)
            if thoughts and not data.get("reasoning_content"):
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
    def _can_be_met(
        cls, value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        try:
            choice = validate(value)
        except ValidationError:
            named = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f'must be "none", "auto", "required" or {named}') from None
        names = [tool.function.name for tool in info.data.get("tools", [])]
        if isinstance(choice, Tool) and choice.function.name not in names:
            raise ValueError(f"no function in tools is named {choice.function.name}")
        if choice == "required" and not names:
            raise ValueError("a call is required, but there are no tools")
        return choice

    @property
    def shown_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable(self) -> list[Function]:
        functions = [tool.function for tool in self.shown_tools]
        if isinstance(self.tool_choice, Tool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def may_call_many(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)


class Chat(Generation, Conversation):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class Tokenize(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)
    add_special_tokens: bool = True


class Detokenize(Body):
    model: str | None = None
    tokens: Tokens


class Counts(Body):
    """A role that is left out stays as it is."""

    context: StrictInt | None = Field(None, ge=0, le=1024)
    generation: StrictInt | None = Field(None, ge=1, le=1024)


class Defaults(BaseModel):
    """The part of a model's generation_config.json that we follow."""

    do_sample: bool | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = 0
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    max_new_tokens: int | None = Field(None, ge=1)
    eos_token_id: Annotated[
        list[int], BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids)
    ] = []

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value is not None}
