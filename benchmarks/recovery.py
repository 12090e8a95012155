"""How long a kill pauses a stream, against the time to compute its tokens again. With SmolLM2."""

import argparse
import itertools
import os
import random
import signal
import time

from tests.checkpoints import SMOLLM
from tests.live import Live, live, until

BEFORE_KILL = 16
OPTIONS = {"max_tokens": 64, "ignore_eos": True}


def fresh(length: int) -> list[int]:
    return random.choices(range(3, 40_000), k=length)


def recompute_s(server: Live, tokens: int) -> float:
    start = time.perf_counter()
    server.complete(fresh(tokens), max_tokens=1)
    return time.perf_counter() - start


def pause_s(server: Live, prompt_tokens: int) -> float:
    """The longest ITL in a stream whose worker is killed."""
    prompt, arrivals_s, tokens = fresh(prompt_tokens), [], []
    for chunk in server.stream(prompt, **OPTIONS):
        arrivals_s.append(time.perf_counter())
        tokens += chunk["choices"][0]["token_ids"]
        if len(arrivals_s) == BEFORE_KILL:
            (victim,) = (worker for worker in server.workers().values() if worker["running"])
            os.kill(victim["pids"][0], signal.SIGKILL)
    server.replaces(victim)
    assert tokens == server.complete(prompt, **OPTIONS)["choices"][0]["token_ids"]
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[32, 1024])
    flags = parser.parse_args()
    # The context worker would have the prompt cached, and hide most of the cost.
    config = {"kv_cache_config": {"enable_block_reuse": False}}
    with live(SMOLLM, config=config, split="always") as server:
        recompute_s(server, 32)
        for length in flags.prompt_tokens * flags.rounds:
            until(server.is_whole)
            again_s, paused_s = recompute_s(server, length + BEFORE_KILL), pause_s(server, length)
            print(
                f"prompt of {length}: pause {paused_s:.2f} s, recomputing {again_s:.2f} s, "
                f"the rest {paused_s - again_s:.2f} s"
            )


if __name__ == "__main__":
    main()
