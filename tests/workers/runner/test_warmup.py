from types import SimpleNamespace

import pytest

from workers.runner.warmup import profile_steps
from workers.settings import WorkerSettings

LAYOUT = SimpleNamespace(block_tokens=8, groups=[None])


@pytest.mark.parametrize(
    ("slots", "tokens", "longest", "most_spans"),
    [(256, 8192, 32_768, 256), (64, 64, 512, 63), (8, 256, 16, 8), (1, 256, 512, 1), (4, 1, 9, 0)],
)
def test_the_profile_run_has_a_prefill_among_as_many_spans_as_fit(
    slots, tokens, longest, most_spans
):
    """fla-core's chunked kernel takes megabytes for each span of such a step."""
    settings = WorkerSettings(max_batch_size=slots, max_num_tokens=tokens)
    steps = [forward for forward, _ in profile_steps(LAYOUT, settings, longest, 1)]
    prefills = [len(step.rows) for step in steps if step.counts.max() > 1]
    assert max(prefills, default=0) == most_spans
    for step in steps:
        assert len(step.tokens) <= tokens and (step.starts + step.counts).max() <= longest
