"""Each of a step's threads keeps to one of the rank's cores, even as those change."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg.cluster import machine
from workers.devices.cpu import Cpu

ALL_CORES = sorted(os.sched_getaffinity(0))
CORES = ALL_CORES[:2]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")]


@pytest.fixture
def begin_step():
    """It returns the affinities of the threads that have appeared since the test began."""
    others = set(os.listdir("/proc/self/task"))
    device = Cpu(threads=2)

    def begin_step():
        steps.submit(device.prepare_step).result()
        ours = set(os.listdir("/proc/self/task")) - others
        return sorted(sorted(os.sched_getaffinity(int(thread))) for thread in ours)

    machine.pin(os.getpid(), CORES)
    with ThreadPoolExecutor(1, initializer=device.start_stream) as steps:
        yield begin_step
    machine.pin(os.getpid(), ALL_CORES)


def test_they_follow_the_ranks_cores(begin_step):
    apart = [[core] for core in CORES]
    assert begin_step() == apart
    for core in CORES:
        machine.pin(os.getpid(), [core])
        assert begin_step() == [[core], [core]]
        machine.pin(os.getpid(), CORES)
        assert begin_step() == apart


def test_they_part_again_after_a_change_that_was_undone_between_steps(begin_step):
    apart = begin_step()
    machine.pin(os.getpid(), CORES[:1])
    machine.pin(os.getpid(), CORES)
    assert begin_step() == apart


def test_a_thread_that_loads_weights_is_not_pinned():
    """The threads that it starts would all have its one core."""
    Cpu(threads=len(ALL_CORES)).prepare_step()
    assert sorted(os.sched_getaffinity(0)) == ALL_CORES
