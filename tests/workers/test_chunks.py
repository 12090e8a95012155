"""Spans that are cut at chunks give each row its own chunk's blocks, whatever the step's shape."""

import itertools
import random

import torch

from workers.kernels import Spans
from workers.models.chunks import within_chunks

BLOCK, CHUNK, WIDTH = 2, 6, 20


def test_each_row_sees_its_chunk_up_to_itself():
    for chance in map(random.Random, range(300)):
        longest = chance.choice([1, 2, 3, 20])
        firsts = [chance.randrange(21) for _ in range(chance.randint(1, 4))]
        ranges = [range(first, first + chance.randint(1, longest)) for first in firsts]
        positions = [*itertools.chain(*ranges)]
        starts = [0, *itertools.accumulate(map(len, ranges))]
        spare_spans = chance.randrange(3)
        spare_rows = spare_spans + (longest > 1) * chance.randrange(3)
        count = len(ranges) + spare_spans
        spans = Spans(
            torch.tensor(starts + starts[-1:] * spare_spans, dtype=torch.int32),
            torch.tensor(positions + [0] * spare_rows, dtype=torch.int32),
            torch.arange(count * WIDTH, dtype=torch.int32).view(count, WIDTH),
            torch.zeros(count, dtype=torch.int32),
        )
        pieces = within_chunks(spans, CHUNK, BLOCK)
        assert pieces.is_decoding == spans.is_decoding
        seen = []
        for table, (start, stop) in zip(
            pieces.block_tables, itertools.pairwise(pieces.starts.tolist()), strict=True
        ):
            own = pieces.positions[start:stop].tolist()
            assert all(later == earlier + 1 for earlier, later in itertools.pairwise(own))
            seen += [(at, table[: at // BLOCK + 1].tolist()) for at in own]
        assert seen == [
            (at % CHUNK, table[at // CHUNK * CHUNK // BLOCK : at // BLOCK + 1].tolist())
            for table, span in zip(spans.block_tables, ranges, strict=False)
            for at in span
        ]
