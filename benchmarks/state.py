"""The host tier, a Mamba hybrid against transformers, and rebalancing."""

import asyncio
import statistics
import tempfile
import time

import torch
import transformers

import disagg
from benchmarks.serving import MODEL, ROUNDS
from disagg.bench.endpoint import Endpoint
from disagg.bench.stream import Stream, throughput
from tests.checkpoints import randomized, save_tokenizer

VOCABULARY = 32_000
HYBRID = transformers.NemotronHConfig(
    vocab_size=VOCABULARY,
    hidden_size=1024,
    intermediate_size=3584,
    hybrid_override_pattern="M-M-M*-M-M-M*-M-",
    num_attention_heads=8,
    num_key_value_heads=2,
    mamba_num_heads=32,
    n_groups=4,
)
WINDOWED = transformers.Gemma3TextConfig(
    vocab_size=VOCABULARY,
    hidden_size=256,
    intermediate_size=1024,
    num_hidden_layers=6,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=64,
    sliding_window=128,
    max_position_embeddings=2048,
)


def save(config: transformers.PretrainedConfig, folder: str) -> transformers.PreTrainedModel:
    model = randomized(config).eval()
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)
    return model


async def batch(server: Endpoint, count: int, length: int, tokens: int) -> list[Stream]:
    return await asyncio.gather(
        *(server.stream(server.prompt(length), tokens) for _ in range(count))
    )


async def host_tier() -> None:
    config = {"kv_cache_config": {"max_tokens": 2304, "host_cache_size": 512 << 20}}
    with disagg.serve(MODEL, port=0, config=config) as running:
        server = Endpoint.find(running.url)
        # Each prompt pushes the one before it out of the pools.
        prompts = [server.prompt(2048) for _ in range(ROUNDS + 1)]
        cold, warm = [
            statistics.median([(await server.stream(p, 2)).ttft_s for p in prompts])
            for _ in range(2)
        ]
    print(f"2,048 tokens: cold {cold * 1e3:.0f} ms, from the host tier {warm * 1e3:.0f} ms")


@torch.no_grad()
def transformers_times(model: transformers.PreTrainedModel) -> tuple[float, float]:
    start = time.perf_counter()
    model(torch.randint(3, VOCABULARY, (1, 512)), logits_to_keep=1)
    prefill_s = time.perf_counter() - start
    prompts, took_s = torch.randint(3, VOCABULARY, (8, 32)), {}
    for tokens in (1, 17):
        start = time.perf_counter()
        model.generate(prompts, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        took_s[tokens] = time.perf_counter() - start
    return prefill_s, (took_s[17] - took_s[1]) / 16


async def hybrid(folder: str) -> None:
    print(f"hybrid of {save(HYBRID, folder).num_parameters() / 1e6:.0f}M parameters")
    load = transformers.AutoModelForCausalLM.from_pretrained
    peers = [load(folder, dtype=dtype) for dtype in ("bfloat16", "float32")]
    # One worker, so that it has the same cores as transformers.
    with disagg.serve(folder, port=0, context=0) as running:
        server = Endpoint.find(running.url)
        await batch(server, 8, 512, 2)
        for _ in range(ROUNDS):
            prefill = (await server.stream(server.prompt(512), 1)).ttft_s
            streams = await batch(server, 8, 32, 48)
            step = statistics.mean(streams[-1].itls_s[:32])
            their_prefill, their_step = map(min, *map(transformers_times, peers))
            print(
                f"  512-token prefill {prefill * 1e3:.0f} ms "
                f"against {their_prefill * 1e3:.0f}, "
                f"batch-8 step {step * 1e3:.0f} ms against {their_step * 1e3:.0f}"
            )


async def rebalancing(folder: str) -> None:
    save(WINDOWED, folder)
    for enabled in (False, True):
        config = {"kv_cache_config": {"max_tokens": 4096, "enable_kv_pool_rebalance": enabled}}
        with disagg.serve(folder, port=0, config=config) as running:
            server = Endpoint.find(running.url)
            for length in (32, 1024):
                streams = await batch(server, 24, length, 256)
                # From its second token on, a stream is decoding.
                spans = [(s.arrivals_s[1], s.arrivals_s[-1]) for s in streams]
                most = max(sum(a <= at < b for a, b in spans) for at, _ in spans)
                print(
                    f"rebalancing {enabled}, prompts of {length}: "
                    f"{most} at once, {throughput(streams):.0f} tokens/s"
                )


async def main() -> None:
    await host_tier()
    for measure in (hybrid, rebalancing):
        with tempfile.TemporaryDirectory() as folder:
            await measure(folder)


if __name__ == "__main__":
    asyncio.run(main())
