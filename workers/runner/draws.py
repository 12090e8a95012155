"""Lists a step's draws, in compiled loops over the whole batch.

A *draw* is one token to sample. A sampled span has one after its last own token, and one more after
each token of its draft. A span that forks is sampled several times.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.host_jit import compiled
from workers.steps import Ints


class SamplerRows(NamedTuple):
    """What the sampler knows of each row of the persistent batch."""

    prompt_tokens: Ints
    known_tokens: Ints  # that its penalties and masks have seen
    banned_until: NDArray[np.int32]  # its `min_tokens`, or 0 once it has so many
    is_penalized: NDArray[np.bool_]
    is_masked: NDArray[np.bool_]
    is_faulty: NDArray[np.bool_]


@compiled
def hidden_rows(counts: Ints, drafted: Ints, spans: Ints) -> Ints:
    """For each draw: the token of the step whose hidden state it is drawn from."""
    ends = counts.cumsum()
    rows = np.empty(len(spans) + drafted[spans].sum(), np.int64)
    draw = 0
    for span in spans:
        for row in range(ends[span] - 1 - drafted[span], ends[span]):
            rows[draw] = row
            draw += 1
    return rows


@compiled
def list_draws(
    rows: Ints, starts: Ints, counts: Ints, drafted: Ints, spans: Ints, samples: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Each draw's row, sample and number of tokens before it. Then each sample's first draw."""
    total = len(spans) + drafted[spans].sum()
    draw_rows = np.empty(total, np.int64)
    draw_samples = np.empty(total, np.int64)
    lengths = np.empty(total, np.int64)
    firsts = np.empty(len(spans), np.int64)
    draw = 0
    for index, span in enumerate(spans):
        firsts[index] = draw
        stop = starts[span] + counts[span]
        for length in range(stop - drafted[span], stop + 1):
            draw_rows[draw] = rows[span]
            draw_samples[draw] = samples[index]
            lengths[draw] = length
            draw += 1
    return draw_rows, draw_samples, lengths, firsts


@compiled
def count_last_tokens(
    known: SamplerRows, rows: Ints, lengths: Ints, firsts: Ints, last_tokens: Ints, vocabulary: int
) -> tuple[Ints, Ints]:
    """Do the work of the usual samples, which is at most to count one new token for a penalty.

    Returns the places in `Samplers.counts` to raise, and the indices of all the other samples.
    """
    counted = np.empty(len(firsts), np.int64)
    unusual = np.empty(len(firsts), np.int64)
    counted_size = 0
    unusual_size = 0
    for index, first in enumerate(firsts):
        row = rows[first]
        length = lengths[first]
        next_first = firsts[index + 1] if index + 1 < len(firsts) else len(rows)
        has_draft = next_first > first + 1
        has_gained_one = length == known.known_tokens[row] + 1
        lifts_ban = 0 < known.banned_until[row] <= length - known.prompt_tokens[row]
        counts_otherwise = known.is_penalized[row] and (has_draft or not has_gained_one)
        if known.is_masked[row] or known.is_faulty[row] or lifts_ban or counts_otherwise:
            unusual[unusual_size] = index
            unusual_size += 1
        elif known.is_penalized[row]:
            known.known_tokens[row] = length
            counted[counted_size] = row * vocabulary + last_tokens[index]
            counted_size += 1
    return counted[:counted_size], unusual[:unusual_size]
