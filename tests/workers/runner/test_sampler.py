import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from tests.rig import sampling_of
from workers.kernels import cpu, reference
from workers.protocol import NO_TOKEN, Sampling
from workers.runner.sampler import Sampler
from workers.steps import Forward, NewRow, Sample


def draw(position=0, sample=0, history=None, **sampling):
    """`history` ends with `position` generated tokens."""
    return sampling_of(99, **sampling), sample, position, history or range(position + 1)


def sample_into(out, logits, sampler, device, step, sample):
    prepared = sampler.prepare(step, sample)
    sampler.count(device.upload(prepared.counted))
    inputs = map(device.upload, (prepared.draws, prepared.masks))
    sampler.sample(logits, prepared.draws[:, 0], *inputs, out)


def choose(logits, draws, kernels=cpu, place="cpu"):
    """Each draw has a row of its own, and its last generated token comes with the step."""
    device = types.SimpleNamespace(torch_device=place, kernels=kernels)
    device.upload = lambda array: torch.from_numpy(array).to(place)
    sampler, rows = Sampler(len(draws), logits.shape[1], device), list(range(len(draws)))
    samplings, samples, positions, histories = map(list, zip(*draws, strict=True))
    new_rows = []
    for row, sampling, position, tokens in zip(rows, samplings, positions, histories, strict=True):
        known = tokens[:-1] if position else tokens
        new_rows.append(NewRow(row, "r", sampling, [], len(tokens) - position, len(known), known))
    sampler.add(new_rows)
    step = Forward.of(rows, [len(tokens) - 1 for tokens in histories], [1] * len(rows), [])
    sample = Sample.of(rows, samples, [tokens[-1] for tokens in histories])
    out = torch.empty(len(rows), dtype=torch.int32, device=place)
    sample_into(out, logits.to(place), sampler, device, step, sample)
    return out.cpu().long()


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
        "repetition_penalty": st.sampled_from([1.0, 0.5, 1e300]),
        "presence_penalty": st.sampled_from([0.0, -2.0]),
        "frequency_penalty": st.sampled_from([0.0, 1.0]),
        "logit_bias": st.sampled_from([{}, {3: 4.0, 99: -100.0}]),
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


def check_against_the_reference(rows, width, kernels, place="cpu"):
    batch = torch.stack([logits(width, seed) for seed in range(len(rows))])
    draws = [
        draw(2, n, values.topk(3).indices[[0, 1, 2, 1]].tolist(), **row)
        for n, (row, values) in enumerate(zip(rows, batch, strict=True))
    ]
    expected = choose(batch.clone(), draws, reference)
    assert choose(batch, draws, kernels, place).tolist() == expected.tolist()


@given(st.lists(options, min_size=1, max_size=6), st.sampled_from([100, 257, 5000]))
def test_the_kernel_samples_what_sorting_does(rows, width):
    check_against_the_reference(rows, width, cpu)


# What release cabaa23 samples for each of these seeds.
SEEDS = [0, 1, 2, 42, -7, 2**63, 123456789, 2**64 - 1]
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
RELEASED = [
    ({}, [1206, 2190, 1260, 393, 2826, 3968, 959, 1349]),
    ({"top_p": 0.8}, [337, 2190, 883, 393, 2826, 3553, 4800, 1967]),
    ({"top_k": 40, "temperature": 0.7}, [337, 337, 59, 393, 3627, 393, 393, 337]),
    ({"min_p": 0.05, "top_p": 0.95, "top_k": 500}, [337, 337, 883, 393, 810, 393, 4800, 337]),
    (PENALTIES | {"top_k": 3}, [4835, 1472, 59, 1472, 59, 1472, 1472, 59]),
]


def sample_as_released(options, *where):
    row = logits(5000)
    history = row.topk(2).indices[[0, 1, 1]].tolist()
    options = {"temperature": 1.0} | options
    draws = [draw(2, n % 3, history, seed=seed, **options) for n, seed in enumerate(SEEDS)]
    return choose(row.repeat(len(SEEDS), 1), draws, *where).tolist()


@pytest.mark.parametrize(("options", "tokens"), RELEASED)
def test_a_seed_gives_the_tokens_that_it_always_has(options, tokens):
    assert sample_as_released(options) == tokens


def check_broken_rows(*where):
    rows = logits(300).repeat(4, 1)
    rows[0, 299], rows[1, 5], rows[2, 0] = torch.nan, torch.inf, -torch.inf
    for temperature in (0.0, 1.0):
        tokens = choose(rows.clone(), [draw(temperature=temperature, top_p=0.5)] * 4, *where)
        assert (tokens == NO_TOKEN).tolist() == [True, True, True, False]


def test_logits_that_are_not_finite_give_no_token():
    check_broken_rows()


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


def check_drafted_penalties(kernels, place):
    """Each draw counts the draft before it, and the next step only what was accepted."""
    device = types.SimpleNamespace(torch_device=place, kernels=kernels)
    device.upload = lambda array: torch.from_numpy(array).to(place)
    sampler, chosen = Sampler(1, 8, device), []
    sampler.add([NewRow(0, "r", Sampling(99, presence_penalty=9.0), [], 1, 2, [7, 0])])
    for start, last, draft in ((1, 0, [1, 3, 2]), (3, 2, [])):
        step = Forward.of([0], [start], [1 + len(draft)], [], drafts={0: draft})
        out = torch.empty(1 + len(draft), dtype=torch.int32, device=place)
        values = -torch.arange(8.0).repeat(len(out), 1).to(place)
        sample_into(out, values, sampler, device, step, Sample.of([0], [0], [last]))
        chosen.append(out.tolist())
    assert chosen == [[1, 2, 2, 4], [3]]


@pytest.mark.parametrize("kernels", [cpu, reference])
def test_penalties_follow_a_draft(kernels):
    check_drafted_penalties(kernels, "cpu")
