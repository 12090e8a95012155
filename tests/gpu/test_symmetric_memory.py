"""The choice between NCCL and torch's symmetric memory. Ranks are threads.

torch's kernels need GPUs, so stand-ins run under their real names and signatures.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem
from torch._C import _distributed_c10d as c10d

from disagg.cluster.actor import RankLocation, show_gpus
from tests.gpu.hardware import needs_no_gpu
from workers.kernels.cuda import choices
from workers.parallel.collectives import Collectives
from workers.parallel.state import ParallelState
from workers.settings import SetupError, WorkerSettings

pytestmark = needs_no_gpu

SMALL, LARGE, HUGE = 64, 1 << 16, (1 << 21) + 8


class Symmetric:
    """One-shot is the quickest way for a small tensor, and two-shot for any other."""

    def __init__(self):
        self.spoil = lambda way, rank, total: total
        self._thread = threading.local()
        self._buffers = {}
        self._barrier = threading.Barrier(2, timeout=60)

    def rendezvous(self, buffer, name):
        group = c10d._resolve_process_group(name)
        self._buffers[group.rank()] = buffer
        if group.get_group_store().add("arrived", 1) == group.size():
            group.get_group_store().set("all", "")
        group.get_group_store().wait(["all"])

    def one_shot(self, shared, own, operation, name, out):
        return self._reduce("one-shot", shared.copy_(own), name, out)

    def two_shot(self, shared, operation, name, out):
        return self._reduce("two-shot", shared, name, out)

    def way_of(self, work):
        self._thread.way = "NCCL"
        work()
        return self._thread.way

    def time_s(self, work):
        """Rank 1 starts early and waits, and alone it would always choose NCCL."""
        way = self.way_of(work)
        if way != "NCCL" and self._thread.rank == 1:
            return 9.0
        is_small = work.args[0].numel() < LARGE
        return {"one-shot": 1.0 if is_small else 4.0, "two-shot": 2.0, "NCCL": 3.0}[way]

    def _reduce(self, way, shared, name, out):
        self._thread.way = way
        self._thread.rank = rank = c10d._resolve_process_group(name).rank()
        assert shared.data_ptr() == self._buffers[rank].data_ptr() and shared.shape == out.shape
        self._barrier.wait()
        total = self._buffers[0][: len(shared)] + self._buffers[1][: len(shared)]
        self._barrier.wait()
        return out.copy_(self.spoil(way, rank, total))


@pytest.fixture
def symmetric(machine, monkeypatch):
    stand_in = Symmetric()
    monkeypatch.setenv("DISAGG_CUDA_KERNELS", "symm_mem")
    monkeypatch.setattr(symm_mem, "empty", torch.empty)
    monkeypatch.setattr(symm_mem, "rendezvous", stand_in.rendezvous)
    monkeypatch.setattr(choices, "time_s", stand_in.time_s)
    monkeypatch.setattr(choices, "gpu_name", lambda: "a GPU")
    c10d._set_thread_isolation_mode(True)  # Each thread has its own names for groups.
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce_copy_out", stand_in.one_shot, "CPU")
        library.impl("two_shot_all_reduce_out", stand_in.two_shot, "CPU")
        yield stand_in
    c10d._set_thread_isolation_mode(False)


def ways_used(symmetric, tensors, hosts=("127.0.0.1", "127.0.0.1"), **settings):
    """By which way two ranks add up tensors of these sizes and dtypes, checking each sum."""
    store = torch.distributed.HashStore()

    def rank(number):
        worker = WorkerSettings(device="cuda", tensor_parallel=2, **settings)
        ranks = Collectives(ParallelState(number, worker, 2), store, hosts[number])
        ranks.use_nccl(torch.device("cpu"))
        ways = []
        for size, dtype in tensors:
            values = (torch.arange(size) % 50).view(2, -1)
            part = (values * (number + 1)).to(dtype)
            ways.append(symmetric.way_of(lambda part=part: ranks.all_reduce(part)))
            assert part.equal((3 * values).to(dtype))
        return ways

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert first == second
    return first


def test_all_ranks_take_the_quickest_way_for_each_size_and_nccl_for_the_rest(symmetric):
    tensors = [(size, torch.bfloat16) for size in (SMALL, LARGE, HUGE, SMALL + 2)]
    ways = ways_used(symmetric, [*tensors, (SMALL, torch.float32)])
    assert ways == ["one-shot", "two-shot", "NCCL", "NCCL", "NCCL"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda rank, total: total.roll(1), "its result is wrong by"),
        (lambda rank, total: total * (1 + rank / 128), "its result differs from rank to rank"),
    ],
    ids=["wrong", "unequal"],
)
def test_no_rank_takes_a_way_that_is_wrong_on_any(spoil, reason, symmetric, caplog):
    caplog.set_level("INFO")
    symmetric.spoil = lambda way, rank, total: spoil(rank, total) if way == "one-shot" else total
    assert ways_used(symmetric, [(SMALL, torch.bfloat16)]) == ["two-shot"]
    assert f"not one-shot: {reason}" in caplog.text


def test_symmetric_memory_is_not_tried_unless_it_is_asked_for(symmetric, monkeypatch):
    monkeypatch.delenv("DISAGG_CUDA_KERNELS")
    assert ways_used(symmetric, [(SMALL, torch.bfloat16)]) == ["NCCL"]


@pytest.mark.parametrize(
    "case", [{"batch_invariant": True}, {"hosts": ("127.0.0.1", "127.0.0.2")}], ids=str
)
def test_nccl_stays_under_batch_invariant_and_between_machines(case, symmetric, caplog):
    assert ways_used(symmetric, [(SMALL, torch.bfloat16)], **case) == ["NCCL"]
    assert caplog.text.count("All-reduces use NCCL") == 1


def test_a_worker_does_not_start_if_torch_refuses(symmetric, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("CUDA driver error: invalid device ordinal\nand a long trace")

    monkeypatch.setattr(symm_mem, "empty", refuse)
    with pytest.raises(SetupError, match=r"device ordinal\)\. Unset DISAGG_CUDA_KERNELS"):
        ways_used(symmetric, [])


@pytest.mark.parametrize(("pin", "visible"), [("", "GPU-b"), ("symm_mem", "GPU-b,GPU-a,GPU-c")])
def test_a_rank_sees_its_own_gpu_first_and_no_other_workers(pin, visible, monkeypatch):
    every = "GPU-a,GPU-b,GPU-c,GPU-d"
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": every, "DISAGG_CUDA_KERNELS": pin})
    places = [("here", "GPU-a"), ("here", "GPU-b"), ("there", "GPU-z"), ("here", "GPU-c")]
    ranks = [RankLocation(node, None, (gpu,)) for node, gpu in places]
    show_gpus(ranks[1], ranks)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
