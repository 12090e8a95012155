"""What `make bench-gpu` counts and drives, at a size that needs no GPU."""

import subprocess
import sys

import pytest
import transformers

from benchmarks import gpu as benchmark
from tests.gpu.hardware import needs_no_gpu
from tests.rig import Rig


def test_the_floors_count_llama_8b():
    config = benchmark.LLAMA_8B
    # The published count, less the embedding and the norms.
    read = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    assert benchmark.step_bytes(config, 0) == 2 * read
    assert benchmark.step_bytes(config, 1) - 2 * read == 128 << 10
    assert benchmark.prefill_flops(config, 4096) == pytest.approx(61.6e12, rel=0.001)


def test_work_on_two_streams_counts_once_as_busy():
    assert benchmark.busy_share([(18, 20), (10, 14), (11, 12), (13, 15)]) == 0.7


def test_its_checkpoint_loads_and_its_steady_steps_are_graphs(tmp_path, quick, replays):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    benchmark.save(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes), tmp_path)
    with Rig(tmp_path, aggregated=True, device="cuda", max_batch_size=1) as rig:
        benchmark.prefill_s(rig, 20)
        assert rig.status("generation").tokens_computed == 20 * benchmark.ROUNDS and not replays
        benchmark.start_decoding(rig, 10, 6)()
        assert len(replays) >= 6


@needs_no_gpu
def test_the_gpu_checks_need_none_of_the_serving_stack():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "pydantic", "fastapi", "uvicorn"]))
import benchmarks.gpu, tests.gpu
for module in pkgutil.iter_modules(tests.gpu.__path__, "tests.gpu."):
    importlib.import_module(module.name)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
