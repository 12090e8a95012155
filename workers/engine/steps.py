"""The engine's commands to the model runner, and the runner's replies."""

from msgspec import Struct

from workers.protocol import Logprobs, Sampling

NO_TOKEN = -1


class Span(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence."""

    start: int
    tokens: list[int]
    block_tables: list[list[int]]
    dp_rank: int = 0
    # If the step before has yet to sample this span's one token: the sequence's span in that step.
    carried_from: int | None = None


class Forward(Struct, frozen=True, tag=True):
    """Run the model, after the steps before and after the copy numbered `fence`."""

    spans: list[Span]
    fence: int


class Draw(Struct, frozen=True, array_like=True):
    """Sample the token that follows a span."""

    span: int
    request: str
    sampling: Sampling
    sample: int
    position: int
    history: list[int]  # the prompt and the output, if a penalty or a grammar needs them


class PromptTargets(Struct, frozen=True, array_like=True):
    """Prompt logprobs: report those of `targets`, one after each of a span's leading tokens."""

    span: int
    targets: list[int]
    alternatives: int


class Sample(Struct, frozen=True, tag=True):
    """Finish the oldest forward that has not been sampled. Answered by one `Sampled`."""

    draws: list[Draw]
    prompt_targets: list[PromptTargets]


class Sampled(Struct, frozen=True, tag=True):
    tokens: list[int]  # for each draw; NO_TOKEN if its logits were not all finite
    logprobs: list[Logprobs | None]  # for each draw
    prompt_logprobs: list[bytes | None]  # for each `PromptTargets`, packed; None if any is NaN


class Compile(Struct, frozen=True, tag=True):
    """Compile a grammar while steps go on. Every rank answers with one `Compiled`."""

    number: int
    grammar: str


class Compiled(Struct, frozen=True, tag=True):
    number: int
