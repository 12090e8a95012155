"""Loads a model and builds an engine, with the runner and the transport that work for it."""

import hashlib
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from transceiver.layout import Layout
from transceiver.messages import Fingerprint, Reopen, Write
from transceiver.transport import Transport
from workers import protocol
from workers.arena import Arena
from workers.cache.sizing import Sizes, largest_quota, size_pools
from workers.engine.loop import Engine, Event, Work
from workers.engine.runner import Runner
from workers.kernels import cpu
from workers.models import state
from workers.models.catalog import Model
from workers.models.checkpoint import Checkpoint
from workers.models.decoder import Decoder
from workers.models.loader import Loader
from workers.settings import SetupError, WorkerSettings

# What a worker needs besides weights and pools: the interpreter, torch, and a step's activations.
_RUNTIME_BYTES = 512 << 20
# A CPU's memory is shared with everything else on the machine, so by default we take little.
_CACHE_SHARE = 1 / 32


@dataclass(frozen=True)
class Allowance:
    """A worker's share of its machine."""

    threads: int
    memory_bytes: int


@dataclass(frozen=True)
class Replica:
    engine: Engine
    runner: Runner
    transport: Transport

    def submit(self, work: Work) -> None:
        if isinstance(work, Write | Reopen):
            self.transport.submit(work)
        else:
            self.runner.submit(work)

    def close(self) -> None:
        self.transport.close()
        self.runner.close()


def assemble(
    model: Model,
    settings: WorkerSettings,
    allowance: Allowance,
    address: str,
    emit: Callable[[Event | BaseException], None],
) -> Replica:
    """`emit` is called from other threads, with what must be passed to the engine."""
    dtype_name = model.dtype if settings.dtype == "auto" else settings.dtype
    dtype: torch.dtype = getattr(torch, dtype_name)
    checkpoint = Checkpoint(model.folder, model.architecture.trunk)
    layout = state.layout(model.architecture, dtype, settings.tokens_per_block)
    weight_bytes = checkpoint.parameters * dtype.itemsize
    sizes = _fit(model, layout, settings, weight_bytes, allowance.memory_bytes)
    arena, host = Arena(layout, sizes.arena_extents), Arena(layout, sum(sizes.host_extents))

    use_threads = partial(cpu.use_threads, allowance.threads)
    use_threads()
    decoder = Decoder(Loader(model.architecture, checkpoint, cpu, dtype), arena)
    fingerprint = Fingerprint(
        protocol.VERSION,
        dtype_name,
        settings.tokens_per_block,
        weights=_digest(f"{checkpoint.finish()} {model.architecture}".encode()),
        tokenizer=_digest(*(p.read_bytes() for p in sorted(model.folder.glob("tokenizer*")))),
        state=layout.groups,
    )
    runner = Runner(decoder, arena, host, emit, use_threads)
    runner.warm_up()
    cpu.keep_freed_memory()
    peer = protocol.Peer(uuid.uuid4().hex[:12], address, sizes.max_seq_len)
    engine = Engine(protocol.WorkerInfo(peer, fingerprint, (os.getpid(),)), layout, sizes, settings)
    return Replica(engine, runner, Transport(arena.address, arena.size, layout, emit))


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _fit(
    model: Model, layout: Layout, settings: WorkerSettings, weight_bytes: int, memory_bytes: int
) -> Sizes:
    """Size the pools to the settings or, where they are silent, to the memory."""
    trained = model.architecture.max_positions
    longest = settings.max_seq_len or trained
    if longest > trained:
        raise SetupError(f"max_seq_len is {longest}, but this model takes at most {trained}.")
    room = memory_bytes - weight_bytes - settings.host_cache_bytes - _RUNTIME_BYTES
    quota = settings.cache_tokens
    if quota is None:
        fit = partial(largest_quota, layout, settings, most=longest * settings.max_batch_size)
        one_request = min(longest, fit(room if settings.max_seq_len else room // 2))
        quota = max(fit(int(room * _CACHE_SHARE)), one_request, layout.block_tokens)
    sizes = size_pools(layout, settings, quota, longest)
    cache_bytes = sizes.arena_extents * layout.extent_bytes
    if cache_bytes > room:
        fits = largest_quota(layout, settings, room, quota)
        slots = any(group.recurrent for group in layout.groups)
        advice = "Lower max_batch_size" if slots else "Free some memory"
        advice = f"Set kv_cache_config.max_tokens to at most {fits}" if fits else advice
        raise SetupError(
            f"too little memory: a worker's share is {_gib(memory_bytes)}, and it needs "
            f"{_gib(weight_bytes)} for weights, {_gib(cache_bytes + settings.host_cache_bytes)} "
            f"for cache and {_gib(_RUNTIME_BYTES)} to run. {advice}, or start fewer workers."
        )
    return sizes


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
