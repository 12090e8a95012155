"""Checks a request against the model and the workers, and says it in tokens."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from router import schema
from router.errors import ApiError
from router.grammar import Constraint, Schema
from router.roster import Limits
from router.text import spell
from router.tokenizer import Prompt, Tokenizer
from workers.protocol import Sampling

_COMPLETION_TOKENS = 16  # OpenAI's default
_REPEATED_ENTRIES = 1 << 17  # Echoes cost the router much, and the workers nothing.
_ECHOED_ENTRIES = 1 << 21
_COUNTED_TOKENS = 1 << 17  # Clients ask /tokenize about texts that they have yet to shorten.


@dataclass(frozen=True)
class Order:
    """One prompt, and how to continue it."""

    prompt: Prompt
    sampling: Sampling


@dataclass(frozen=True)
class Intake:
    """Its methods may take long. Call them from other threads."""

    model_name: str
    tokenizer: Tokenizer
    defaults: schema.Defaults
    vocabulary: int
    limits: Limits

    def completion(self, body: schema.Completion) -> list[Order]:
        if len(body.prompt) * body.n > schema.MAX_CHOICES:
            raise ApiError(f"prompts times n must be at most {schema.MAX_CHOICES}.", "n")
        if body.asked_tokens == 0 and not body.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set.", "max_tokens")
        self.check_model(body.model)
        orders = []
        for given in body.prompt:
            if isinstance(given, str):
                self._check_text(given, self.limits.max_prompt_len, "prompt")
                prompt = self.tokenizer.encode(given, body.add_special_tokens, offsets=body.echo)
            else:
                prompt = Prompt(given)
            scored = body.echo and body.logprobs is not None
            sampling = self._sampling(body, prompt, "prompt", body.logprobs, scored)
            if body.echo and not prompt.offsets:
                prompt = spell(self.tokenizer, prompt.tokens, body.skip_special_tokens)
            orders.append(Order(prompt, sampling))
        echoed = sum(len(order.prompt.tokens) for order in orders) if body.echo else 0
        if echoed * (body.n - 1) * (1 + (body.logprobs or 0)) > _REPEATED_ENTRIES:
            message = "With echo, prompt tokens times (n - 1) times (logprobs + 1) must be at most"
            raise ApiError(f"{message} {_REPEATED_ENTRIES}.", "echo")
        if body.logprobs is not None and echoed * (1 + body.logprobs) > _ECHOED_ENTRIES:
            message = "With echo, prompt tokens times (logprobs + 1) must be at most"
            raise ApiError(f"{message} {_ECHOED_ENTRIES}.", "echo")
        return orders

    def chat(self, body: schema.Chat) -> list[Order]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.asked_tokens == 0:
            raise ApiError("max_tokens must be at least 1.", "max_tokens")
        self.check_model(body.model)
        prompt = self._converse(body.messages, body, self.limits.max_prompt_len)
        logprobs = body.top_logprobs if body.logprobs else None
        sampling = self._sampling(body, prompt, "messages", logprobs, False)
        return [Order(prompt, sampling)]

    def tokenize(self, body: schema.Tokenize) -> list[int]:
        self.check_model(body.model)
        limit = max(self.limits.max_seq_len, _COUNTED_TOKENS)
        if body.messages is not None and body.prompt is None:
            return self._converse(body.messages, body, limit).tokens
        if body.prompt is not None and body.messages is None:
            self._check_text(body.prompt, limit, "prompt")
            return self.tokenizer.encode(body.prompt, body.add_special_tokens).tokens
        raise ApiError("Give either prompt or messages.", "prompt")

    def detokenize(self, body: schema.Detokenize) -> str:
        self.check_model(body.model)
        self._check_tokens(body.tokens, "tokens")
        return self.tokenizer.decode(body.tokens, skip_special_tokens=False)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"The model {name[:200]!r} is not served here. {self.model_name!r} is."
            raise ApiError(message, "model", 404, "model_not_found")

    def _converse(
        self, messages: list[schema.Message], body: schema.Conversation, limit: int
    ) -> Prompt:
        template = self.tokenizer.template
        guarded = template.render(messages, body)
        text = template.controls.unguard(guarded)
        self._check_text(text, limit, "messages")
        return Prompt(template.controls.encode(guarded), text)

    def _check_text(self, text: str, limit: int, field: str) -> None:
        # Tokenizing is slow, and handing over millions of tokens would pause every stream.
        if self.tokenizer.is_far_over(text, limit):
            raise _too_long(f"{len(text)} characters", limit, field)

    def _check_tokens(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise ApiError(f"{field}: token ids must be from 0 to {self.vocabulary - 1}.", field)

    def _length(self, body: schema.Generation, prompt_tokens: int, field: str) -> int:
        """How many tokens to write, given that all of them must fit."""
        if not prompt_tokens:
            raise ApiError(f"{field} must not be empty.", field)
        if prompt_tokens > self.limits.max_prompt_len:
            raise _too_long(f"{prompt_tokens} prompt tokens", self.limits.max_prompt_len, field)
        room, asked = self.limits.max_seq_len - prompt_tokens, body.asked_tokens
        if asked is None:
            # Whoever sets no limit would rather have a smaller one than wait for another worker.
            rest = (
                self.limits.servable_len - prompt_tokens
                if self.limits.servable_len > prompt_tokens
                else room
            )
            usual = _COMPLETION_TOKENS if isinstance(body, schema.Completion) else rest
            asked = min(room, max(body.min_tokens, self.defaults.max_new_tokens or usual))
        if asked > room:
            size = f"{prompt_tokens} prompt tokens and max_tokens of {asked}"
            raise _too_long(size, self.limits.max_seq_len, "max_tokens")
        if body.min_tokens > asked:
            raise ApiError(f"min_tokens must be at most max_tokens, here {asked}.", "min_tokens")
        return max(1, asked)  # Reading a prompt draws a token, even if no one wants it.

    def _sampling(
        self,
        body: schema.Generation,
        prompt: Prompt,
        field: str,
        logprobs: int | None,
        scored: bool,
    ) -> Sampling:
        max_tokens = self._length(body, len(prompt.tokens), field)
        self._check_tokens(prompt.tokens, field)
        self._check_tokens(body.logit_bias, "logit_bias")
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        defaults = self.defaults
        eos = () if body.ignore_eos else (*defaults.eos_token_id, self.tokenizer.eos)
        stops = {t for t in eos if t is not None and 0 <= t < self.vocabulary}
        stops.update(body.stop_token_ids)
        if body.min_tokens and len(stops) == self.vocabulary:
            raise ApiError("stop_token_ids leave no token for min_tokens.", "stop_token_ids")
        temperature = 0.0 if defaults.do_sample is False else defaults.temperature
        return Sampling(
            max_tokens,
            seed=secrets.randbits(63) if body.seed is None else body.seed,
            temperature=_given(body.temperature, temperature),
            top_p=_given(body.top_p, defaults.top_p),
            top_k=defaults.top_k if body.top_k is None else body.top_k,
            min_p=_given(body.min_p, defaults.min_p),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=_given(body.repetition_penalty, defaults.repetition_penalty),
            logit_bias=body.logit_bias,
            min_tokens=body.min_tokens,
            stop_tokens=frozenset(stops),
            logprobs=logprobs,
            score_prompt=scored,
        )


def constraint_of(body: schema.Generation) -> Constraint | None:
    is_chat = isinstance(body, schema.Chat)
    functions = body.callable if isinstance(body, schema.Chat) else []
    answer = None
    if body.response_format.type != "text":
        given = body.response_format.json_schema
        answer = (
            Schema(given.definition, given.strict) if given else Schema({"type": "object"}, True)
        )
    if not (functions or answer):
        return None
    # Only a stop token can follow a complete answer, and a grammar starts at its beginning.
    clashes = ["ignore_eos", "min_tokens"] + ["continue_final_message"] * bool(is_chat and answer)
    for field in clashes:
        if getattr(body, field):
            raise ApiError(f"{field} cannot be used with response_format or tools.", field)
    if not isinstance(body, schema.Chat):
        return Constraint(answer, {})
    # The parameters of a function that need not follow them would only make the grammar seem new.
    schemas = {
        f.name: Schema(f.parameters if f.strict or body.must_call else {}, f.strict)
        for f in functions
    }
    return Constraint(answer, schemas, body.must_call, body.may_call_many)


def with_grammar(order: Order, grammar: str) -> Order:
    return Order(order.prompt, replace(order.sampling, grammar=grammar))


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _too_long(size: str, limit: int, field: str) -> ApiError:
    message = f"{field}: {size} exceed this server's maximum context length of {limit} tokens."
    return ApiError(message, field, code="context_length_exceeded")
