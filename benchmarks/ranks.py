"""What a tensor-parallel rank holds of the weights, and how long it takes to plan a transfer."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

from tests.checkpoints import randomized, save_tokenizer, tiny
from tests.live import live
from transceiver.layout import Group, Layout, Part, Shard
from transceiver.plan import plan

TOKENS, BLOCK_TOKENS = 32_768, 32
WRITE_BYTES = 64 << 20  # The sender cuts a transfer into such writes, and each is planned alone.
# Layers, then tensor and pipeline sizes for context and generation. Both have 8 KV heads of 128.
PAIRS = {
    "Llama 8B, TP1 to TP4": (32, (1, 1), (4, 1)),
    "Llama 8B, TP4 to TP1": (32, (4, 1), (1, 1)),
    "Llama 8B, PP2 to TP2": (32, (1, 2), (2, 1)),
    "Llama 70B, TP2 PP2 to TP4": (80, (2, 2), (4, 1)),
    "Llama 70B, TP4 to TP8": (80, (4, 1), (8, 1)),
}
# SmolLM2's nine heads do not divide by two.
DENSE = transformers.LlamaConfig(
    vocab_size=32_000,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=12,
    num_attention_heads=16,
    num_key_value_heads=4,
)


def layouts(layers: int, tensor: int, pipeline: int) -> list[Layout]:
    parts = tuple(Part(name, 8, BLOCK_TOKENS * 128 * 2) for name in ("keys", "values"))
    groups, stage = (Group(tuple(range(layers)), parts),), layers // pipeline
    return [
        Layout(groups, BLOCK_TOKENS, Shard(first, first + stage, index, tensor))
        for first in range(0, layers, stage)
        for index in range(tensor)
    ]


def planning_s(source: Layout, targets: list[Layout]) -> float:
    """One rank's work for a whole transfer. Ranks plan at the same time."""
    blocks, step = TOKENS // BLOCK_TOKENS, WRITE_BYTES // source.groups[0].page_bytes
    ours, theirs = (random.sample(range(1, 4 * blocks), blocks) for _ in range(2))
    start = time.perf_counter()
    for at in range(0, blocks, step):
        for target in targets:
            plan(source, target, 0, ours[at : at + step], theirs[at : at + step])
    return time.perf_counter() - start


def resident_bytes(folder: Path) -> list[int]:
    """Of a whole worker, and of each rank of a worker of two, once they have answered."""
    config = {"max_seq_len": 64, "kv_cache_config": {"max_tokens": 64}}
    config["generation_servers"] = {"tensor_parallel_size": 2}
    with live(folder, config=config, dtype="bfloat16", split="always") as server:
        server.complete([5] * 16, max_tokens=4)
        workers = server.workers()
        pids = workers["context-0"]["pids"] + workers["generation-0"]["pids"]
        return [psutil.Process(pid).memory_info().rss for pid in pids]


def main() -> None:
    for name, (layers, context, generation) in PAIRS.items():
        sources = layouts(layers, *context)
        rounds = [
            max(planning_s(source, layouts(layers, *generation)) for source in sources)
            for _ in range(21)
        ]
        first_ms, median_ms = 1e3 * rounds[0], 1e3 * statistics.median(rounds)
        print(f"plan {TOKENS} tokens, {name}, ms: {median_ms:.2f} (the first time {first_ms:.2f})")
    with tempfile.TemporaryDirectory() as folder:
        model = randomized(DENSE).to(torch.bfloat16)
        model.save_pretrained(folder)
        save_tokenizer(folder)
        weight_bytes = sum(weight.nbytes for weight in model.parameters())
        # A model of almost no weight shows what the rest of each process takes.
        sizes = zip(resident_bytes(Path(folder)), resident_bytes(tiny("llama")), strict=True)
        shares = [f"{(full - empty) / weight_bytes:.0%}" for full, empty in sizes]
    print(f"resident share of {weight_bytes >> 20} MiB of weights, TP1: {shares[0]}")
    print(f"resident share of {weight_bytes >> 20} MiB of weights, TP2: {', '.join(shares[1:])}")


if __name__ == "__main__":
    main()
