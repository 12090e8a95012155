"""The two ways to put a load on a model: a worker in this process, and a whole server."""

import asyncio
import gc
import itertools
import queue
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from tests.rig import load
from workers.assemble import Rank
from workers.engine.loop import Engine
from workers.models.catalog import identify
from workers.protocol import Peer, Ping, Request, Sampling, Standing, Submit, WorkerInfo, encode
from workers.settings import WorkerSettings

# Sends so many requests at once, of so many tokens in and out. Returns each one's times of
# arrival, counted from just before the first was sent.
Send = Callable[[int, int, int], list[list[float]]]

# A GPU's defaults, but with no drafter: a random model's answers loop, which would flatter it.
_SETTINGS = {"device": "cuda", "max_batch_size": 256, "max_num_tokens": 8192}
_STUCK_S = 120


class _Worker:
    """The engine's loop, as a worker runs it, but with its reports kept and not sent."""

    def __init__(
        self, rank: Rank, settings: WorkerSettings, events: queue.SimpleQueue[Any], vocabulary: int
    ) -> None:
        info = WorkerInfo(Peer("", "", rank.sizes.max_seq_len), rank.fingerprint, (), settings)
        self._engine = Engine(info, rank.layout, rank.sizes)
        self._rank = rank
        self._events = events
        self._vocabulary = vocabulary
        self._numbers = itertools.count()
        events.put(Ping("router", ""))

    def send(self, count: int, prompt_tokens: int, tokens: int) -> list[list[float]]:
        arrivals: dict[str, list[float]] = {}
        for number in itertools.islice(self._numbers, count):
            name = f"{number}/router.0"
            prompt = _prompt(prompt_tokens, self._vocabulary)
            arrivals[name] = []
            standing = Standing(place=number)
            request = Request(name, prompt, prompt_tokens, Sampling(tokens), standing=standing)
            self._events.put(Submit(request))
        start_s = time.perf_counter()
        missing = count * tokens
        while missing:
            turn = self._engine.turn(self._await_events(), time.perf_counter())
            for work in turn.work:
                self._rank.submit(work)
            for _, report in turn.reports:
                encode(report)
                at_s = time.perf_counter() - start_s
                for token in report.tokens:
                    arrivals[token.request].append(at_s)
                missing -= len(report.tokens)
        return list(arrivals.values())

    def _await_events(self) -> list[Any]:
        events = [self._events.get(timeout=_STUCK_S)]
        while not self._events.empty():
            events.append(self._events.get())
        for event in events:
            if isinstance(event, BaseException):
                raise event
        return events


@contextmanager
def engine(folder: Path, **changes: Any) -> Iterator[Send]:
    """One worker, with no Ray, router or HTTP. `changes` are to its settings."""
    gc.collect()  # The last worker's weights
    torch.cuda.empty_cache()
    settings = WorkerSettings(**_SETTINGS | changes)
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    start_s = time.perf_counter()
    (rank,) = load(folder, settings, events.put)
    print(f"The worker took {time.perf_counter() - start_s:.0f} s to start.", flush=True)
    gc.freeze()  # as a worker does
    try:
        with closing(rank):
            yield _Worker(rank, settings, events, identify(folder).architecture.vocabulary).send
    finally:
        gc.unfreeze()


@contextmanager
def server(folder: Path, **options: Any) -> Iterator[tuple[str, Send]]:
    """Also yields its URL. `options` are those of `disagg.serve`."""
    # Only here does this benchmark need Ray, ZeroMQ and pydantic.
    import disagg
    from disagg.bench.endpoint import Endpoint

    async def gather(count: int, prompt_tokens: int, tokens: int) -> list[list[float]]:
        prompts = [_prompt(prompt_tokens, vocabulary) for _ in range(count)]
        start_s = time.perf_counter()
        streams = await asyncio.gather(*(endpoint.stream(each, tokens) for each in prompts))
        return [[at_s - start_s for at_s in stream.arrivals_s] for stream in streams]

    gc.collect()
    torch.cuda.empty_cache()
    vocabulary = identify(folder).architecture.vocabulary
    config = {"speculative_config": None}
    start_s = time.perf_counter()
    with disagg.serve(folder, port=0, config=config, **options) as running:
        print(f"The server took {time.perf_counter() - start_s:.0f} s to start.", flush=True)
        endpoint = Endpoint.find(running.url)
        yield running.url, lambda *shape: asyncio.run(gather(*shape))


def _prompt(tokens: int, vocabulary: int) -> list[int]:
    return random.choices(range(3, vocabulary), k=tokens)
