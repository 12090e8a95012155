"""The CPU's kernels for sparse attention compute what the plain torch reference does."""

import dataclasses

import pytest
import torch

from tests.workers.test_kernels import FP8, close, spans
from workers.kernels import Pages, cpu, reference
from workers.kernels.cpu import indexer, sparse_attention

pytestmark = pytest.mark.slow

BLOCK = 8
TURNED = 8
CHOSEN = 10
# A stream, a prompt that outgrows the choice, an empty span, and a draft
POSITIONS = [range(299, 300), range(13), range(0), range(70, 73)]
ROWS = 17
PADDING = 2


@pytest.fixture(autouse=True)
def seeded_on_two_threads():
    torch.manual_seed(0)
    cpu.use_threads(2)


def step():
    """As a graph pads it, with rows that are in no span."""
    where = spans(POSITIONS, torch.randperm(4 * 38).view(4, 38))
    positions = torch.cat([where.positions, torch.zeros(PADDING).int()])
    return dataclasses.replace(where, positions=positions)


def rows_and_tables(where):
    lengths = where.starts.diff().long()
    return zip(range(ROWS), where.block_tables.repeat_interleave(lengths, dim=0), strict=True)


def cache(dim, dtype, where, wanted, values):
    """Blocks that lie apart, and hold NaN but at the positions that are `wanted` for a row."""
    pool = torch.full((4 * 38, 3, BLOCK, dim), torch.nan)
    for row, table in rows_and_tables(where):
        positions = wanted(row)
        pool[table[positions // BLOCK], 1, positions % BLOCK] = values(len(positions), dim)
    return pool.to(dtype)


def pages_of(pool):
    return Pages(pool[:, 1:2].mT, pool[:, 1:2], TURNED)


def small_integers(*shape):
    """Their sums are exact in any order, and often equal."""
    return torch.randint(-1, 2, shape).float()


def check_choices(kernels, there, cached, dtype, heads, dim):
    where = step()
    pool = cache(
        dim, cached, where, lambda row: torch.arange(where.positions[row] + 1), small_integers
    )
    queries = small_integers(ROWS + PADDING, heads, dim)
    weights = small_integers(ROWS + PADDING, heads)
    weights[0] *= 2.0 ** torch.randint(-6, 6, [heads])
    weights[-3] = 0  # Every score is zero.
    weights[-4] = -1  # None is above it.
    expected = reference.choose_tokens(queries, weights, pages_of(pool), where, CHOSEN)
    assert expected[-3].tolist() == list(range(CHOSEN))
    assert expected[3].tolist() == [0, 1, *[2] * 8]

    def choose(weights):
        arguments = there(queries.to(dtype)), there(weights), pages_of(there(pool)), there(where)
        return kernels.choose_tokens(*arguments, CHOSEN)[:ROWS].cpu()

    assert torch.equal(choose(weights), expected[:ROWS])
    # After an overflow, attention must still be given tokens of the row's own context.
    lost = choose(weights * torch.tensor([torch.nan, torch.inf]).repeat(heads // 2))
    assert (lost >= 0).all() and (lost <= where.positions[:ROWS, None]).all()


def check_attention(kernels, there, cached, dtype, tolerance):
    where = step()
    chosen = where.positions[:, None].repeat(1, CHOSEN)
    for row, position in zip(chosen, where.positions, strict=True):
        some = torch.randperm(position + 1)[:CHOSEN].sort().values
        row[: len(some)] = some
    pool = cache(32, cached, where, lambda row: chosen[row].unique(), torch.randn)
    queries = torch.randn(ROWS + PADDING, 4, 32).to(dtype)
    expected = reference.attend_chosen(queries.float(), pages_of(pool), where, 0.2, chosen)
    arguments = there(queries), pages_of(there(pool)), there(where), 0.2, there(chosen)
    mixed = kernels.attend_chosen(*arguments)[:ROWS].cpu().float()
    assert mixed.isfinite().all()
    close(mixed, expected[:ROWS], tolerance)


@pytest.mark.parametrize(
    ("cached", "heads", "dim"), [(torch.float32, 16, 16), (FP8, 16, 16), (torch.bfloat16, 64, 128)]
)
def test_the_best_tokens_are_chosen_and_of_equal_ones_the_earlier(cached, heads, dim):
    check_choices(cpu, lambda value: value, cached, torch.float32, heads, dim)


@pytest.mark.parametrize(("cached", "rows_at_once"), [(torch.float32, 3), (FP8, 64)])
def test_attention_reads_only_the_chosen_tokens(cached, rows_at_once, monkeypatch):
    workspace_bytes = rows_at_once * CHOSEN * 32 * cached.itemsize
    monkeypatch.setattr(sparse_attention, "_WORKSPACE_BYTES", workspace_bytes)
    check_attention(cpu, lambda value: value, cached, torch.float32, 2e-5)


def test_a_long_chunk_in_large_blocks_chooses_as_the_reference_does():
    rows = 2 * indexer._ROWS_AT_ONCE + 1
    keys = small_integers(3, 1, 2 * indexer._TOKENS_AT_ONCE + 8, 16)
    where = spans([range(100, 100 + rows)], [[2, 0, 1]])
    arguments = small_integers(rows, 16, 16), small_integers(rows, 16), Pages(keys.mT, keys), where
    assert torch.equal(cpu.choose_tokens(*arguments, 40), reference.choose_tokens(*arguments, 40))
