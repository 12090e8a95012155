"""The KV store as a user meets it: its keys, its route, its metrics and its events."""

import json

import msgspec
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from disagg import launch
from disagg.config.merge import load
from disagg.flags import Flags
from tests.checkpoints import prompt, tiny
from tests.live import until
from tests.local import local
from workers.settings import SetupError


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("tier") or sample.labels.get("source")): sample.value
        for family in families
        for sample in family.samples
    }


def cached(server, tokens, **body):
    reply = server.complete(tokens, max_tokens=40, ignore_eos=True, **body)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply


def replayed(endpoint):
    """Every event so far, as vLLM's subscribers ask for them."""
    events = []
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.rcvtimeo = 60_000
        client.connect(endpoint)
        client.send_multipart([b"", bytes(8)])
        while (frames := client.recv_multipart())[-1]:
            assert frames[1] == b"kv"
            _, batch, _ = msgspec.msgpack.decode(frames[-1])
            events += batch
    return events


@pytest.mark.server
def test_hits_are_shown_by_tier_and_published_and_a_reset_forgets_them(tmp_path):
    replay = f"ipc://{tmp_path}/replay"
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/events"}
    events |= {"replay_endpoint": replay, "topic": "kv", "max_queue_size": 5}
    config = {"kv_cache_config": {"disk_cache_path": str(tmp_path / "store")}}
    first = prompt(70)
    with local(tiny("llama"), config=config, kv_events_config=json.dumps(events)) as server:
        _, reply = cached(server, first)
        chat = [*first, *reply["choices"][0]["token_ids"], 5]
        assert cached(server, chat)[0] == 96
        timing = server.http.get("/perf_metrics").json()["requests"][-1]
        assert timing["cached_tokens_by_tier"] == {"device": 64, "host": 0, "peer": 32, "disk": 0}
        series = metrics(server)
        assert series["disagg_cached_tokens_by_tier_total", "peer"] == 32
        assert series["vllm:prompt_tokens_cached_by_source_total", "p2p"] == 32
        assert series["vllm:prefix_cache_hits_total", None] == 64
        assert series["vllm:external_prefix_cache_hits_total", None] == 32
        assert series["vllm:external_prefix_cache_queries_total", None] == 70 + 111 - 64

        def tokens_in(medium):
            stored = [each for each in replayed(replay) if each.get("medium") == medium]
            return [token for each in stored for token in each["token_ids"]]

        until(lambda: tokens_in("STORAGE")[:64] == first[:64])
        assert tokens_in("GPU")[:96] == chat[:96]
        assert cached(server, first, cache_salt="another")[0] == 0

        assert server.post("/reset_prefix_cache") == {"success": True}
        assert not list(tmp_path.glob("store/disagg-kv-v1/*/*/*"))
        assert {"type": "AllBlocksCleared"} in replayed(replay)
        assert cached(server, chat)[0] == 0


def test_a_path_that_cannot_be_a_folder_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    keys = {"kv_cache_config": {"disk_cache_path": str(tmp_path / "file")}}
    with pytest.raises(SetupError, match=r"disk_cache_path cannot be .*file: Not a directory"):
        launch.check_disk_cache(load(Flags("any", config=keys)))


def test_a_size_that_was_meant_in_gib_is_refused_before_it_can_empty_the_folder(tmp_path):
    keys = {"kv_cache_config": {"disk_cache_path": str(tmp_path), "disk_cache_size": 100}}
    with pytest.raises(SetupError, match=r"disk_cache_size.*it is in bytes"):
        load(Flags("any", config=keys))
