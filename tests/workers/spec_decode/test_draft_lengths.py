"""The choice of draft lengths, against a clock that is only arithmetic."""

import random

import numpy as np
import pytest

from tests.workers.spec_decode.rows import append, seat
from workers.scheduler.cost import CostModel
from workers.scheduler.rows import RowTable
from workers.settings import DecodingType, Speculation, WorkerSettings
from workers.spec_decode.draft_lengths import DraftLengths
from workers.spec_decode.model_proposer import ModelProposer
from workers.steps import Forward

STEPS = 600


def speed_up(streams, right, token_cost, pass_cost, fixed_cost=0):
    """A step takes 1, and so much more for each token and for each pass of the draft model.

    Every true token is 0, so a drafted 1 is wrong.
    """
    chance = random.Random(0)
    costs = CostModel(None)
    costs.observe(Forward.of([0], [0], [256], [0] * 256), 1 + 256 * token_cost)
    table = RowTable(streams, longest_catch_up=1)
    sequences = [seat(table, [0]) for _ in range(streams)]
    rows = table.running_rows
    proposer = ModelProposer(table)
    settings = WorkerSettings(speculation=Speculation(DecodingType.DRAFT_TARGET, 6))
    lengths = DraftLengths(settings, table, proposer, costs, replays=False)
    total = 0
    for _ in range(STEPS):
        plan = lengths.plan(rows, 200)
        planned = plan.lengths if plan else np.zeros(streams, int)
        lookahead = np.maximum(planned, lengths.is_probing).tolist()
        drafts = proposer.propose(rows, planned)
        for sequence, draft, count in zip(sequences, drafts, lookahead, strict=True):
            accepted = [*draft, 1].index(1)
            append(table, sequence, [0] * (accepted + 1))
            lengths.earn(accepted / streams)
            proposer.offer(sequence.row, [int(chance.random() > right) for _ in range(count)])
        tokens = streams + sum(map(len, drafts))
        drafts = {span: draft for span, draft in enumerate(drafts) if draft}
        step = Forward.of(rows.tolist(), [0] * streams, [], [0] * tokens, drafts=drafts)
        took = 1 + tokens * token_cost + max(0, max(lookahead) - 1) * pass_cost
        took += fixed_cost * bool(drafts)
        total += took
        if not lengths.observe(step, max(lookahead), took):
            costs.observe(step, took)
    gained = sum(each.generated for each in sequences) / streams
    return gained / total * (1 + streams * token_cost)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [1, 8, 64])
@pytest.mark.parametrize("right", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(("token_cost", "pass_cost"), [(0.004, 0.05), (0.15, 0.1), (0.05, 0.9)])
def test_lengths_never_lose_and_come_near_the_best_fixed_one(streams, right, token_cost, pass_cost):
    def fixed(length):
        took = 1 + streams * (1 + length) * token_cost + max(0, length - 1) * pass_cost
        slowdown = took / (1 + streams * token_cost)
        return sum(right**n for n in range(length + 1)) / slowdown * (slowdown <= 2)

    best = max(map(fixed, range(7)))
    assert speed_up(streams, right, token_cost, pass_cost) > max(0.97, 0.85 * best)


@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize("fixed_cost", [0.6, 3])
def test_a_cost_that_no_model_foresees_loses_little(streams, fixed_cost):
    assert speed_up(streams, 0.3, 0.004, 0.05, fixed_cost) > 0.97
