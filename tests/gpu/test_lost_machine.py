"""A context worker whose node is lost in mid-write may only be frozen, and wake later."""

import contextlib

import pytest
from msgspec.structs import replace

from tests.checkpoints import prompt, tiny
from tests.gpu.hardware import needs_no_gpu
from tests.rig import MACHINE, Rig
from transceiver.messages import Written
from workers.kv.inbound import UnsafeCacheError

pytestmark = [pytest.mark.server, needs_no_gpu]


@contextlib.contextmanager
def pair(device, **generation):
    """Its context worker never reports a write, so the rig cannot drain."""
    rig = Rig(tiny("llama"), generation=generation, device=device, graphs=None)
    try:
        yield rig
    finally:
        for ranks in rig.ranks.values():
            ranks[0].close()


def begin_transfer(rig):
    rig.hold = lambda role, event: isinstance(event, Written)
    ask = rig.ask(prompt(30))
    rig.run(lambda: rig.held)
    return ask


def lose_context_worker(rig, machine, may_wake):
    worker = rig.dispatcher.registry.workers["context"]
    worker.info = replace(worker.info, machines=frozenset([machine]))
    rig.hold = lambda role, event: role == "context"
    rig.send(rig.health.confirm_exit(worker, may_wake))


@pytest.mark.parametrize(
    ("device", "fabric_memory", "where"),
    [("cuda", True, "elsewhere"), ("cuda", False, MACHINE), ("cpu", False, MACHINE)],
    ids=["fabric memory", "CUDA IPC", "a copy between processes"],
)
def test_a_worker_stops_before_it_reuses_blocks_that_a_lost_sender_can_still_write(
    device, fabric_memory, where, quick
):
    quick.driver.fabric = True
    with pair(device, fabric_memory=fabric_memory) as rig:
        begin_transfer(rig)
        lose_context_worker(rig, where, may_wake=True)
        with pytest.raises(UnsafeCacheError):
            rig.finish()
        assert rig.status("generation").transfers_in_flight == 1


@pytest.mark.parametrize(
    ("fabric_memory", "where", "may_wake", "in_mid_write"),
    [(False, "elsewhere", True, True), (True, MACHINE, False, True), (True, MACHINE, True, False)],
    ids=["TCP or RDMA", "it was seen to exit", "it had no grant"],
)
def test_a_worker_goes_on_if_a_lost_sender_cannot_write_to_it(
    fabric_memory, where, may_wake, in_mid_write
):
    with pair("cpu", fabric_memory=fabric_memory) as rig:
        asks = [begin_transfer(rig)] if in_mid_write else []
        lose_context_worker(rig, where, may_wake)
        asks.append(rig.answer(prompt(20, 1)))
        rig.run(lambda: not rig.status("generation").transfers_in_flight)
        for ask in asks:
            rig.check(ask)
