"""SmolLM2 against itself: ways to split, the exposed part of a transfer, and ways to pair."""

import argparse
import asyncio
import contextlib
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass

import disagg
from benchmarks.serving import MODEL
from disagg.bench import stages
from disagg.bench.endpoint import Endpoint

TOPOLOGIES = {
    "auto": {},
    "always": {"split": "always"},
    "aggregated": {"context": 0, "generation": 2},
}
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PREFIXES, VISITS = 12, 4


@dataclass(frozen=True)
class Comparison:
    model: str
    config: dict[str, float]
    benches: list[str]  # the flags of each run of `disagg bench`


# Long prompts come first, since they also touch every page of the caches.
COMPARISONS = {
    "135M": Comparison(
        MODEL,
        {},
        [
            "--input-tokens 1024 --output-tokens 32 --requests 8 --concurrency 4",
            "--input-tokens 32 --output-tokens 256 --requests 16 --concurrency 16",
            "--workloads single,batch,mixed",
        ],
    ),
    "1.7B": Comparison(
        LARGE_MODEL,
        {},
        [
            "--input-tokens 128 --output-tokens 8 --requests 4 --concurrency 4",
            "--input-tokens 16 --output-tokens 32 --requests 16 --concurrency 16",
            "--input-tokens 128 --output-tokens 24 --requests 1",
        ],
    ),
    "goals": Comparison(
        MODEL,
        {"ttft_goal_ms": 4000, "itl_goal_ms": 50},
        ["--workloads mixed --first-token-s 4 --gap-ms 100"],
    ),
}


def topologies(comparison: Comparison, flags: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        urls = []
        for name, options in TOPOLOGIES.items():
            server = disagg.serve(comparison.model, port=0, config=comparison.config, **options)
            urls.append(f"{name}={stack.enter_context(server).url}")
        for each in [flags] if flags else map(str.split, comparison.benches):
            subprocess.run([sys.executable, "-m", "disagg", "bench", *urls, *each], check=True)


async def transfer() -> None:
    with disagg.serve(MODEL, port=0, split="always") as running:
        server = Endpoint.find(running.url)
        streams = [await server.stream(server.prompt(1024), 8) for _ in range(16)]
        records = [record for _, record in stages.fetch(server, streams[1:])]
    prefill_s, transfer_s = (
        statistics.median(record.spent_s(stage) for record in records)
        for stage in ("prefill", "transfer")
    )
    print(
        f"1,024 tokens: a prefill of {1e3 * prefill_s:.0f} ms, and then {1e3 * transfer_s:.1f} ms "
        f"of transfer, or {transfer_s / prefill_s:.2%}"
    )


async def pairing() -> None:
    """Each prefix of 1,024 tokens comes a few times, in a random order, with 32 new tokens."""
    order = random.Random(0).sample(list(range(PREFIXES)) * VISITS, PREFIXES * VISITS)
    with contextlib.ExitStack() as stack:
        servers = {}
        for kind in ("kv_cache_aware", "round_robin"):
            # Each worker could hold every prefix, so round robin loses nothing to eviction.
            config = {"router": {"type": kind}, "kv_cache_config": {"max_tokens": 16_384}}
            running = disagg.serve(MODEL, port=0, context=2, generation=2, config=config)
            servers[kind] = Endpoint.find(stack.enter_context(running).url)
        prompt = servers["round_robin"].prompt
        prefixes = [prompt(1024) for _ in range(PREFIXES)]
        waits_s: dict[str, list[float]] = {kind: [] for kind in servers}
        for number in order:
            for kind, server in servers.items():
                stream = await server.stream(prefixes[number] + prompt(32), 8)
                waits_s[kind].append(stream.ttft_s)
    for kind, all_s in waits_s.items():
        again_s = [each for turn, each in enumerate(all_s) if order[turn] in order[:turn]]
        print(
            f"{kind}: mean TTFT {1e3 * statistics.fmean(again_s):.0f} ms when a prefix "
            f"comes again, and {1e3 * statistics.fmean(all_s):.0f} ms over all requests"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to disagg bench.")
    parser.add_argument("--only", choices=[*COMPARISONS, "transfer", "pairing"])
    options, flags = parser.parse_known_args()
    if options.only in (None, "transfer"):
        asyncio.run(transfer())
    if options.only in (None, "pairing"):
        asyncio.run(pairing())
    for name, comparison in COMPARISONS.items():
        if options.only in (None, name):
            topologies(comparison, flags)


if __name__ == "__main__":
    main()
