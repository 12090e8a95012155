"""A request for generation, whichever API it came by."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, Field, StrictInt

MAX_NAMED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_LOGPROBS = 20

Json = dict[str, Any]


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _few_tokens(value: object) -> object:
    if isinstance(value, dict | list) and len(value) > MAX_NAMED_TOKENS:
        raise ValueError(f"at most {MAX_NAMED_TOKENS} tokens may be named")
    return value


Bias = Annotated[float, Field(ge=-100, le=100)]
_ONE_OR_MANY = BeforeValidator(lambda ids: [ids] if isinstance(ids, int) else ids)
StopString = Annotated[str, Field(max_length=256)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class SamplingParams(BaseModel):
    """None stands for the model's default."""

    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0)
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
    stop: Annotated[list[StopString], BeforeValidator(listed)] = Field([], max_length=64)
    stop_token_ids: Annotated[Tokens, BeforeValidator(_few_tokens)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: Tokens | None = Field(None, min_length=1)
    bad_words: list[StopString] = Field([], max_length=MAX_NAMED_TOKENS)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    thinking_token_budget: int | None = Field(None, ge=0)
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = Field(None, max_length=1024)


class SamplingDefaults(BaseModel):
    """The part of a model's generation_config.json that we follow."""

    do_sample: bool | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = 0
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    max_new_tokens: int | None = Field(None, ge=1)
    eos_token_id: Annotated[list[int], _ONE_OR_MANY] = []


@dataclass(frozen=True)
class Conversation:
    """Messages and tools, in the form that Hugging Face chat templates read."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Json = field(default_factory=dict)
    reasoning_effort: str | None = None  # "none" turns thinking off, and "" only turns it on


class Thinking(Enum):
    """Where a prompt leaves its model."""

    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()


@dataclass(frozen=True)
class Schema:
    definition: Json
    strict: bool  # Whether to refuse a schema that no grammar can wholly enforce.
    is_checked: bool = False  # Whether a finished answer that breaks such a schema is an error.


@dataclass(frozen=True)
class Pattern:
    kind: Literal["regex", "choice", "grammar"]
    texts: list[str]


Answer = Schema | Pattern


@dataclass(frozen=True)
class Constraint:
    """Structured output: after any thinking must come such an answer, tool calls, or either."""

    answer: Answer | None
    functions: Mapping[str, Schema]  # by name, with their parameters
    must_call: bool = False
    may_call_many: bool = False
    field: str = "response_format"  # that gave the answer
    thinking: Thinking = Thinking.OVER
    salt: bytes = b""  # A remembered grammar shows in TTFT, so tenants keep theirs apart.

    @functools.cached_property
    def key(self) -> bytes:
        """It leaves out parameters that are not enforced, or they would defeat the cache."""
        functions = {
            k: f if f.strict or self.must_call else None for k, f in self.functions.items()
        }
        facts = self.answer, functions, self.must_call, self.may_call_many, self.thinking
        return hashlib.blake2b(msgspec.json.encode((*facts, self.salt))).digest()


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[str | list[int] | Conversation]
    params: SamplingParams
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    echo: bool = False
    add_special_tokens: bool = True
    default_max_tokens: int | None = None  # None is all that fit
    lowers_max_tokens: bool = False  # to what fits, where the API makes every request name some
