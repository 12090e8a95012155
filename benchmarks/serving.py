"""SmolLM2 with default settings: memory and three workloads, against transformers."""

import asyncio
import statistics
import time

import psutil
import torch
import transformers

import disagg
from disagg import client, download
from disagg.bench import workloads
from disagg.bench.endpoint import Endpoint
from disagg.bench.stream import throughput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def generate_rate(model: transformers.PreTrainedModel) -> float:
    """Tokens a second after the first, on all cores."""
    prompt, took_s = torch.randint(3, 40_000, (1, 512)), {}
    for tokens in (1, 64):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        took_s[tokens] = time.perf_counter() - start
    return 63 / (took_s[64] - took_s[1])


def memory_gib(pid: int) -> float:
    """Memory that the server's processes hold, with pages that they share counted once."""
    router = psutil.Process(pid)
    return sum(p.memory_full_info().pss for p in [router, *router.children(recursive=True)]) / 2**30


async def main() -> None:
    folder = download.find(MODEL)
    with disagg.serve(MODEL, port=0) as running:
        server = Endpoint.find(running.url)
        await server.stream(server.prompt(32), 8)
        print(f"memory at start, GiB: {memory_gib(running.pid):.2f}")
        load = transformers.AutoModelForCausalLM.from_pretrained
        peers = {dtype: load(folder, dtype=dtype) for dtype in ("bfloat16", "float32")}
        rounds = []
        for _ in range(ROUNDS):
            (single,) = await workloads.single(server)
            eight = await workloads.batch(server)
            mixed = await workloads.mixed(server)
            assert not any(stream.error for stream in [single, *eight, *mixed])
            itls = [itl for stream in mixed for itl in stream.itls_s]
            ours = 63 / sum(single.itls_s)
            theirs = max(map(generate_rate, peers.values()))
            rounds.append(
                {
                    "single: TTFT, ms": 1e3 * single.ttft_s,
                    "single: decoding, tokens/s": ours,
                    "transformers.generate, best dtype, tokens/s": theirs,
                    "single: ratio to transformers": ours / theirs,
                    "batch: tokens/s": throughput(eight),
                    "mixed: tokens/s": throughput(mixed),
                    "mixed: median ITL, ms": 1e3 * statistics.median(itls),
                    "mixed: longest ITL, ms": 1e3 * max(itls),
                    "mixed: longest over median": max(itls) / statistics.median(itls),
                }
            )
        for name in rounds[0]:
            print(f"{name}: {', '.join(f'{each[name]:.1f}' for each in rounds)}")
        with client.connect(running.url, None) as http:
            workers = http.get("/cluster_info").json()["workers"]
        for _ in range(max(worker["blocks_total"] for worker in workers) // 16 + 1):
            await server.stream(server.prompt(512), 2)
        print(f"memory with both caches full, GiB: {memory_gib(running.pid):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
