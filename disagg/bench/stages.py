"""Where a disagg server spent its requests' time, from its /perf_metrics."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import httpx
import msgspec

from disagg import client
from disagg.bench.endpoint import Endpoint
from disagg.bench.stream import Limits, Stream

STAGES = ("queue", "prefill", "transfer", "decode")


class Record(msgspec.Struct, frozen=True):
    id: str
    queue_s: float | None = None
    prefill_s: float | None = None
    transfer_s: float | None = None
    decode_s: float | None = None

    def spent_s(self, stage: str) -> float:
        return getattr(self, f"{stage}_s") or 0


class _Page(msgspec.Struct):
    requests: list[Record]


@dataclass(frozen=True)
class Breakdown:
    mean_s: dict[str, float]
    bottleneck: str
    misses: int  # requests that the bottleneck made miss the limits


def fetch(server: Endpoint, streams: Sequence[Stream]) -> list[tuple[Stream, Record]]:
    """The records that the server still holds of these streams."""
    if not server.ours:
        return []
    try:
        with client.connect(server.url, server.api_key) as http:
            content = http.get("/perf_metrics", timeout=10).content
        records = {r.id: r for r in msgspec.json.decode(content, type=_Page).requests}
    except (httpx.TransportError, msgspec.DecodeError):
        return []  # The client's own figures stand without them.
    return [(stream, records[stream.id]) for stream in streams if stream.id in records]


def explain(traced: Sequence[tuple[Stream, Record]], limits: Limits) -> Breakdown | None:
    """The bottleneck is the stage that caused most misses or, with none, took most time."""
    if not traced:
        return None
    mean_s = {stage: statistics.fmean(r.spent_s(stage) for _, r in traced) for stage in STAGES}
    blamed = Counter(filter(None, (_blame(*each, limits) for each in traced)))
    stage = max(STAGES, key=lambda stage: (blamed[stage], mean_s[stage]))
    return Breakdown(mean_s, stage, blamed[stage])


def _blame(stream: Stream, record: Record, limits: Limits) -> str | None:
    if not stream.arrivals_s:
        return None
    if not stream.began_within(limits):
        return max(("queue", "prefill", "transfer"), key=record.spent_s)
    return None if stream.kept_pace(limits) else "decode"
