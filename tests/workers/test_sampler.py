import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from workers.engine.sampler import choose
from workers.engine.steps import Draw
from workers.protocol import Sampling


def draw(position=0, sample=0, history=(), **sampling):
    return Draw(0, "r", Sampling(99, **sampling), sample, position, list(history))


def logits(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)) * 1.5


@pytest.mark.parametrize("varied", ["seed", "sample", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 5, 1, 0), (2, 0, 0.7, 0), (1, 0, 1, 0.2), (1.5, 12, 0.9, 0.15)],
)
def test_tokens_follow_the_distribution_that_transformers_filters_leave(
    varied, temperature, top_k, top_p, min_p
):
    row = expected = logits(30)[None]
    for warp in (
        logits_process.TemperatureLogitsWarper(float(temperature)),
        logits_process.TopKLogitsWarper(top_k or 30),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    ):
        expected = warp(None, expected)
    expected, count = expected[0].softmax(0), 8000
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    draws = [draw(**options, **{varied: i}) for i in range(count)]
    seen = choose(row.repeat(count, 1), draws).bincount(minlength=30) / count
    assert ((seen - expected).abs() <= 4.5 * (expected / count).sqrt()).all()


def test_a_long_tail_gets_its_share():
    row = torch.zeros(20_000)
    row[0] = torch.tensor(19_999.0).log()
    tokens = choose(row.repeat(1000, 1), [draw(i, temperature=1.0) for i in range(1000)])
    assert 440 < (tokens == 0).sum() < 560
    assert len(tokens.unique()) > 420


options = st.fixed_dictionaries(
    {
        "seed": st.integers(-(2**63), 2**64 - 1),
        "temperature": st.sampled_from([0.0, 1e-30, 1e-5, 0.7, 100.0]),
        "top_p": st.sampled_from([0.0, 1e-9, 0.5, 1.0]),
        "top_k": st.sampled_from([-1, 0, 1, 7, 10**6]),
        "min_p": st.sampled_from([0.0, 0.1, 1.0]),
    }
)


@given(st.lists(options, min_size=2, max_size=6))
def test_a_sample_depends_on_nothing_else_in_its_batch_and_never_picks_a_banned_token(rows):
    batch = torch.stack([logits(100, seed) for seed in range(len(rows))])
    banned = frozenset([0, *batch.argmax(1).tolist()])
    draws = [draw(3, min_tokens=4, stop_tokens=banned, **row) for row in rows]
    together = choose(batch.clone(), draws).tolist()
    assert together == [choose(batch[i : i + 1], [d]).item() for i, d in enumerate(draws)]
    assert not banned & set(together)


def test_rounding_in_the_logits_does_not_change_samples():
    draws = [draw(i, temperature=1.0, top_p=0.95) for i in range(200)]
    row, noise = logits(50_000), logits(50_000, seed=1) * 1e-5
    assert torch.equal(
        choose(row.repeat(200, 1), draws), choose((row + noise).repeat(200, 1), draws)
    )


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    def adjusted(**sampling):
        row = torch.tensor([[4.0, -4.0, 4.0, 4.0]])
        choose(row, [draw(3, history=[0, 1, 2, 2], **sampling)])
        return row[0].tolist()

    assert adjusted(repetition_penalty=2.0) == [2, -8, 2, 4]
    assert adjusted(presence_penalty=1.0) == [4, -5, 3, 4]
    assert adjusted(frequency_penalty=1.0) == [4, -5, 2, 4]
    assert adjusted(logit_bias={3: -1.0}) == [4, -4, 4, 3]
