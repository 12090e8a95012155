"""The engine's commands to a rank's executor, and its replies.

What has an entry for each sequence is an array, so that no Python loop passes over a whole batch.
"""

from collections.abc import Iterable
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from workers.protocol import Finish, Image, Logprobs, Sampling, TokenRules

# A step is watched only for a span of this many blocks. Fewer leave as quickly in one write.
LEAST_WATCHED_BLOCKS = 4
MOST_SAMPLES = 256  # that one sequence forks into

Ints = NDArray[np.int64]
NOTHING: Ints = np.zeros(0, np.int64)
_Draw = TypeVar("_Draw", int, Ints)


def ints(numbers: Iterable[int]) -> Ints:
    return np.fromiter(numbers, np.int64)


class NewRow(Struct, frozen=True, array_like=True):
    """A sequence joins the persistent batch. Later steps name only its row."""

    row: int
    request: str
    sampling: Sampling  # Its rules have only the biases and the stop tokens.
    block_tables: list[list[int]]  # for each group
    prompt_tokens: int
    known_tokens: int  # the prompt and the output so far
    history: list[int] = []  # those tokens, if a penalty or a grammar needs them
    dp_rank: int = 0
    mask_key: bytes = b""  # of its compiled rules, if they mask tokens
    images: tuple[Image, ...] = ()  # for M-RoPE, which needs their places and sizes


class ImageRun(Struct, frozen=True, array_like=True):
    """Consecutive placeholder tokens of a step, and where rank 0 has their features."""

    row: int
    start: int  # the first one's position
    slots: Ints


class EncodeSlice(Struct, frozen=True, tag=True):
    """Go on encoding a prepared image for so long. Rank 0 answers with one `SliceEnded`."""

    number: int
    seconds: float


class Forward(Struct, frozen=True, tag=True):
    """Run the model, after the steps before and after the copy numbered `fence`.

    It has a span of consecutive tokens for each of `rows`. A token of -1 - i stands for the i-th
    that the last `Sample` gives, which the host has yet to see.
    """

    rows: Ints
    starts: Ints  # each span's first position
    counts: Ints
    tokens: Ints
    new_rows: list[NewRow] = []
    new_blocks: list[tuple[int, int, int, int]] = []  # group, row, place in its block table, page
    fence: int = 0
    drafts: dict[int, list[int]] = {}  # by span: its last tokens, which are only guesses
    watch: int = 0  # Unless it is 0, the step reports `BandsComputed` with this number as it runs.
    image_runs: list[ImageRun] = []
    encode: EncodeSlice | None = None  # to run first
    padded_to: tuple[int, int] | None = None  # tokens and spans, if it is a DP rank's share
    adapter_slots: Ints | None = None  # by row, not by span; None if no span has an adapter
    # Whether the only hidden states to be read are those of each span's last token and its draft.
    reads_only_ends: bool = False

    @classmethod
    def of(
        cls, rows: list[int], starts: list[int], counts: list[int], tokens: list[int], **more: Any
    ) -> Self:
        return cls(ints(rows), ints(starts), ints(counts), ints(tokens), **more)


def pending_token(draw: _Draw) -> _Draw:
    """What stands in a `Forward` for a draw that the host has yet to see."""
    return -1 - draw


def draft_lengths(step: Forward) -> Ints:
    """For each span, how many of its tokens are drafted."""
    lengths = np.zeros(len(step.rows), np.int64)
    for span, draft in step.drafts.items():
        lengths[span] = len(draft)
    return lengths


class BandsComputed(Struct, frozen=True, tag=True):
    """A step has written all its KV and recurrent state in the first `bands` bands of layers.

    It only lets a KV transfer begin sooner. It may never come, or come after the step's `Sampled`.
    """

    watch: int
    bands: int


class PromptTargets(Struct, frozen=True, array_like=True):
    """Prompt logprobs: report those of `targets`, one after each of a span's leading tokens."""

    span: int
    targets: list[int]
    alternatives: int


class Sample(Struct, frozen=True, tag=True):
    """Finish the oldest forward that has not been sampled. Answered by one `Sampled`."""

    # For each sample that gets a token: its span, its number, and its last known token. A span with
    # a draft gets a draw at each drafted position, and one after them.
    spans: Ints
    samples: Ints
    last_tokens: Ints
    prompt_targets: list[PromptTargets] = []
    # For a draft model, by span:
    lookahead: dict[int, int] = {}  # how many tokens to draft
    following: dict[int, int] = {}  # the token after a span that is not sampled

    @classmethod
    def of(cls, spans: list[int], samples: list[int], last_tokens: list[int], **more: Any) -> Self:
        return cls(ints(spans), ints(samples), ints(last_tokens), **more)


class Sampled(Struct, frozen=True, tag=True):
    tokens: Ints  # for each draw; NO_TOKEN if it failed, or its logits were not all finite
    logprobs: dict[int, Logprobs]  # by index in `tokens`, for those that ask
    prompt_logprobs: list[bytes | None]  # for each `PromptTargets`, packed; None if any is NaN
    drafts: dict[int, list[int]] = {}  # by span: what a draft model expects after its token
    failures: dict[int, Finish] = {}  # by index in `tokens`


class SampledPlaces(Struct, frozen=True):
    """The numbers, in the whole step, of a DP rank's own spans, draws and `PromptTargets`."""

    spans: Ints
    draws: Ints
    prompts: list[int]


class SampledShare(Struct, frozen=True, tag=True):
    """Where DP ranks sample their own spans, each answers a `Sample` with this."""

    number: int
    places: SampledPlaces
    sampled: Sampled


class Compile(Struct, frozen=True, tag=True):
    """Compile rules that mask tokens, while steps go on. Every rank answers with `Compiled`."""

    number: int
    rules: TokenRules
    salt: bytes


class Compiled(Struct, frozen=True, tag=True):
    number: int


class Release(Struct, frozen=True, tag=True):
    """Forget these compiled rules. No step in flight starts a row with them."""

    key: bytes


def array_to_wire(array: Ints) -> bytes:
    """Between ranks, an array travels as its numbers in 32 bits."""
    return array.astype("<i4").tobytes()


def array_from_wire(_: type, data: bytes) -> Ints:
    return np.frombuffer(data, "<i4").astype(np.int64)


encode_for_rank = msgspec.msgpack.Encoder(enc_hook=array_to_wire).encode
