"""`backend: UCX`, with the extra and without it."""

import sys

import psutil
import pytest

from tests.checkpoints import prompt, tiny
from tests.local import local
from tests.rig import Rig

pytestmark = pytest.mark.server


def test_a_pair_on_ucxx_gives_the_answer_of_transformers():
    config = {"cache_transceiver_config": {"backend": "UCX"}}
    with local(tiny("nemotron_h"), dtype="float32", config=config) as server:
        server.check(prompt(100))
        server.drains()
        assert server.total("bytes_received") > 0
        for worker in server.workers().values():
            mapped = " ".join(m.path for m in psutil.Process(*worker["pids"]).memory_maps())
            assert "libucxx" in mapped and "libnixl" not in mapped


def test_without_the_extra_a_worker_says_so_once_and_uses_nixl(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    with Rig(tiny("llama"), {"transfer_backend": "ucx", "tensor_parallel": 2}) as rig:
        rig.check(rig.answer(prompt(20)))
        assert rig.status("generation").bytes_received > 0
    assert sum("`ucx` extra" in message for message in caplog.messages) == 1
