"""What is measured. Each case starts one worker or server, and yields figures as it gets them."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu import drivers, models
from benchmarks.gpu.drivers import Send

# TensorRT-LLM's published output tokens a second for Llama-3.1-8B in FP8 on an H100, by tokens in
# and out. We send fewer requests than it does, to save time.
_PUBLISHED = {(128, 128): 28_312, (1000, 1000): 15_220, (2048, 128): 3450}
_REQUESTS = {(128, 128): 2048, (1000, 1000): 400, (2048, 128): 256}
_NO_PACING_S = 10.0  # as an ITL goal


@dataclass(frozen=True)
class Load:
    lone_tokens: int = 1000
    long_tokens: int = 100_000
    prefill_tokens: int = 4096
    streams: int = 256
    prompt_tokens: int = 128  # of each of those streams
    answer_tokens: int = 192
    rounds: int = 3


@dataclass(frozen=True)
class Figure:
    name: str
    measured: str
    speed: float  # as a share of the next
    against: str
    target: float | None = None

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.speed < self.target


@dataclass(frozen=True)
class Times:
    lone_step_s: float
    full_step_s: float
    prefill_s: float


@dataclass
class Bench:
    """What the cases share."""

    folder: Path
    bytes_per_s: float
    flops_per_s: float
    load: Load = Load()
    dense: models.Config = field(default_factory=lambda: models.LLAMA_8B)
    sparse: models.Config = field(default_factory=lambda: models.QWEN_EXPERTS)
    usual: Times | None = None  # of the dense model in bfloat16, once that case has run

    def checkpoint(self, config: models.Config) -> Path:
        folder = self.folder / config.model_type
        if not folder.exists():
            folder.mkdir()
            models.save(config, folder)
        return folder

    def step(
        self, name: str, took_s: float, config: models.Config, context: int, target: float | None
    ) -> Figure:
        floor_s = models.step_bytes(config, context) / self.bytes_per_s
        return Figure(name, _ms(took_s), floor_s / took_s, "the bandwidth floor", target)

    def prefill(
        self, name: str, took_s: float, config: models.Config, tokens: int, target: float | None
    ) -> Figure:
        floor_s = models.prefill_flops(config, tokens) / self.flops_per_s
        return Figure(name, _ms(took_s), floor_s / took_s, "the matrix peak", target)

    def against_limits(self, label: str, times: Times) -> Iterator[Figure]:
        load, names = self.load, self._names(label)
        half_answer = load.answer_tokens // 2
        lone_context = load.lone_tokens + half_answer
        full_context = load.streams * (load.prompt_tokens + half_answer)
        yield self.step(names[0], times.lone_step_s, self.dense, lone_context, 0.85)
        yield self.step(names[1], times.full_step_s, self.dense, full_context, 0.7)
        yield self.prefill(names[2], times.prefill_s, self.dense, load.prefill_tokens, 0.65)

    def against_usual(
        self, label: str, times: Times, targets: Sequence[float | None]
    ) -> Iterator[Figure]:
        if self.usual is None:  # That case has failed.
            return
        rows = self._names(label), vars(times).values(), vars(self.usual).values(), targets
        for name, took_s, usual_s, target in zip(*rows, strict=True):
            yield Figure(name, _ms(took_s), usual_s / took_s, "bfloat16", target)

    def _names(self, label: str) -> tuple[str, str, str]:
        return (
            f"{label}: one stream's step at {self.load.lone_tokens:,} tokens",
            f"{label}: a step of {self.load.streams} streams",
            f"{label}: a prefill of {self.load.prefill_tokens:,}",
        )


def steady_step_s(arrivals: Sequence[Sequence[float]], tokens: int) -> float:
    """The time for each stream to get one of its `tokens`, while all of them are decoding."""
    start_s, end_s = max(each[0] for each in arrivals), min(each[-1] for each in arrivals)
    if end_s <= start_s:
        sys.exit(
            "the streams never all ran at once: the KV cache is too small, or prefill too slow."
        )
    # Over HTTP, several tokens may come as one arrival.
    got = sum(
        sum(start_s < at_s <= end_s for at_s in each) * (tokens - 1) / (len(each) - 1)
        for each in arrivals
    )
    return (end_s - start_s) * len(arrivals) / got


def measure(send: Send, load: Load) -> Times:
    """Each is the median of the rounds."""

    def once() -> tuple[float, float, float]:
        tokens = load.answer_tokens
        return (
            steady_step_s(send(1, load.lone_tokens, tokens), tokens),
            steady_step_s(send(load.streams, load.prompt_tokens, tokens), tokens),
            send(1, load.prefill_tokens, 1)[0][0],
        )

    return Times(*map(statistics.median, zip(*(once() for _ in range(load.rounds)), strict=True)))


def bfloat16(bench: Bench) -> Iterator[Figure]:
    tokens, answer_tokens = bench.load.long_tokens, bench.load.answer_tokens
    with drivers.engine(bench.checkpoint(bench.dense), itl_goal_s=_NO_PACING_S) as send:
        bench.usual = measure(send, bench.load)
        yield from bench.against_limits("bfloat16", bench.usual)
        arrivals = send(1, tokens, answer_tokens)
    name = f"bfloat16: one stream's step at {tokens:,} tokens"
    took_s = steady_step_s(arrivals, answer_tokens)
    yield bench.step(name, took_s, bench.dense, tokens + answer_tokens // 2, 0.85)
    name = f"bfloat16: a prefill of {tokens:,}"
    yield bench.prefill(name, arrivals[0][0], bench.dense, tokens, None)


def invariant(bench: Bench) -> Iterator[Figure]:
    settings = {"batch_invariant": True, "itl_goal_s": _NO_PACING_S}
    with drivers.engine(bench.checkpoint(bench.dense), **settings) as send:
        yield from bench.against_usual("batch_invariant", measure(send, bench.load), [0.8] * 3)


def fp8(bench: Bench) -> Iterator[Figure]:
    """The KV cache is in FP8 too, as in the published figures."""
    settings = {"quantization": "fp8", "fp8_cache": True, "itl_goal_s": _NO_PACING_S}
    with drivers.engine(bench.checkpoint(bench.dense), max_batch_size=1024, **settings) as send:
        yield from bench.against_usual("FP8", measure(send, bench.load), [1.5, None, 1.4])
        for (tokens_in, tokens_out), published in _PUBLISHED.items():
            requests = _REQUESTS[tokens_in, tokens_out]
            took_s = max(each[-1] for each in send(requests, tokens_in, tokens_out))
            rate = requests * tokens_out / took_s
            name = f"FP8: {requests:,} requests of {tokens_in:,} in and {tokens_out:,} out"
            yield Figure(name, f"{rate:,.0f} tokens/s", rate / published, "TensorRT-LLM", 1.0)


def int4(bench: Bench) -> Iterator[Figure]:
    settings = {"quantization": "int4", "itl_goal_s": _NO_PACING_S}
    with drivers.engine(bench.checkpoint(bench.dense), **settings) as send:
        yield from bench.against_usual("INT4", measure(send, bench.load), [None] * 3)


def experts(bench: Bench) -> Iterator[Figure]:
    """A full batch has no floor here, since it depends on how many experts the batch chooses."""
    config, load = bench.sparse, bench.load
    with drivers.engine(bench.checkpoint(config), itl_goal_s=_NO_PACING_S) as send:
        times = measure(send, load)
    name = f"Experts: one stream's step at {load.lone_tokens:,} tokens"
    context = load.lone_tokens + load.answer_tokens // 2
    yield bench.step(name, times.lone_step_s, config, context, 0.7)
    name = f"Experts: a prefill of {load.prefill_tokens:,}"
    yield bench.prefill(name, times.prefill_s, config, load.prefill_tokens, None)


def server(bench: Bench) -> Iterator[Figure]:
    with drivers.server(bench.checkpoint(bench.dense), device="cuda", context=0) as (_, send):
        yield from bench.against_limits("Through HTTP", measure(send, bench.load))


def pair(bench: Bench) -> Iterator[Figure]:
    """A context and a generation worker, which share a lone GPU. `disagg bench` prints a table."""
    options = {"device": "cuda", "context": 1, "split": "always"}
    with drivers.server(bench.checkpoint(bench.dense), **options) as (url, _):
        command = "disagg", "bench", url, "-w", "single,batch,mixed"
        subprocess.run([sys.executable, "-m", *command], check=True)
    yield from ()


def _ms(took_s: float) -> str:
    return f"{1e3 * took_s:,.2f} ms"


Case = Callable[[Bench], Iterator[Figure]]
ENGINE_CASES: list[Case] = [bfloat16, fp8, experts, invariant, int4]
SERVER_CASES: list[Case] = [server, pair]
COMPARED_WITH_BFLOAT16: list[Case] = [fp8, invariant, int4]
