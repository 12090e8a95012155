"""What a router makes of the tiers: whom it picks, whom it names as holders, and its KV events."""

import random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from disagg.plan.disk import SimulatedFolder
from router.dispatch.cache_misses import CacheMisses
from router.dispatch.disk_index import DiskIndex
from router.dispatch.dispatcher import Job
from router.observability.kv_events import AllBlocksCleared, BlockStored, KVEvents
from tests.router.test_dispatcher import cluster
from tests.simulator import model
from transceiver.layout import Layout
from workers.kv.keys import Prefix
from workers.protocol import Held, Report, Sampling, Status, disk_name, root_key

LAYOUT = Layout((model.group([0], 8),), 8)
PROMPT = list(range(81))


def two_of_each():
    dispatcher = cluster(2)
    workers = dispatcher.registry.workers
    for worker in workers.values():
        worker.info = replace(worker.info, fingerprint=model.fingerprint(LAYOUT))
        worker.status = Status(blocks_total=100)
    return dispatcher, workers


def prefix(tokens):
    return Prefix(tokens, 8, root_key(model.fingerprint(LAYOUT), b""))


def submitted(dispatcher, tokens=PROMPT):
    (post,) = dispatcher.submit(Job(tokens, Sampling(9), 1, id), [0])
    return post.message


def test_a_prefix_is_pieced_together_from_the_workers_that_answer():
    dispatcher, workers = two_of_each()
    keys = prefix(PROMPT).keys(range(10))
    workers["context-0"].cached = set(keys[:2])
    workers["context-1"].cached = set(keys)
    workers["context-1"].silent = True
    workers["generation-0"].cached = set(keys[:6])
    workers["generation-1"].cached = set(keys[5:9])
    holders = submitted(dispatcher).sharing.holders
    assert [(each.peer.address, each.end) for each in holders] == [
        ("generation-0", 6),
        ("generation-1", 9),
    ]


def test_a_worker_whose_disk_has_the_prefix_is_picked_unless_its_disk_is_too_slow():
    dispatcher, workers = two_of_each()
    lucky = workers["context-1"]
    lucky.disk = DiskIndex()
    for key in prefix(PROMPT).keys(range(8)):
        lucky.disk.note(disk_name(key, 0), True)
    assert CacheMisses(PROMPT, b"").to_compute(lucky) == 17 + 64 // 8
    assert CacheMisses(PROMPT, b"another tenant").to_compute(lucky) == 81
    assert submitted(dispatcher).prefiller == lucky.peer
    lucky.status = Status(prefill_token_s=1e-3, disk_token_s=2e-3)
    assert CacheMisses(PROMPT, b"").to_compute(lucky) == 81


def test_one_worker_of_a_pair_keeps_a_prompt_and_the_roles_share_that_by_their_room():
    dispatcher, workers = two_of_each()
    for name in ("context-0", "context-1"):
        workers[name].status = Status(blocks_total=100, host_blocks=200)
    shared = [submitted(dispatcher, [number] * 20).sharing for number in range(100)]
    assert all(each.is_spare_on_prefiller != each.is_spare_on_decoder for each in shared)
    assert 65 < sum(each.is_spare_on_decoder for each in shared) < 85


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans())))
def test_the_disk_index_is_a_set_whether_it_is_told_of_changes_or_given_a_listing(changes):
    rng = random.Random(0)
    names = [bytes([number % 3]) + rng.randbytes(15) + b"\0" for number in range(31)]
    folder = SimulatedFolder(LAYOUT, 1 << 30)
    told = DiskIndex()
    for number, is_there in changes:
        told.note(names[number], is_there)
        if is_there:
            folder.put(names[number], (1, 0))
        else:
            folder.delete(names[number])
    listed = DiskIndex()
    listed.note_listing(folder.listing())
    for index in (told, listed):
        assert {name for name in names if name in index} == folder.files.keys()
        assert len(index) == len(folder.files)


def test_a_block_is_stored_with_its_first_holder_and_removed_with_its_last():
    _, workers = two_of_each()
    info = workers["context-0"].info
    texts = [prefix(PROMPT).text(place) for place in range(2)]
    events = KVEvents()

    def report(worker, held, **more):
        cached = dict.fromkeys([text.key for text in reversed(texts)], held)
        return events.of_report(Report(worker, None, [], [], cached=cached, **more), info)

    def kinds(some):
        return [(type(each).__name__, each.medium, len(each.block_hashes)) for each in some]

    (stored,) = report("a", Held.ON_DEVICE, block_texts=texts)
    assert stored == BlockStored(stored.block_hashes, None, PROMPT[:16], 8, None, "GPU", None)
    assert report("b", Held.ON_DEVICE, block_texts=texts) == []
    assert kinds(report("a", Held.IN_HOST)) == [("BlockStored", "CPU", 2)]
    assert kinds(events.of_losses({"a"})) == [("BlockRemoved", "GPU", 2)]
    assert kinds(report("a", 0)) == [("BlockRemoved", "CPU", 2)]
    assert report("a", 0, resets={"one": True}) == [AllBlocksCleared()]
    assert report("b", 0, resets={"one": True}) == []
