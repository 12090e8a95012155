import inspect
import logging
import textwrap
from collections import Counter

import pytest

from tests.simulator import worker
from tests.simulator.scenario import FAULTS
from tests.simulator.world import simulate
from transceiver.receiver import Receiver
from workers.cache.pool import Pool
from workers.cache.store import Store
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.waiting import WaitingQueue

WRONG, STUCK = "a wrong answer", "it never ended"

# Each is what it does to clients, and edits to the real source: (owner, function, old, new).
FAULTS_PUT_BACK = {
    "an idle context worker does not reap": (
        STUCK,
        (Engine, "_settle_transfers", ".poll(now)", ".poll(now) if self._in_flight else []"),
    ),
    "a block is freed under a queued step": (
        WRONG,
        (Scheduler, "next_step", "self._cache.hold(lease)", "pass"),
        (Scheduler, "settle", "self._cache.release(chunk.lease)", "pass"),
    ),
    "granted blocks are freed on a timer": (
        WRONG,
        (Receiver, "tick", "return unstopped", "return [t for t in unstopped if free(self, t)]"),
    ),
    "a sender that is out of reach for good is kept": (
        STUCK,
        (Receiver, "unreached", "return sorted", "return [] and sorted"),
    ),
    "a failed reservation keeps a part": (
        STUCK,
        (Store, "acquire", "    return None", "    return keep_a_page(self, spare)"),
    ),
    "split requests run ahead of an earlier local one": (
        "a request starves",
        (WaitingQueue, "next_to_receive", "order = sequence.request.order",
         "order, ahead = -1, [s for s in ahead if s.lease]"),
    ),
    "ranks agree on a quota in bytes": (
        "a page outside the arena",
        (worker, "agree", "budget.accept(least)", "budget.accept(budget.propose())"),
    ),
    "a rebalance moves a held block": (
        WRONG,
        (Pool, "hold", "self.idle_extents.pop(self.extent(page), None)", "pass"),
        (Pool, "remove_extent", "if key := self._forget(page)", "if page in self.holders: pass\n"
         "        elif key := self._forget(page)"),
    ),
}  # fmt: skip


def free(receiver, transfer):
    receiver._end(transfer, inspect.getmodule(Receiver).Verdict.CLEARED)


def keep_a_page(store, spare):
    for pool, pages in zip(store.pools, spare, strict=True):
        if pages > 0:
            pool.take()


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def test_every_answer_is_right_and_everything_drains():
    seen = sum(map(simulate, range(500)), Counter())
    happenings = ["writes", "failed transfers", "preemptions", "moved streams", "role changes"]
    assert all(seen[each] >= 10 for each in [*happenings, *set(FAULTS) - {"add"}]), seen


def test_a_seed_replays():
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


@pytest.mark.parametrize("fault", FAULTS_PUT_BACK)
def test_it_catches(fault, monkeypatch):
    symptom, *edits = FAULTS_PUT_BACK[fault]
    for owner, name, old, new in edits:
        function = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(old) == 1
        names = function.__globals__ | {"free": free, "keep_a_page": keep_a_page}
        exec(source.replace(old, new), names)
        monkeypatch.setattr(owner, name, names[name])

    def shows(seed):
        try:
            simulate(seed)
        except Exception as error:
            assert f"--first {seed} " in error.__notes__[0]
            return symptom in str(error)

    assert any(map(shows, range(1500)))
