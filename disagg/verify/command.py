"""Runs the checks, and prints their table."""

import dataclasses
import math
import os
import secrets
import signal
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx

from disagg import client, download, embedded
from disagg.config.file import read
from disagg.config.merge import load
from disagg.flags import Flags
from disagg.verify.answers import Answer, ask, compare
from transceiver.layout import Shard
from workers.models.catalog import Model, identify
from workers.protocol import Role
from workers.settings import WorkerSettings

_PROMPT_TOKENS, _ANSWER_TOKENS = 600, 32
_LONGEST_WINDOW = 4096  # that the prompt is made to outgrow
_PATIENCE_MS = 3_600_000
_KILLED_S = 1.0  # A stream is made to last so long, for the kill to land in it.
# The most that log-probabilities may differ on average. A real fault moves them by far more.
_FLOAT32, _16_BITS, _8_BITS, _4_BITS = 0.005, 0.1, 0.3, 1.0


@dataclass(frozen=True)
class _Check:
    name: str
    tokens: int = 0
    difference: float = 0.0
    skipped: str = ""  # why it could not be run


def run(flags: Flags) -> bool:
    """Returns whether every check that could be run has passed."""
    config = load(flags)
    keys = (
        dict(flags.config or {})
        if isinstance(flags.config, Mapping | None)
        else read(Path(flags.config))
    )
    keys = keys if isinstance(keys, dict) else {}
    # The killed stream waits for its worker's replacement, which for a large model takes long.
    keys["recovery_config"] = (keys.get("recovery_config") or {}) | {
        "wait_for_worker_ms": _PATIENCE_MS
    }
    admin_key = secrets.token_hex()  # One of the checks scales the server.
    flags = dataclasses.replace(
        flags, config=keys, host="127.0.0.1", port=0, split="always", admin_key=admin_key
    )
    model, settings = (
        identify(download.find(config.model, config.revision)),
        config.workers[Role.GENERATION],
    )
    _say("Starting a server")
    with (
        embedded.serve(**vars(flags)) as server,
        client.connect(server.url, admin_key) as http,
    ):
        prompt = _prompt(http, model)
        plain, split = _split(http, prompt)
        other = prompt[1:]  # The cache holds none of this one.
        checks = [split, _cached(http, other), _killed(http, other, config.ray_address is None)]
    rounding, loss = _limits(model, settings)
    theirs, is_exact = _against_transformers(model, settings, prompt, plain)
    rows = [(theirs, loss if is_exact else max(loss, _16_BITS))]
    rows += [(check, rounding) for check in checks]
    table = [["CHECK", "TOKENS", "DIFFERENCE", "LIMIT", "RESULT"]]
    for check, limit in rows:
        figures = [str(check.tokens), f"{check.difference:.4f}", str(limit)]
        result = "ok" if check.difference <= limit else "MISMATCH"
        cells = ["-"] * 3 + [f"not run: {check.skipped}"] if check.skipped else [*figures, result]
        table.append([check.name, *cells])
    print("\n".join(client.aligned(table)))
    if theirs.skipped:
        print(
            "So only the server's agreement with itself was checked, not its reading of the model."
        )
    return all(check.difference <= limit for check, limit in rows)


def _prompt(http: httpx.Client, model: Model) -> list[int]:
    """The start of a topic of Python's language reference, which ships with Python."""
    longest = client.accepted(http.get("/v1/models")).json()["data"][0]["max_model_len"]
    windows = [group.window or 0 for group in model.architecture.layout(1, 1, Shard()).groups]
    length = max(_PROMPT_TOKENS, *(w + 64 for w in windows if w <= _LONGEST_WINDOW), 0)
    text = {"prompt": topics["specialnames"][: 8 * length]}
    tokens = client.accepted(http.post("/tokenize", json=text)).json()["tokens"]
    return tokens[: min(length, longest // 4)]


def _split(http: httpx.Client, prompt: list[int]) -> tuple[Answer, _Check]:
    """Also returns the unsplit answer, and leaves the server with one worker."""
    name, length = "split against unsplit", min(_ANSWER_TOKENS, len(prompt))
    split = ask(http, prompt, length)
    was_split = any(worker["bytes_received"] for worker in _workers(http))
    client.accepted(http.put("/scale", json={"context": 0, "generation": 1}))
    # With an echo, the prompt is computed anew, although the transfer has left it in the cache.
    plain = ask(http, prompt, length, echo=True)
    found = _Check(name, *compare(plain, split))
    return plain, found if was_split else _Check(name, skipped="no KV cache was transferred")


def _cached(http: httpx.Client, prompt: list[int]) -> _Check:
    name, length = "cached prefix against cold", min(_ANSWER_TOKENS, len(prompt))
    cold, warm = ask(http, prompt, length), ask(http, prompt, length)
    found = _Check(name, *compare(cold, warm))
    return found if warm.cached_tokens else _Check(name, skipped="no block was reused")


def _killed(http: httpx.Client, prompt: list[int], is_local: bool) -> _Check:
    name = "killed worker against left alone"
    if not is_local:
        return _Check(name, skipped="the workers are on a Ray cluster")
    _say("Killing a worker in mid-stream")
    itl_s, victim = _last_request(http)["mean_gap_s"], _workers(http)[0]["pids"][0]
    length = min(max(_ANSWER_TOKENS, int(_KILLED_S / itl_s)), 3 * len(prompt))
    alone = ask(http, prompt, length)
    try:
        killed = ask(http, prompt, length, begun=lambda: os.kill(victim, signal.SIGKILL))
    except client.Refused as error:
        _say(f"The stream failed: {error}")
        return _Check(name, 0, math.inf)
    found, has_moved = _Check(name, *compare(alone, killed)), _last_request(http)["recoveries"]
    return found if has_moved else _Check(name, skipped="the stream ended before the kill")


def _against_transformers(
    model: Model, settings: WorkerSettings, prompt: list[int], plain: Answer
) -> tuple[_Check, bool]:
    """Also says whether there was the memory to run it in float32."""
    from disagg.verify import reference

    name, is_long = "against transformers", model.architecture.is_long(settings.max_seq_len)
    _say("Running transformers")
    try:
        theirs, is_exact = reference.logprobs(model.folder, prompt + plain.tokens, is_long)
    except reference.Unavailable as reason:
        return _Check(name, skipped=str(reason)), False
    differences = [abs(a - b) for a, b in zip(plain.chosen[1:], theirs, strict=True)]
    return _Check(name, len(differences), statistics.fmean(differences)), is_exact


def _limits(model: Model, settings: WorkerSettings) -> tuple[float, float]:
    """Against ourselves, and against transformers, which gets neither of our lossy settings."""
    dtype = model.dtype if settings.dtype == "auto" else settings.dtype
    online = None if model.scheme else settings.quantization
    rounding = _FLOAT32 if dtype == "float32" else _16_BITS
    if settings.fp8_cache or ((model.scheme or online) and dtype != "float32"):
        rounding = _8_BITS
    return rounding, _4_BITS if online == "int4" else _8_BITS if online else rounding


def _workers(http: httpx.Client) -> list[dict[str, Any]]:
    return client.accepted(http.get("/cluster_info")).json()["workers"]


def _last_request(http: httpx.Client) -> dict[str, Any]:
    return client.accepted(http.get("/perf_metrics")).json()["requests"][-1]


def _say(doing: str) -> None:
    print(doing, file=sys.stderr)
