from hashlib import blake2b

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from workers.runner.noise_keys import SEED_BYTES, noise_keys, seed_text

SEEDS = st.none() | st.integers(-(2**63), 2**64 - 1)  # None is a greedy row.


@given(st.lists(st.tuples(SEEDS, st.integers(0, 10**4), st.integers(0, 2**31))))
@example([(seed if seed % 7 else None, seed % 11, 10 ** (seed % 6)) for seed in range(300)])
def test_a_key_is_the_digest_that_seeded_answers_were_released_with(draws):
    texts = np.zeros((len(draws), SEED_BYTES), np.uint8)
    expected = []
    for row, (seed, sample, position) in enumerate(draws):
        if seed is None:
            expected.append(bytes(8))
        else:
            texts[row] = seed_text(seed)
            expected.append(blake2b(b"%d %d %d" % (seed, sample, position), digest_size=8).digest())
    samples = np.array([sample for _, sample, _ in draws], np.int64)
    positions = np.array([position for _, _, position in draws], np.int64)
    keys = noise_keys(texts, np.arange(len(draws)), samples, positions)
    assert keys.tobytes() == b"".join(expected)
