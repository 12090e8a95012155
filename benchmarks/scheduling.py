"""A worker's CPU time for each request, with no model: its scheduler, cache and reports."""

import random
import time

import numpy as np

from transceiver.layout import Group, Layout, Part
from transceiver.messages import Fingerprint
from workers import protocol
from workers.engine.loop import Engine, Event
from workers.kv.sizing import size_pools
from workers.protocol import Peer, Ping, Request, Sampling, Submit, WorkerInfo
from workers.settings import WorkerSettings
from workers.steps import Sample, Sampled

PROMPT_TOKENS = 128


def scheduling_s(streams: int, requests: int, tokens: int) -> float:
    """The real engine keeps `streams` requests in its batch, and each step is answered at once."""
    engine, rng = _engine(streams, PROMPT_TOKENS + tokens), random.Random(0)
    asks = [
        Submit(
            Request(
                f"{n}/router.0",
                rng.choices(range(1 << 15), k=PROMPT_TOKENS),
                PROMPT_TOKENS,
                Sampling(tokens),
            )
        )
        for n in range(requests)
    ]
    events: list[Event] = [Ping("router", "")]
    events += [asks.pop() for _ in range(min(streams, requests))]
    finished, start_s = 0, time.thread_time()
    while events:
        turn = engine.turn(events, time.monotonic())
        samples = (work.spans for work in turn.work if isinstance(work, Sample))
        events = [Sampled(np.ones_like(spans), {}, []) for spans in samples]
        singles = (token for _, report in turn.reports for token in report.single_tokens)
        ended = sum(token.finish is not None for token in singles)
        events += [asks.pop() for _ in range(min(ended, len(asks)))]
        finished += ended
    took_s = time.thread_time() - start_s
    assert finished == requests and not engine.status().preemptions
    return took_s / requests


def _engine(streams: int, longest: int) -> Engine:
    settings = WorkerSettings(max_batch_size=streams, max_num_tokens=2048 + streams)
    layout = Layout((Group((0,), (Part("kv", 1, 64),)),), settings.tokens_per_block)
    sizes = size_pools(layout, settings, 2 * streams * longest, longest)
    fingerprint = Fingerprint(
        protocol.VERSION, "", None, "", layout.block_tokens, "", layout.groups
    )
    return Engine(WorkerInfo(Peer("worker", "", longest), fingerprint, (), settings), layout, sizes)
