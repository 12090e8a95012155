"""Draft lengths that follow no measured time, and so reach every kind of step with drafts."""

import numpy as np

from workers.spec_decode.draft_lengths import DraftPlan


def random_plan(chance, table, rows, spare_tokens):
    """Stands in for `DraftLengths.plan`."""
    most = min(spare_tokens // len(rows), 4) * (chance.random() < 0.8)
    room = np.clip((table.max_length - table.length)[rows] - 1, 0, most)
    lengths = np.array([chance.randint(each > 0, each) for each in room.tolist()])
    # In half of the plans only some streams draft, and the others run ahead of them.
    keeps_overlap = len(rows) > 1 and chance.random() < 0.5
    if keeps_overlap:
        lengths[chance.sample(range(len(rows)), len(rows) // 2)] = 0
    return DraftPlan(lengths, keeps_overlap) if lengths.any() else None
