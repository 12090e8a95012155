"""Kills a worker every 30 s under load, while a fifth of the clients leave, and checks it all.

Two of the four workers are never killed, so that a leak in a worker has time to show.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

from tests.checkpoints import assert_matches, prompt
from tests.live import Live, live, roomy, samples, until

KILL_EVERY_S, CLIENTS, LEAVING = 30, 4, 0.2
MORTAL, SPARED = ("context-1", "generation-1"), ("context-0", "generation-0")
MOST_GROWTH_MIB = 32
# The questions outgrow the cache several times over, so that blocks keep moving.
QUESTIONS = 48
CONFIG = {"kv_cache_config": {"tokens_per_block": 8, "max_tokens": 3072}, "max_num_tokens": 32}
LIST = {"type": "array", "items": {"enum": ["a", "bc", 7, None]}, "minItems": 100}
KINDS = [
    {},
    {"temperature": 1, "top_p": 0.9, "n": 3},
    {"temperature": 1, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"temperature": 1, "response_format": {"type": "json_schema", "json_schema": {"schema": LIST}}},
]

Question = tuple[dict[str, Any], dict[int, list[int]]]  # a request, and each sample's tokens


def question(server: Live, number: int, rng: random.Random) -> Question:
    """Its answer comes from the undisturbed server, and its logprobs are transformers'."""
    tokens = prompt(rng.choice([0, 64])) + prompt(rng.randint(1, 400), number)
    body = {"prompt": tokens, "max_tokens": rng.randint(1, 200), "seed": number}
    body |= KINDS[number % len(KINDS)]
    body["ignore_eos"] = "response_format" not in body
    reply = server.complete(**body, logprobs=0)
    for choice in reply["choices"]:
        reported, greedy = choice["logprobs"]["token_logprobs"], "temperature" not in body
        assert_matches(server.model, tokens, choice["token_ids"], reported, greedy)
    return body, samples([reply])


def ask(server: Live, question: Question, rng: random.Random) -> str:
    body, expected = question
    leaves = rng.random() < LEAVING
    try:
        with contextlib.closing(server.stream(**body)) as stream:
            if leaves and rng.random() < 0.5:
                # It has the headers, and goes while the prompt is queued, prefilled or sent.
                with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
                    time.sleep(rng.uniform(0, 0.03))
                return "left"
            most = rng.randint(1, body["max_tokens"]) if leaves else None
            chunks = list(itertools.islice(stream, most))
    except (httpx.HTTPError, AssertionError) as error:
        return f"failed: {error!r}"
    if chunks and "error" in chunks[-1]:
        return f"failed: {chunks[-1]['error']['message']}"
    got = samples(chunks)
    if leaves:
        return "left" if all(expected[i][: len(t)] == t for i, t in got.items()) else "wrong"
    return "right" if got == expected else "wrong"


def client(server: Live, questions: list[Question], done: threading.Event, seed: float) -> Counter:
    rng, outcomes = random.Random(seed), Counter[str]()
    while not done.wait(rng.uniform(0, 1.5)):
        outcomes[ask(server, rng.choice(questions), rng)] += 1
    return outcomes


def memory_mib(server: Live) -> dict[str, float]:
    workers, router = server.workers(), psutil.Process(server.pid)
    parts = {name: [psutil.Process(workers[name]["pids"][0])] for name in SPARED}
    parts |= {"router": [router], "ray": router.children()}
    return {name: sum(p.memory_info().rss for p in each) / 2**20 for name, each in parts.items()}


def kill(server: Live, name: str) -> None:
    """Wait until it has work, or the kill would prove little."""

    def busy() -> dict[str, Any] | None:
        worker = server.workers()[name]
        return worker if worker["running"] or worker["transfers_in_flight"] else None

    os.kill(until(busy, timeout_s=300)["pids"][0], signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="at least 2")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if not flags.minutes >= 2:
        parser.error("--minutes must be at least 2")
    rng, done, memory = random.Random(flags.seed), threading.Event(), []
    options = {"config": CONFIG, "context": 2, "generation": 2, "split": "always"}
    with live(roomy("nemotron_h"), **options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        questions = [question(server, number, rng) for number in range(QUESTIONS)]
        runs = [pool.submit(client, server, questions, done, rng.random()) for _ in range(CLIENTS)]
        start = time.monotonic()
        try:
            for at_s in range(KILL_EVERY_S, int(60 * flags.minutes) + 1, KILL_EVERY_S):
                time.sleep(max(0, start + at_s - time.monotonic()))
                memory.append(memory_mib(server))
                kill(server, victim := rng.choice(MORTAL))
                sizes = ", ".join(f"{name} {size:.0f}" for name, size in memory[-1].items())
                print(f"{at_s} s: killed {victim}. MiB: {sizes}", flush=True)
        finally:
            done.set()
        outcomes = sum((run.result() for run in runs), Counter())
        print(f"requests: {dict(outcomes)}")
        until(server.is_whole, timeout_s=300)
        server.drains()
        print("nothing is held")
    # The first quarter is left out: caches are still filling.
    quarter = len(memory) // 4
    early, late = memory[quarter : 2 * quarter], memory[-quarter:]
    growth = {
        name: statistics.mean(m[name] for m in late) - statistics.mean(m[name] for m in early)
        for name in memory[0]
    }
    print(f"growth, MiB: {', '.join(f'{name} {size:+.1f}' for name, size in growth.items())}")
    if outcomes.keys() - {"right", "left"} or max(growth.values()) > MOST_GROWTH_MIB:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
