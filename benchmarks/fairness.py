"""TTFT under a closed loop of short and long prompts, with more clients than batch slots."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

import disagg

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT, LONG = 20, 600


def client(url: str, seed: int, long_share: float, until_s: float) -> list[float]:
    rng, ttfts_s = random.Random(seed), []
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
        while (sent_s := time.monotonic()) < until_s:
            length = LONG if rng.random() < long_share else SHORT
            body = {"prompt": rng.choices(range(100, 40_000), k=length), "stream": True}
            body |= {"max_tokens": rng.randint(16, 64), "ignore_eos": True}
            with http.stream("POST", "/v1/completions", json=body) as response:
                times_s = [time.monotonic() for _ in response.raise_for_status().iter_bytes()]
            ttfts_s.append(times_s[0] - sent_s)
    return ttfts_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--long-shares", type=float, nargs="+", default=[0.05, 0.2, 0.5])
    options = parser.parse_args()
    with disagg.serve(MODEL, port=0, config={"max_batch_size": 8}) as server:
        for share in options.long_shares:
            until_s, seeds = time.monotonic() + options.seconds, random.sample(range(10**6), 16)
            with ThreadPoolExecutor(16) as pool:
                runs = [pool.submit(client, server.url, seed, share, until_s) for seed in seeds]
            ttfts_s = [each for run in runs for each in run.result()]
            median, p90 = statistics.quantiles(ttfts_s, n=10)[4::4]
            print(
                f"{share:.0%} long, {len(ttfts_s)} requests: TTFT median {median:.1f} s, p90 "
                f"{p90:.1f} s, longest {max(ttfts_s):.1f} s, or {max(ttfts_s) / p90:.2f} times p90"
            )


if __name__ == "__main__":
    main()
