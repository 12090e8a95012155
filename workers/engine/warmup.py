"""Dummy steps for the warm-up and the profile run. They use only scratch pages."""

from collections.abc import Iterator

from transceiver.layout import SCRATCH, Layout
from workers.engine.steps import Draw, Forward, PromptTargets, Sample, Span
from workers.protocol import Sampling
from workers.settings import WorkerSettings

DummyStep = tuple[Forward, Sample]

_COSTLIEST = Sampling(1, temperature=1.0, top_p=0.5, top_k=2, min_p=0.1, logprobs=1)


def first_step(layout: Layout, settings: WorkerSettings) -> DummyStep:
    """A token on each DP rank, so that no request waits for a kernel to compile."""
    spans = [_span(layout, 1, dp_rank) for dp_rank in range(settings.dp_size)]
    return Forward(spans, 0), Sample([], [])


def profile_steps(layout: Layout, settings: WorkerSettings, draws: int) -> Iterator[DummyStep]:
    """No step needs more working memory than these, if it samples at most `draws` at once."""
    tokens = settings.max_num_tokens
    sample = Sample(
        [Draw(0, "", _COSTLIEST, number, 0, []) for number in range(draws)],
        [PromptTargets(0, [0] * min(tokens, draws), 1)],
    )
    for dp_rank in range(settings.dp_size):
        yield Forward([_span(layout, tokens, dp_rank)], 0), sample


def _span(layout: Layout, tokens: int, dp_rank: int) -> Span:
    block_tables = [[SCRATCH] * -(-tokens // layout.block_tokens) for _ in layout.groups]
    return Span(0, [0] * tokens, block_tables, dp_rank)
