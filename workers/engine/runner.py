"""Carries out the engine's steps and copies, on threads that stand in for a device's streams."""

import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transceiver.layout import SCRATCH
from workers.arena import Arena
from workers.cache.copies import Copied, Copy, Route
from workers.engine import sampler
from workers.engine.steps import Forward, Sample, Sampled, Scoring, Span
from workers.kernels import Spans
from workers.models.decoder import Decoder
from workers.protocol import Score

# Logits for a whole prompt would take gigabytes.
_SCORED_AT_ONCE = 128


@dataclass(frozen=True, slots=True)
class _Computed:
    hidden: Tensor
    starts: list[int]


class Runner:
    """Calls `emit` from its threads as work ends. Work never changes after it is submitted."""

    def __init__(
        self,
        model: Decoder,
        arena: Arena,
        host: Arena,
        emit: Callable[[Sampled | Copied | BaseException], None],
        prepare_thread: Callable[[], None],
    ) -> None:
        self._model, self._arena, self._emit = model, arena, emit
        self._routes = {
            Route.WITHIN: (arena, arena),
            Route.TO_HOST: (arena, host),
            Route.FROM_HOST: (host, arena),
        }
        self._steps = ThreadPoolExecutor(1, "step", prepare_thread)
        self._copies = ThreadPoolExecutor(1, "copy")
        self._last_forward: Future[None] | None = None
        self._pending_copies: dict[int, Future[None]] = {}
        self._computed: deque[_Computed] = deque()
        self._drawn: dict[int, int] = {}  # by span of the step last sampled

    def submit(self, command: Forward | Sample | Copy) -> None:
        match command:
            case Forward():
                copy = self._pending_copies.get(command.fence)
                work = self._last_forward = self._steps.submit(self._forward, command, copy)
            case Sample():
                work = self._steps.submit(self._sample, command)
            case Copy(number):
                work = self._copies.submit(self._copy, command, self._last_forward)
                pending = {n: copy for n, copy in self._pending_copies.items() if not copy.done()}
                self._pending_copies = pending | {number: work}
        work.add_done_callback(self._report_failure)

    def warm_up(self) -> None:
        """Run a token in scratch memory, so that no request waits for a kernel to compile."""
        tables = [[SCRATCH] for _ in self._arena.layout.groups]
        self._steps.submit(self._forward, Forward([Span(0, [0], tables)], 0), None).result()
        self._computed.clear()

    def close(self) -> None:
        """Once this returns, we no longer touch the arenas."""
        self._steps.shutdown()
        self._copies.shutdown()

    def _report_failure(self, work: Future[None]) -> None:
        if error := work.exception():
            self._emit(error)

    @torch.inference_mode()
    def _forward(self, step: Forward, copy: Future[None] | None) -> None:
        if copy:
            copy.result()
        tokens: list[int] = []
        positions: list[int] = []
        for span in step.spans:
            tokens += span.tokens if span.carried_from is None else [self._drawn[span.carried_from]]
            positions += range(span.start, span.start + len(span.tokens))
        starts = [0, *itertools.accumulate(len(span.tokens) for span in step.spans)]
        rows = torch.tensor(starts, dtype=torch.int32), torch.tensor(positions, dtype=torch.int32)
        groups = range(len(self._arena.layout.groups))
        spans = [Spans(*rows, self._tables(step, group)) for group in groups]
        self._computed.append(_Computed(self._model(torch.tensor(tokens), spans), starts))

    def _tables(self, step: Forward, group: int) -> Tensor:
        tables = [span.tables[group] for span in step.spans]
        pages = np.full((len(tables), max(map(len, tables))), SCRATCH)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table
        return self._arena.locate(group, pages)

    @torch.inference_mode()
    def _sample(self, sample: Sample) -> None:
        step, draws = self._computed.popleft(), sample.draws
        tokens: list[int] = []
        scores: list[Score | None] = [None] * len(draws)
        if draws:
            logits = self._model.logits(step.hidden[[step.starts[d.span + 1] - 1 for d in draws]])
            scored = [row for row, draw in enumerate(draws) if draw.sampling.logprobs is not None]
            logprobs = logits[scored].log_softmax(1) if scored else None
            chosen = sampler.choose(logits, draws)
            tokens = chosen.tolist()
            if logprobs is not None:
                counts = [draws[row].sampling.logprobs or 0 for row in scored]
                described = sampler.score(logprobs, chosen[scored], counts)
                for row, score in zip(scored, described, strict=True):
                    scores[row] = score
        self._drawn = {draw.span: token for draw, token in zip(draws, tokens, strict=True)}
        self._emit(Sampled(tokens, scores, [self._score(step, s) for s in sample.scorings]))

    def _score(self, step: _Computed, scoring: Scoring) -> list[Score]:
        scores = []
        for done in range(0, len(scoring.targets), _SCORED_AT_ONCE):
            targets = torch.tensor(scoring.targets[done : done + _SCORED_AT_ONCE])
            hidden = step.hidden.narrow(0, step.starts[scoring.span] + done, len(targets))
            logprobs = self._model.logits(hidden).log_softmax(1)
            scores += sampler.score(logprobs, targets, [scoring.alternatives] * len(targets))
        return scores

    def _copy(self, batch: Copy, forward: Future[None] | None) -> None:
        if forward:
            forward.result()
        for copy in batch.pages:
            source, target = self._routes[copy.route]
            np.copyto(target.page(copy.group, copy.target), source.page(copy.group, copy.source))
        self._emit(Copied(batch.number))
