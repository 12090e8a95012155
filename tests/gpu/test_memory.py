"""How a GPU's memory is divided, where it comes from, and when it is given back."""

import logging
import threading

import pytest
import torch
from cuda.bindings import driver as cu

from disagg.cluster.actor import probe_gpus
from tests.checkpoints import prompt, tiny
from tests.gpu.hardware import needs_gpu, needs_no_gpu
from tests.gpu.simulated import GRANULE
from tests.rig import DEFAULTS, Rig, load
from workers.devices import gpu
from workers.kernels import cuda
from workers.protocol import Role
from workers.runner import warmup
from workers.settings import SetupError, WorkerSettings

pytestmark = pytest.mark.server

MIB = 1 << 20


def settings(**changes):
    return WorkerSettings(**DEFAULTS | {"device": "cuda", "graphs": None} | changes)


def held(machine, **changes):
    """What the driver has given to a loaded worker, by kind. It must all go back."""
    ranks = load(tiny("llama"), settings(**changes))
    taken = {kind: size for (kind, _), size in machine.driver.taken.items()}
    for rank in ranks:
        rank.close()
    assert not machine.driver.taken
    return taken


def refusal(machine, **changes):
    with pytest.raises(SetupError) as raised:
        load(tiny("llama"), settings(**changes))
    assert "\n" not in str(raised.value) and not machine.driver.taken
    return str(raised.value)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@needs_no_gpu
@pytest.mark.parametrize(("fraction", "step_mib"), [(0.5, 0), (0.25, 0), (0.5, 40)])
def test_the_arena_is_a_fraction_of_what_the_largest_step_leaves(fraction, step_mib, quick):
    quick.free_bytes, quick.step_bytes = (512 + 64) * MIB, step_mib * MIB
    taken = held(quick, cache_tokens=None, max_batch_size=512, gpu_memory_fraction=fraction)
    assert taken["plain"] == pytest.approx((64 - step_mib) * MIB * fraction, rel=0.01)


@needs_no_gpu
def test_workers_that_share_a_gpu_take_no_more_than_it_has(machine):
    halves = 2 * gpu.Gpu(0.5, try_fabric=False).free_bytes()
    assert machine.total_bytes / 2 < halves < machine.total_bytes
    machine.free_bytes = 100 * MIB
    assert gpu.Gpu(0.5, try_fabric=False).free_bytes() == 100 * MIB
    machine.free_bytes = machine.total_bytes // 2
    reason, share = probe_gpus()
    assert not reason and 2 * gpu.Gpu(share / 2, False).free_bytes() < machine.free_bytes


@needs_no_gpu
def test_a_missing_or_old_gpu_is_refused_in_one_line(machine):
    gpu.cuda.get_device_capability = lambda place: (7, 5)
    assert "compute capability 7.5" in refusal(machine) and "7.5" in probe_gpus()[0]
    gpu.cuda.is_available = lambda: False
    assert refusal(machine).endswith("Use --device cpu.")


@needs_no_gpu
def test_what_does_not_fit_is_refused_in_one_line(quick, monkeypatch):
    quick.free_bytes = 300 * MIB
    assert refusal(quick).startswith("too little GPU memory")
    quick.free_bytes, quick.step_bytes = 530 * MIB, 10 * MIB
    # As in TensorRT-LLM, the memory fraction holds where it is less than max_tokens.
    assert 4 * MIB < held(quick, cache_tokens=10**9)["plain"] < 8 * MIB

    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    quick.free_bytes = quick.total_bytes
    monkeypatch.setattr(cuda, "attend", exhausted)
    assert "Lower max_num_tokens" in refusal(quick)


@needs_no_gpu
@pytest.mark.parametrize("asked", [True, "auto", False])
def test_fabric_memory_is_taken_in_whole_granules_and_only_when_asked_for(asked, quick, caplog):
    from disagg.config import merge  # A GPU's tests import this file without pydantic.
    from disagg.flags import Flags

    quick.driver.fabric = True
    config = merge.load(Flags("model", config={"kv_cache_config": {"use_fabric_memory": asked}}))
    taken = held(quick, fabric_memory=config.workers[Role.GENERATION].fabric_memory)
    assert not warnings(caplog) and ("plain" in taken) == (asked is not True)
    if asked is True:
        assert taken["mapping"] == GRANULE
        kind = quick.driver.created[-1].requestedHandleTypes
        assert kind == cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC


@needs_no_gpu
@pytest.mark.parametrize(
    ("asked", "handles", "reasons"),
    [(True, False, ["no fabric handles"]), (True, True, ["imex"]), (False, True, [])],
)
def test_without_a_fabric_a_worker_warns_once_if_it_was_asked_for(
    asked, handles, reasons, quick, caplog
):
    quick.driver.fabric, quick.driver.imex_channel = handles, False
    assert held(quick, fabric_memory=asked, tensor_parallel=2).keys() == {"plain", "pinned"}
    for reason, warning in zip(reasons, warnings(caplog), strict=True):
        assert reason in warning and reason in gpu.fabric_obstacle()


@needs_gpu
def test_a_pair_that_asks_for_fabric_memory_answers_with_or_without_it(caplog):
    with Rig(tiny("llama"), device="cuda", fabric_memory=True) as rig:
        rig.check(rig.answer(prompt(50)))
    assert len(warnings(caplog)) == (2 if gpu.fabric_obstacle() else 0)


@needs_no_gpu
@pytest.mark.parametrize("fabric", [False, True])
def test_pools_are_freed_only_after_the_work_on_them_has_ended(fabric, quick):
    quick.driver.fabric = fabric
    (rank,) = load(tiny("llama"), settings(fabric_memory=fabric))
    (stream,), before, seen = quick.streams, dict(quick.driver.taken), []
    # A forward with no sampling after it, so that no report waits for the device.
    forward, _ = next(warmup.first_steps(rank.layout, settings()))
    stream.ready.clear()
    stream.append(lambda: seen.append(dict(quick.driver.taken)))
    rank.submit(forward)
    # The device goes on only once the thread that closes is waiting for it.
    closer = threading.current_thread()
    stream.on_flush = lambda: threading.current_thread() is closer and stream.ready.set()
    try:
        rank.close()
    finally:
        stream.ready.set()
    assert before and seen == [before] and not quick.driver.taken
