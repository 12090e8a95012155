"""Streams completions from a server, and notes when each token arrives."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

import httpx


@dataclass(frozen=True)
class Stream:
    sent_s: float
    arrivals_s: list[float]

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)]


def fresh(length: int, vocabulary: int = 40_000) -> list[int]:
    return random.choices(range(3, vocabulary), k=length)


def connect(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)


async def stream(server: httpx.AsyncClient, prompt: list[int], tokens: int) -> Stream:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    result = Stream(time.perf_counter(), [])
    async with server.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        async for data in response.raise_for_status().aiter_bytes():
            result.arrivals_s.extend([time.perf_counter()] * data.count(b"data: {"))
    assert len(result.arrivals_s) == tokens
    return result


async def batch(server: httpx.AsyncClient, prompts: list[list[int]], tokens: int) -> list[Stream]:
    return await asyncio.gather(*(stream(server, prompt, tokens) for prompt in prompts))


def throughput(streams: list[Stream]) -> float:
    took_s = max(s.arrivals_s[-1] for s in streams) - min(s.sent_s for s in streams)
    return sum(len(s.arrivals_s) for s in streams) / took_s
