"""Loads one rank of a worker: its share of the model, its arenas, its runner and its transport."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from transceiver.layout import Layout
from transceiver.messages import Fingerprint, Reopen, Write
from transceiver.transport import Transport
from workers import protocol
from workers.arena import Arena
from workers.cache.sizing import Sizes, size_pools
from workers.engine.grammar import Grammars
from workers.engine.loop import RankEvent, Work
from workers.engine.runner import Runner
from workers.kernels import cpu
from workers.models import state
from workers.models.catalog import Model
from workers.models.checkpoint import Checkpoint
from workers.models.decoder import Decoder
from workers.models.loader import Loader
from workers.parallel.collectives import Collectives
from workers.quota import Budget
from workers.settings import SetupError


@dataclass(frozen=True)
class Allowance:
    """A rank's share of its machine."""

    threads: int
    memory_bytes: int
    gpu_share: float = 1.0  # of the one GPU that it sees


@dataclass(frozen=True)
class Rank:
    layout: Layout
    sizes: Sizes
    fingerprint: Fingerprint
    weight_bytes: int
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
    ranks: Collectives,
    allowance: Allowance,
    emit: Callable[[RankEvent | BaseException], None],
) -> Rank:
    """Every rank calls this at once. `emit` is called from other threads, as work ends."""
    place, settings, trained = ranks.place, ranks.place.settings, model.architecture.max_positions
    longest = settings.max_seq_len or trained
    if longest > trained:
        raise SetupError(f"max_seq_len is {longest}, but this model takes at most {trained}.")
    dtype_name = model.dtype if settings.dtype == "auto" else settings.dtype
    dtype: torch.dtype = getattr(torch, dtype_name)
    checkpoint = Checkpoint(model.folder, model.architecture.trunk)
    layout = state.layout(model.architecture, dtype, settings.tokens_per_block, place.shard)
    # An even share of the weights is the least that a rank needs: refuse before loading that.
    even_share = checkpoint.parameters * dtype.itemsize // settings.ranks
    budget = Budget(layout, settings, longest, allowance.memory_bytes, even_share)
    budget.accept(ranks.least(budget.propose()))

    def use_threads() -> None:
        cpu.use_threads(min(allowance.threads, len(os.sched_getaffinity(0))))

    use_threads()
    loader = Loader(model.architecture, checkpoint, cpu, dtype, place)
    decoder = Decoder(loader, ranks)
    checkpoint.check_all_read(ranks.anywhere)
    budget = replace(budget, weight_bytes=loader.matrix_bytes)
    sizes = size_pools(layout, settings, budget.accept(ranks.least(budget.propose())), longest)
    arena, host = Arena(layout, sizes.arena_extents), Arena(layout, sum(sizes.host_extents))
    decoder.bind(arena)
    grammars = Grammars(model.folder, model.architecture.vocabulary)
    runner = Runner(decoder, arena, host, ranks, emit, use_threads, grammars)
    runner.warm_up()
    cpu.keep_freed_memory()
    fingerprint = Fingerprint(
        protocol.VERSION,
        dtype_name,
        settings.tokens_per_block,
        weights=_digest(f"{checkpoint.digest()} {model.architecture}".encode()),
        tokenizer=_digest(*(p.read_bytes() for p in sorted(model.folder.glob("tokenizer*.*")))),
        state=layout.groups,
    )
    transport = Transport(arena.address, arena.size, layout, place.lane, emit)
    return Rank(layout, sizes, fingerprint, loader.matrix_bytes, runner, transport)


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]
