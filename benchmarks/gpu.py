"""One worker on a GPU, with random weights in Llama-3-8B's shape, against that GPU's own limits.

It writes 16 GB to a temporary folder, and exits with 1 if it misses a target.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from tests.rig import Ask, Rig
from workers.devices import gpu

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
DTYPE = torch.bfloat16
PREFILL_TOKENS, CONTEXT_TOKENS, STEPS, ROUNDS = 4096, 512, 200, 5
_SETTLING_STEPS = 4


def save(config: transformers.LlamaConfig, folder: Path) -> None:
    """A file for each weight, so that only one is ever in memory."""
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    for name, weight in weights.items():
        values = torch.ones(weight.shape, dtype=DTYPE, device=gpu.TORCH_DEVICE)
        if weight.dim() > 1:
            values.normal_(0, weight.shape[1] ** -0.5)
        save_file({name: values.cpu()}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def layer_parameters(config: transformers.LlamaConfig) -> int:
    """In the matrices of all the layers."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    rows = heads * config.head_dim + 3 * config.intermediate_size
    return config.num_hidden_layers * rows * config.hidden_size


def step_bytes(config: transformers.LlamaConfig, context: int) -> int:
    """What a decode step must read: the layers, the head, and the context's keys and values."""
    state = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context
    head = config.vocab_size * config.hidden_size
    return (layer_parameters(config) + head + state) * DTYPE.itemsize


def prefill_flops(config: transformers.LlamaConfig, tokens: int) -> int:
    """Attention counts only what the causal mask leaves."""
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 2 * layer_parameters(config) * tokens + 2 * width * tokens**2


def busy_share(intervals: Iterable[tuple[float, float]]) -> float:
    """How much of the time from the first start to the last end is in some interval."""
    ordered = sorted(intervals)
    busy, reached = 0.0, ordered[0][0]
    for start, end in ordered:
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy / (reached - ordered[0][0])


def prefill_s(rig: Rig, tokens: int) -> float:
    """From the request to its first token."""
    took_s = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        _ask(rig, tokens, 1)
        rig.finish()
        took_s.append(time.perf_counter() - start)
    return statistics.median(took_s)


def start_decoding(rig: Rig, context: int, steps: int) -> Callable[[], float]:
    """Returns a function that follows `steps` steady steps, and gives the time of one."""
    ask = _ask(rig, context, steps + 2 * _SETTLING_STEPS)
    rig.run(lambda: len(ask.outputs[0]) >= _SETTLING_STEPS)

    def follow() -> float:
        start = time.perf_counter()
        rig.run(lambda: len(ask.outputs[0]) >= _SETTLING_STEPS + steps)
        return (time.perf_counter() - start) / steps

    return follow


def _ask(rig: Rig, tokens: int, max_tokens: int) -> Ask:
    return rig.ask(random.choices(range(256), k=tokens), max_tokens, logprobs=None)


def _device_s(work: Callable[[], object], repeats: int = 50) -> float:
    work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _limits() -> tuple[float, float]:
    """Bytes and floating-point operations a second. Bytes are the faster of reading and copying."""
    source, target = torch.randn(2, 1 << 28, device=gpu.TORCH_DEVICE)
    pass_s = min(_device_s(source.sum), _device_s(lambda: target.copy_(source)) / 2)
    left, right = torch.randn(2, 8192, 8192, dtype=DTYPE, device=gpu.TORCH_DEVICE)
    return source.nbytes / pass_s, 2 * len(left) ** 3 / _device_s(lambda: left @ right.T)


def _busy(rig: Rig) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        start_decoding(rig, CONTEXT_TOKENS, STEPS)()
        rig.finish()
    on_gpu = [e.time_range for e in trace.events() if e.device_type.name == "CUDA"]
    intervals = sorted((each.start, each.end) for each in on_gpu)
    # The first quarter holds the prompt, and the profiler's own start.
    return busy_share(intervals[len(intervals) // 4 :])


def main() -> int:
    if reason := gpu.obstacle():
        sys.exit(f"this benchmark needs a GPU, but {reason}.")
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    bandwidth, peak = _limits()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e9:.0f} GB/s, {peak / 1e12:.0f} TFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        save(LLAMA_8B, Path(folder))
        torch.cuda.empty_cache()
        sizes = {"max_num_tokens": PREFILL_TOKENS, "cache_tokens": 8192, "tokens_per_block": 32}
        with Rig(Path(folder), aggregated=True, device="cuda", dtype="bfloat16", **sizes) as rig:
            prompt_s = prefill_s(rig, PREFILL_TOKENS)
            step_s = start_decoding(rig, CONTEXT_TOKENS, STEPS)()
            rig.finish()
            busy = _busy(rig)
    floor_s = step_bytes(LLAMA_8B, CONTEXT_TOKENS + STEPS // 2) / bandwidth
    flops = prefill_flops(LLAMA_8B, PREFILL_TOKENS) / prompt_s
    results = [
        (f"batch-1 step in {step_s * 1e3:.2f} ms, of the bandwidth floor", floor_s / step_s, 0.75),
        (f"4,096-token prefill in {prompt_s * 1e3:.0f} ms, of the matrix peak", flops / peak, 0.55),
        ("device busy, of steady decoding", busy, 0.95),
    ]
    for name, share, target in results:
        print(f"{name}: {share:.1%} ({'meets' if share >= target else 'misses'} {target:.0%})")
    return any(share < target for _, share, target in results)


if __name__ == "__main__":
    sys.exit(main())
