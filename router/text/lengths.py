"""Checks a request against the limits on length, and decides how long its answer may be."""

from router.errors import ApiError
from router.request import GenerationRequest, SamplingParams
from router.settings import Limits

# An entry is one token of an echoed prompt, or one of its alternatives.
_MAX_ECHOED_ENTRIES = 1 << 21
_MAX_REPEATED_ENTRIES = 1 << 17  # Repeated echoes cost the router much, and the workers nothing.
_MAX_REPEATED_IDS = 1 << 24


def kept_tokens(params: SamplingParams, limits: Limits) -> int | None:
    """How many of its last tokens a prompt keeps, or None if it is not to be truncated."""
    if params.truncate_prompt_tokens == -1:  # as many as fit
        room = limits.max_seq_len - (params.max_tokens or 1)
        return max(1, min(limits.max_prompt_len, room))
    return params.truncate_prompt_tokens or None


def check_prompt(prompt_tokens: int, limits: Limits, field: str) -> None:
    if not prompt_tokens:
        raise ApiError(f"{field} must not be empty.", field)
    if prompt_tokens > limits.max_prompt_len:
        raise too_long(f"{prompt_tokens} prompt tokens", limits.max_prompt_len, field)


def max_tokens(
    request: GenerationRequest, prompt_tokens: int, limits: Limits, model_default: int | None
) -> int:
    """The most tokens that a worker is to generate for this prompt."""
    field = request.max_tokens_field
    min_tokens = request.params.min_tokens
    room = limits.max_seq_len - prompt_tokens
    wanted = request.params.max_tokens
    if wanted is None:
        # Fit a worker that is ready now, rather than wait for a larger one.
        room_now = max(0, limits.servable_len - prompt_tokens) or room
        default = model_default or request.default_max_tokens or room_now
        wanted = min(room, max(min_tokens, default))
    elif request.lowers_max_tokens:
        wanted = min(room, wanted)
    if wanted > room:
        size = f"{prompt_tokens} prompt tokens and {field} of {wanted}"
        raise too_long(size, limits.max_seq_len, field)
    if min_tokens > wanted:
        raise ApiError(f"min_tokens must be at most {field}, here {wanted}.", "min_tokens")
    return max(1, wanted)  # A prefill samples a token, even if no one wants it.


def check_echo(request: GenerationRequest, prompt_tokens: int) -> None:
    """For a request whose reply repeats its prompts, or gives their logprobs."""
    counts = (request.logprobs, request.params.prompt_logprobs)
    alternatives = [count for count in counts if count is not None]
    entries = prompt_tokens * (1 + max(alternatives, default=0))
    subject = "With echo or prompt_logprobs, prompt tokens times"
    if entries * (request.params.n - 1) > _MAX_REPEATED_ENTRIES:
        message = f"{subject} (n - 1) times (logprobs + 1) must be at most {_MAX_REPEATED_ENTRIES}."
        raise ApiError(message, "echo")
    if alternatives and entries > _MAX_ECHOED_ENTRIES:
        raise ApiError(f"{subject} (logprobs + 1) must be at most {_MAX_ECHOED_ENTRIES}.", "echo")


def check_repeated_ids(request: GenerationRequest, prompt_tokens: int) -> None:
    if prompt_tokens * request.params.n > _MAX_REPEATED_IDS:
        field = "return_token_ids"
        message = f"With {field}, prompt tokens times n must be at most {_MAX_REPEATED_IDS}."
        raise ApiError(message, field)


def too_long(size: str, limit: int, field: str) -> ApiError:
    # LiteLLM knows this error by its first words, and Anthropic's clients by its last.
    message = (
        f"This model's maximum context length is {limit} tokens. "
        f"With {size}, the prompt is too long."
    )
    return ApiError(message, field, code="context_length_exceeded")
