"""The planner's estimated costs, against other engines' kernel times on H100s.

The times are from NVIDIA's AIConfigurator 0.12.0 (Apache-2.0). Each is the median of its sums for
TensorRT-LLM, vLLM and SGLang, as `benchmarks/costs.py` finds them. No constant was fitted to these.
"""

import pytest
import transformers

from disagg.plan.estimated import SERVING_FACTOR, Estimated
from tests.workers.test_published import configure
from transceiver.layout import Shard
from workers.models.catalog import identify
from workers.settings import WorkerSettings

# Rows, tokens, context and pairs
STEPS = {
    "a prefill of 512": (1, 512, 0, 512**2 / 2),
    "a prefill of 8,192": (1, 8192, 0, 8192**2 / 2),
    "8 streams at 1,024": (8, 8, 8 * 1024, 0),
    "64 streams at 4,096": (64, 64, 64 * 4096, 0),
}


def sizes(hidden, layers, heads):
    return {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}


def llama_70b(folder):
    own = {"vocab_size": 128_256, "intermediate_size": 28_672, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes(8192, 80, 64), **own, dtype="bfloat16").save_pretrained(folder)


def qwen3_235b_fp8(folder):
    configure(folder, "qwen3-30b-a3b-fp8", **sizes(4096, 94, 64), moe_intermediate_size=1536)


def mixtral_8x22b(folder):
    configure(folder, "mixtral-8x7b", **sizes(6144, 56, 48), intermediate_size=16_384)


def qwen35_27b(folder):
    configure(folder, "qwen3.5-27b")


@pytest.mark.parametrize(
    ("save", "tensor", "times_ms", "error"),
    [
        (llama_70b, 2, (60.8, 969.8, 28.4, 43.2), 0.1),
        (llama_70b, 4, (37.5, 574.1, 15.9, 25.0), 0.1),
        (llama_70b, 8, (28.9, 344.3, 10.2, 15.4), 0.1),
        (qwen35_27b, 1, (43.4, 630.5, 20.8, 33.3), 0.15),
        (qwen35_27b, 2, (27.4, 391.1, 11.9, 18.6), 0.15),
        (qwen3_235b_fp8, 4, (48.4, 358.6, 17.0, 31.1), 0.2),
        (qwen3_235b_fp8, 8, (37.4, 277.3, 12.8, 22.2), 0.2),
        (mixtral_8x22b, 4, (76.2, 745.3, 27.6, 37.4), 0.2),
        (mixtral_8x22b, 8, (57.2, 659.7, 16.6, 30.0), 0.2),
    ],
)
def test_estimated_steps_are_near_measured_kernel_times(tmp_path, save, tensor, times_ms, error):
    save(tmp_path)
    model = identify(tmp_path)
    settings = WorkerSettings(device="cuda", tensor_parallel=tensor, fp8_cache=bool(model.scheme))
    layout = model.layout(1 if settings.fp8_cache else 2, settings.tokens_per_block, Shard())
    costs = Estimated(model, "h100", 8).costs(settings, layout)
    ours_ms = {name: 1e3 * costs.step_s(*work, 1) / SERVING_FACTOR for name, work in STEPS.items()}
    assert ours_ms == pytest.approx(dict(zip(STEPS, times_ms, strict=True)), rel=error)


def test_sparse_attention_pays_for_a_long_context_only_in_its_indexers(tmp_path):
    def further_tokens_s(name, tensor, is_dp):
        """What 32 streams' step takes more at 64,000 tokens than at 4,000."""
        model = identify(configure(tmp_path, name))
        settings = WorkerSettings(device="cuda", tensor_parallel=tensor, attention_dp=is_dp)
        costs = Estimated(model, "h200", 8).costs(settings, model.layout(2, 32, Shard()))
        long_s, short_s = (costs.step_s(32, 32, 32 * tokens, 0, 1) for tokens in (64_000, 4000))
        return long_s - short_s

    sparse_s = further_tokens_s("deepseek-v3.2", 8, False)
    # With 16 heads on a rank, both only wait for memory.
    assert sparse_s / further_tokens_s("deepseek-v3.1", 8, False) == pytest.approx(128 / 576)
    assert further_tokens_s("deepseek-v3.2", 4, False) == pytest.approx(sparse_s)
    assert further_tokens_s("deepseek-v3.2", 8, True) == pytest.approx(sparse_s / 8)
    assert further_tokens_s("glm-5.2-fp8", 8, False) == pytest.approx(sparse_s * 21 / 61)
