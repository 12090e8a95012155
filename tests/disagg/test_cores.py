from hypothesis import given
from hypothesis import strategies as st

from disagg.cores import deal


@given(st.integers(1, 12), st.lists(st.booleans(), min_size=1, max_size=8))
def test_busy_ranks_get_every_core_and_share_none_unless_they_must(count, are_busy):
    cores, pids = list(range(count)), list(range(len(are_busy)))
    busy = [pid for pid in pids if are_busy[pid]]
    hands = deal(cores, pids, busy)
    assert all(hands[pid] for pid in pids)
    dealt = [core for pid in busy or pids for core in hands[pid]]
    assert set(dealt) == set(cores)
    assert len(dealt) == max(count, len(busy or pids))
