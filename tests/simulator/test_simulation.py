import logging
from collections import Counter

import pytest

from tests.simulator import faults
from tests.simulator.scenario import FAULTS, STORE_FAULTS
from tests.simulator.world import simulate


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.slow
def test_every_answer_is_right_and_everything_drains():
    seen = sum(map(simulate, range(500)), Counter())
    happenings = ["writes", "failed transfers", "preemptions", "moved streams", "role changes"]
    happenings += ["accepted", "rejected", "overlapped drafts", "early writes", "waits for a burst"]
    happenings += ["hits: device", "hits: host", "hits: peer", "hits: disk", "disk errors"]
    happenings += ["holders lost", *STORE_FAULTS]
    happenings += ["images encoded", "images encoded for peers", "paced slices", "encoders lost"]
    happenings += ["adapters evicted", "steps of several adapters", "failed adapters"]
    happenings += ["scalings: load", "scalings: spare", "scalings: limits"]
    assert all(seen[each] >= 10 for each in [*happenings, *set(FAULTS) - {"add"}]), seen


def test_a_seed_replays():
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", faults.PLANTED)
def test_it_catches(fault, monkeypatch):
    symptom, likely, plant = faults.PLANTED[fault]
    plant(faults.wrapper(monkeypatch))

    def shows(seed):
        try:
            simulate(seed)
        except Exception as error:
            assert f"--first {seed} " in error.__notes__[0]
            return symptom in str(error)

    seeds = range(1500)
    assert likely in seeds
    assert any(map(shows, [likely, *seeds]))
