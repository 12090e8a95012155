import ctypes
import mmap

import pytest

from tests.checkpoints import prompt, tiny
from tests.rig import Rig
from tests.simulator import model
from transceiver.layout import Group, Layout, Part, Shard
from workers.kv import prefault
from workers.kv.manager import KVCacheManager
from workers.kv.prefault import Prefault, Prefaulter
from workers.kv.sizing import size_pools
from workers.protocol import Ping, Post
from workers.settings import WorkerSettings

pytestmark = pytest.mark.server

AHEAD_BYTES = 1 << 18


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(prefault, "_AHEAD_BYTES", AHEAD_BYTES)
    with Rig(tiny("llama"), aggregated=True, cache_tokens=1 << 14) as rig:
        yield rig


def ping(rig, is_server_idle=True):
    peer = rig.engines["generation"].info.peer
    pings = len(rig.seen("generation", Ping))
    rig.send([Post(peer, Ping("router", "", is_server_idle=is_server_idle))])
    rig.run(lambda: len(rig.seen("generation", Ping)) > pings)
    rig.ranks["generation"][0].executor.step_thread.submit(int).result()


def backed_bytes(rig):
    arena = rig.ranks["generation"][0].executor._arena
    pages = ctypes.create_string_buffer(-(-arena.size // mmap.PAGESIZE))
    ctypes.CDLL(None).mincore(ctypes.c_void_p(arena.address), ctypes.c_size_t(arena.size), pages)
    return mmap.PAGESIZE * sum(byte & 1 for byte in pages.raw)


def test_an_idle_server_backs_the_blocks_of_the_next_prompt_and_changes_none(rig):
    rig.drain()
    for seed in (0, 1, 0):
        ping(rig)
        backed = backed_bytes(rig)
        ask = rig.answer(prompt(100, seed))
        rig.drain()
        rig.check(ask)
        assert backed_bytes(rig) == backed
    assert ask.tokens()[0].cached_tokens


def test_it_is_done_once_for_each_idle_spell(rig):
    rig.drain()
    ping(rig, is_server_idle=False)
    assert not rig.seen("generation", Prefault)
    ping(rig)
    ping(rig)
    assert len(rig.seen("generation", Prefault)) == 1


def test_it_is_not_done_to_a_cache_that_may_have_been_given_back(rig):
    rig.answer(prompt(20))
    rig.drain()
    rig.engines["generation"].forget_cached()
    ping(rig)
    assert not rig.seen("generation", Prefault)


def test_a_pool_that_the_first_stage_has_no_layer_of_is_not_backed_whole():
    """The engine has the first stage's layout, in which that pool's pages have no bytes."""
    settings = WorkerSettings(tokens_per_block=16, pipeline_parallel=2)
    parts = (Part("keys", 1, 1 << 20),)
    groups = Group((0,), parts, window=32), Group((1,), parts)
    layout = Layout(groups, 16, Shard(end_layer=1))
    sizes = size_pools(layout, settings, quota_tokens=1 << 14, longest=4096)
    cache = KVCacheManager(layout, sizes, settings, model.fingerprint(layout))
    commands = Prefaulter(layout, cache.stores, settings).commands()
    assert [len(each.pages) for each in commands] == [32, 32]
