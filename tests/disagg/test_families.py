"""Each family, and each pair of layouts, through real actors."""

import pytest

from tests.checkpoints import prompt, tiny
from tests.local import local

pytestmark = pytest.mark.server


def layout(tp=1, pp=1, dp=False):
    return {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "enable_attention_dp": dp}


@pytest.mark.parametrize(
    ("family", "context", "generation", "mode"),
    [
        pytest.param("qwen2", layout(pp=2), layout(tp=2), "async", id="qwen2-pp2-tp2"),
        pytest.param("qwen3", layout(tp=2), layout(pp=2), "sync", id="qwen3-tp2-pp2"),
        pytest.param("nemotron_h", layout(), layout(tp=4), "async", id="nemotron_h-tp1-tp4"),
        pytest.param("gemma3_text", layout(tp=4), layout(), "sync", id="gemma3-tp4-tp1"),
        pytest.param("mistral", layout(tp=2, pp=2), layout(), "async", id="mistral-tp2pp2-tp1"),
        pytest.param("qwen3_moe", layout(tp=2), layout(tp=2, dp=True), "async", id="moe-tp2-dp2"),
    ],
)
def test_a_tiny_checkpoint_has_parity(family, context, generation, mode):
    config = {"kv_cache_config": {"tokens_per_block": 8}, "max_num_tokens": 32}
    config |= {"context_servers": context, "generation_servers": generation}
    with local(tiny(family), config=config, transfer=mode, split="always") as server:
        server.check(prompt(70))
        server.check(prompt(70) + prompt(9))
        server.drains()
        assert server.total("bytes_received") > 0 == server.total("transfers_failed")
        assert len({pid for worker in server.workers().values() for pid in worker["pids"]}) >= 4
