"""The preprocessor: tokenizes prompts, and checks them against the model and the length limits."""

import dataclasses
import secrets
import threading
from collections.abc import Collection

from msgspec.structs import replace

from router.errors import ApiError, ClientLeft
from router.request import (
    Constraint,
    Conversation,
    GenerationRequest,
    SamplingDefaults,
    SamplingParams,
    Thinking,
)
from router.settings import Limits
from router.text.detokenizer import prompt_with_text
from router.text.tokenizer import Prompt, Tokenizer
from workers.protocol import Sampling, TokenRules

_ECHOED_ENTRIES = 1 << 21
_REPEATED_ENTRIES = 1 << 17  # Repeated echoes cost the router much, and the workers nothing.
_COUNTED_TOKENS = 1 << 17  # Clients ask /tokenize about texts that they have yet to shorten.


@dataclasses.dataclass(frozen=True)
class PreparedPrompt:
    prompt: Prompt
    sampling: Sampling
    is_chat: bool
    thinking: Thinking = Thinking.OVER
    constraint: Constraint | None = None


def with_final_rules(
    prompts: list[PreparedPrompt], grammar: str | None, salt: bytes
) -> list[PreparedPrompt]:
    """Give a request's prompts its grammar, in the one `TokenRules` that they share."""
    rules = replace(prompts[0].sampling.rules, grammar=grammar).keyed(salt)
    return [
        dataclasses.replace(prompt, sampling=replace(prompt.sampling, rules=rules))
        for prompt in prompts
    ]


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Its methods may take long, so call them off the event loop."""

    tokenizer: Tokenizer
    defaults: SamplingDefaults
    vocabulary: int

    def prepare(
        self, request: GenerationRequest, limits: Limits, abandoned: threading.Event | None = None
    ) -> list[PreparedPrompt]:
        """Once the request is `abandoned`, no further prompt of it is read."""
        _check_options(request)
        rules = self._rules(request.params)
        prepared = []
        for given in request.prompts:
            if abandoned and abandoned.is_set():
                raise ClientLeft
            prepared.append(self._prepare(request, given, rules, limits))
        if request.echo or request.params.prompt_logprobs is not None:
            _check_echo(request, sum(len(each.prompt.tokens) for each in prepared))
        return prepared

    def _prepare(
        self,
        request: GenerationRequest,
        given: str | list[int] | Conversation,
        rules: TokenRules,
        limits: Limits,
    ) -> PreparedPrompt:
        params, kept, thinking = (
            request.params,
            request.params.truncate_prompt_tokens,
            Thinking.OVER,
        )
        limit = max(limits.max_prompt_len, _COUNTED_TOKENS if kept else 0)
        if isinstance(given, list):
            prompt = Prompt(given)
        else:
            prompt = self._encode(given, limit, request.add_special_tokens, request.echo)
        if isinstance(given, Conversation):
            thinking = self.tokenizer.template.thinking(given, prompt.text)
        if thinking is Thinking.OPEN and params.thinking_token_budget == 0:
            prompt, thinking = Prompt(prompt.tokens + self.tokenizer.thinking_closer), Thinking.OVER
        if kept == -1:
            kept = max(1, min(limits.max_prompt_len, limits.max_seq_len - (params.max_tokens or 1)))
        if kept and len(prompt.tokens) > kept:
            prompt = Prompt(prompt.tokens[-kept:])
        is_chat = isinstance(given, Conversation)
        field = "messages" if is_chat else "prompt"
        max_tokens = self._max_tokens(request, len(prompt.tokens), limits, field)
        sampling = self._sampling(request, max_tokens, rules)
        self._check_tokens(prompt.tokens, field)
        if request.echo and not prompt.offsets:
            prompt = prompt_with_text(self.tokenizer, prompt.tokens, params.skip_special_tokens)
        constraint = request.constraint and dataclasses.replace(
            request.constraint, thinking=thinking
        )
        return PreparedPrompt(prompt, sampling, is_chat, thinking, constraint)

    def tokenize(self, given: str | Conversation, add_special: bool, limits: Limits) -> list[int]:
        return self._encode(given, max(limits.max_seq_len, _COUNTED_TOKENS), add_special).tokens

    def detokenize(self, tokens: list[int]) -> str:
        self._check_tokens(tokens, "tokens")
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def _encode(
        self, given: str | Conversation, limit: int, add_special: bool, offsets: bool = False
    ) -> Prompt:
        if isinstance(given, str):
            self._check_text(given, limit, "prompt")
            return self.tokenizer.encode(given, add_special, offsets)
        template = self.tokenizer.template
        guarded = template.render(given)
        text = template.controls.unguard(guarded)
        self._check_text(text, limit, "messages")
        first = self.tokenizer.encode("", add_special).tokens[:1]
        return Prompt(first + template.controls.encode(guarded), text)

    def _check_text(self, text: str, limit: int, field: str) -> None:
        # Tokenizing is slow, and building a list of millions of tokens would pause every stream.
        if self.tokenizer.is_far_over(text, limit):
            raise _too_long(f"{len(text)} characters", limit, field)

    def _check_tokens(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise ApiError(f"{field}: token ids must be from 0 to {self.vocabulary - 1}.", field)

    def _max_tokens(
        self, request: GenerationRequest, prompt_tokens: int, limits: Limits, field: str
    ) -> int:
        if not prompt_tokens:
            raise ApiError(f"{field} must not be empty.", field)
        if prompt_tokens > limits.max_prompt_len:
            raise _too_long(f"{prompt_tokens} prompt tokens", limits.max_prompt_len, field)
        room, least = limits.max_seq_len - prompt_tokens, request.params.min_tokens
        if (asked := request.params.max_tokens) is None:
            # With no max_tokens, fit a worker that is ready, rather than wait for a larger one.
            rest = max(0, limits.servable_len - prompt_tokens) or room
            usual = self.defaults.max_new_tokens or request.default_max_tokens or rest
            asked = min(room, max(least, usual))
        asked = min(asked, room) if request.lowers_max_tokens else asked
        if asked > room:
            size = f"{prompt_tokens} prompt tokens and max_tokens of {asked}"
            raise _too_long(size, limits.max_seq_len, "max_tokens")
        if least > asked:
            raise ApiError(f"min_tokens must be at most max_tokens, here {asked}.", "min_tokens")
        return max(1, asked)  # A prefill samples a token, even if no one wants it.

    def _sampling(self, request: GenerationRequest, max_tokens: int, rules: TokenRules) -> Sampling:
        params, defaults = request.params, self.defaults
        asked = params.prompt_logprobs
        temperature = 0.0 if defaults.do_sample is False else defaults.temperature
        return Sampling(
            max_tokens,
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            temperature=_given(params.temperature, temperature),
            top_p=_given(params.top_p, defaults.top_p),
            top_k=defaults.top_k if params.top_k is None else params.top_k,
            min_p=_given(params.min_p, defaults.min_p),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=_given(params.repetition_penalty, defaults.repetition_penalty),
            min_tokens=params.min_tokens,
            logprobs=max((n for n in (request.logprobs, asked) if n is not None), default=None),
            prompt_logprobs=asked is not None or (request.echo and request.logprobs is not None),
            rules=rules,
        )

    def _rules(self, params: SamplingParams) -> TokenRules:
        allowed = set(params.allowed_token_ids or ())
        self._check_tokens(allowed, "allowed_token_ids")
        self._check_tokens(params.logit_bias, "logit_bias")
        self._check_tokens(params.stop_token_ids, "stop_token_ids")
        named = () if params.ignore_eos else (*self.defaults.eos_token_id, self.tokenizer.eos)
        eos = frozenset(t for t in named if t is not None and 0 <= t < self.vocabulary)
        stops = eos.union(params.stop_token_ids)
        if params.min_tokens and len(stops) == self.vocabulary:
            raise ApiError("stop_token_ids leave no token for min_tokens.", "stop_token_ids")
        return TokenRules(
            stop_tokens=stops,
            eos_tokens=eos,
            logit_bias=params.logit_bias,
            allowed_tokens=sorted(allowed),
            bad_words=self._bad_words(params.bad_words),
        )

    def _bad_words(self, given: list[str]) -> list[bytes]:
        """As in vLLM, a word is banned with or without a space before it."""
        words = set()
        for index, text in enumerate(given):
            word = text.lstrip(" ") or text
            if word and not self.tokenizer.encode(word, False).tokens:
                field = f"bad_words.{index}"
                raise ApiError(f"{field}: the model's tokenizer has no tokens for it.", field)
            words.add(word.encode())
        return sorted(words - {b""})


def _check_options(request: GenerationRequest) -> None:
    params, constraint = request.params, request.constraint
    if params.max_tokens == 0 and not request.echo:
        message = "max_tokens must be at least 1, unless a completion sets echo."
        raise ApiError(message, "max_tokens")
    # Only a stop token can follow a complete answer, and a grammar starts at its beginning.
    clashes = {"ignore_eos": params.ignore_eos, "min_tokens": params.min_tokens}
    if isinstance(first := request.prompts[0], Conversation) and constraint and constraint.answer:
        clashes["continue_final_message"] = first.continue_final_message
    for field, is_set in clashes.items():
        if constraint and is_set:
            raise ApiError(f"{field} cannot be used with response_format or tools.", field)


def _check_echo(request: GenerationRequest, prompt_tokens: int) -> None:
    asked = request.params.prompt_logprobs
    entries = prompt_tokens * (1 + max(request.logprobs or 0, asked or 0))
    message = "With echo or prompt_logprobs, prompt tokens times"
    if entries * (request.params.n - 1) > _REPEATED_ENTRIES:
        message += f" (n - 1) times (logprobs + 1) must be at most {_REPEATED_ENTRIES}."
        raise ApiError(message, "echo")
    if (request.logprobs, asked) != (None, None) and entries > _ECHOED_ENTRIES:
        raise ApiError(f"{message} (logprobs + 1) must be at most {_ECHOED_ENTRIES}.", "echo")


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _too_long(size: str, limit: int, field: str) -> ApiError:
    # LiteLLM knows this error by its first words, and Anthropic's clients by its last.
    message = f"This model's maximum context length is {limit} tokens. "
    message += f"With {size}, the prompt is too long."
    return ApiError(message, field, code="context_length_exceeded")
