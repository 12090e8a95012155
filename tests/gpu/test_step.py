"""The counts of `benchmarks.step`. Its times are not tested."""

import pytest

from benchmarks import step
from tests.gpu.hardware import needs_no_gpu
from workers.kernels import cuda

pytestmark = [needs_no_gpu, pytest.mark.server]


def test_a_full_batch_is_sampled_in_a_few_launches_and_sent_in_a_few_bytes():
    with step.worker(256) as busy:
        busy.fill(256)
        assert busy.device.kernels is cuda
        calls = step.sampling_calls(busy)
        assert 0 < calls["launches"] <= 8 and calls["uploads"] == 1
        assert 256 < step.bytes_to_a_rank(busy) <= 16_000


def test_at_a_gpus_speeds_a_long_prompt_takes_few_steps_and_each_replays_a_graph():
    with step.worker(64) as worker:
        assert step.graph_share(worker, 100) == 1
        worker.fill(8)
        assert 4 < step.steps_to_prefill(worker, 4096) <= 44
