"""The engine's commands to the model runner, and the runner's replies."""

from msgspec import Struct

from workers.protocol import Logprobs, Sampling


class NewRow(Struct, frozen=True, array_like=True):
    """A sequence joins the persistent batch. Later steps name only its row."""

    row: int
    request: str
    sampling: Sampling
    block_tables: list[list[int]]  # for each group
    prompt_tokens: int
    known_tokens: int  # the prompt and the output so far
    history: list[int] = []  # those tokens, if a penalty or a grammar needs them
    dp_rank: int = 0


class Forward(Struct, frozen=True, tag=True):
    """Run the model, after the steps before and after the copy numbered `fence`.

    It has a span of consecutive tokens for each of `rows`. A token of -1 - i stands for the i-th
    that the last `Sample` gives, which the host has yet to see.
    """

    rows: list[int]
    starts: list[int]  # each span's first position
    counts: list[int]
    tokens: list[int]
    new_rows: list[NewRow] = []
    new_blocks: list[tuple[int, int, int, int]] = []  # group, row, place in its block table, page
    fence: int = 0


class PromptTargets(Struct, frozen=True, array_like=True):
    """Prompt logprobs: report those of `targets`, one after each of a span's leading tokens."""

    span: int
    targets: list[int]
    alternatives: int


class Sample(Struct, frozen=True, tag=True):
    """Finish the oldest forward that has not been sampled. Answered by one `Sampled`."""

    # For each token to sample: the span that it follows, its sample, and the token before it.
    spans: list[int]
    samples: list[int]
    last_tokens: list[int]
    prompt_targets: list[PromptTargets]


class Sampled(Struct, frozen=True, tag=True):
    tokens: list[int]  # for each draw; NO_TOKEN if its logits were not all finite
    logprobs: dict[int, Logprobs]  # by index in `tokens`, for those that ask
    prompt_logprobs: list[bytes | None]  # for each `PromptTargets`, packed; None if any is NaN


class Compile(Struct, frozen=True, tag=True):
    """Compile a grammar while steps go on. Every rank answers with one `Compiled`."""

    number: int
    grammar: str


class Compiled(Struct, frozen=True, tag=True):
    number: int
