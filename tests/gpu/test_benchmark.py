"""What `make bench-gpu` counts and drives, at a size that needs no GPU."""

import subprocess
import sys

import pytest
import transformers

from benchmarks.gpu import cases, drivers, models
from benchmarks.gpu.__main__ import print_rows
from tests.gpu.hardware import needs_no_gpu
from workers.models.catalog import identify


def test_the_floors_count_llama_8b():
    config = models.LLAMA_8B
    # The published count, less the embedding and the norms.
    read = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    assert models.step_bytes(config, 0) == 2 * read
    assert models.step_bytes(config, 1) - 2 * read == 128 << 10
    assert models.prefill_flops(config, 4096) == pytest.approx(61.6e12, rel=0.001)


def test_a_step_is_timed_only_while_all_streams_decode():
    early, late = [0, 5, 10, 11, 12, 13, 14], [10, 11, 12, 13, 14, 14.1, 14.2]
    assert cases.steady_step_s([early, late], 7) == 1
    assert cases.steady_step_s([[0, 2, 4]], 5) == 1  # two tokens in each arrival


def test_the_floor_counts_the_experts_that_a_token_uses():
    # Qwen3-30B-A3B's published 3.3 billion active parameters include both tables.
    tables = 2 * 151_936 * 2048
    assert 4 * models.layer_parameters(models.QWEN_EXPERTS) + tables == pytest.approx(3.3e9, 0.02)


def test_a_case_that_fails_costs_no_other_its_rows(tmp_path, capsys):
    def broken(bench):
        raise RuntimeError("a kernel crashed")

    def sound(bench):
        yield cases.Figure("a step", "1 ms", 0.9, "the floor", 0.85)

    bench = cases.Bench(tmp_path, 1e9, 1e9)
    assert print_rows(bench, [broken, sound])
    assert capsys.readouterr().out.splitlines() == [
        "| broken | failed: RuntimeError | | |",
        "| a step | 1 ms | 90% of the floor | 85% |",
    ]
    assert not print_rows(bench, [sound])


@pytest.mark.server
def test_its_checkpoints_load_and_give_figures(tmp_path, quick, replays, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"vocab_size": 300, "num_hidden_layers": 1, "max_position_embeddings": 64}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    dense = transformers.LlamaConfig(**sizes)
    sparse = transformers.Qwen3MoeConfig(**sizes, **experts, num_key_value_heads=1)
    monkeypatch.setitem(drivers._SETTINGS, "max_batch_size", 2)
    monkeypatch.setitem(drivers._SETTINGS, "max_num_tokens", 32)
    load = cases.Load(
        4, 40, prefill_tokens=16, streams=2, prompt_tokens=4, answer_tokens=9, rounds=1
    )
    bench = cases.Bench(tmp_path, 1e9, 1e9, load, dense, sparse)
    figures = [*cases.bfloat16(bench), *cases.int4(bench), *cases.experts(bench)]
    assert identify(bench.checkpoint(dense)).dtype == "bfloat16"
    assert set(replays) == {1, 2} and len({figure.name for figure in figures}) == 10
    assert figures[0].speed == models.step_bytes(dense, 8) / 1e9 / bench.usual.lone_step_s


@pytest.mark.slow
@needs_no_gpu
def test_the_gpu_checks_need_none_of_the_serving_stack():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "pydantic", "starlette", "uvicorn"]))
import benchmarks.gpu.__main__, tests.gpu
for module in pkgutil.iter_modules(tests.gpu.__path__, "tests.gpu."):
    importlib.import_module(module.name)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
