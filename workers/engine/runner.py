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
from workers.engine.grammar import Grammars
from workers.engine.steps import Forward, Sample, Sampled, Scoring, Span
from workers.kernels import Spans
from workers.models.decoder import Decoder
from workers.models.layers import Batch
from workers.parallel.collectives import Collectives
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
        ranks: Collectives,
        emit: Callable[[Sampled | Copied | BaseException], None],
        prepare_step: Callable[[], None],
        grammars: Grammars,
    ) -> None:
        self._model, self._arena, self._emit = model, arena, emit
        self._ranks, self._prepare_step, self._grammars = ranks, prepare_step, grammars
        self._routes = {
            Route.WITHIN: (arena, arena),
            Route.TO_HOST: (arena, host),
            Route.FROM_HOST: (host, arena),
        }
        self._steps = ThreadPoolExecutor(1, "step")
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
        spans = [Span(0, [0], tables, lane) for lane in range(self._ranks.place.lanes)]
        self._steps.submit(self._forward, Forward(spans, 0), None).result()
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
        self._prepare_step()
        tokens: list[int] = []
        rows: list[int] = []
        for span in step.spans:
            if span.lane == self._ranks.place.lane:
                rows += range(len(tokens), len(tokens) + len(span.tokens))
            tokens += span.tokens if span.carried_from is None else [self._drawn[span.carried_from]]
        ours = [span for span in step.spans if span.lane == self._ranks.place.lane]
        batch = Batch(self._locate(ours), None if len(rows) == len(tokens) else rows)
        hidden = self._model(torch.tensor(tokens), batch)
        self._computed.append(_Computed(hidden, _starts(step.spans)))

    def _locate(self, spans: list[Span]) -> list[Spans]:
        positions = [span.start + i for span in spans for i in range(len(span.tokens))]
        rows = [torch.tensor(each, dtype=torch.int32) for each in (_starts(spans), positions)]
        groups = range(len(self._arena.layout.groups)) if spans else ()
        return [Spans(rows[0], rows[1], self._tables(spans, group)) for group in groups]

    def _tables(self, spans: list[Span], group: int) -> Tensor:
        tables = [span.tables[group] for span in spans]
        pages = np.full((len(tables), max(map(len, tables))), SCRATCH)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table
        return self._arena.locate(group, pages)

    @torch.inference_mode()
    def _sample(self, sample: Sample) -> None:
        """Every rank of the last stage has a share of the logits, and the first of them draws."""
        step, draws = self._computed.popleft(), sample.draws
        if not self._ranks.place.is_last_stage:
            return
        tokens = torch.zeros(len(draws), dtype=torch.int64)
        scores: list[Score | None] = []
        if draws:
            logits = self._model.logits(step.hidden[[step.starts[d.span + 1] - 1 for d in draws]])
            if logits is not None:
                tokens, scores = sampler.sample(logits, draws, self._grammars.mask(draws))
            self._ranks.share(tokens)
        drawn = tokens.tolist()
        self._drawn = {draw.span: token for draw, token in zip(draws, drawn, strict=True)}
        prompt_scores = [self._score(step, scoring) for scoring in sample.scorings]
        if self._ranks.place.index == 0:
            self._emit(Sampled(drawn, scores, prompt_scores))

    def _score(self, step: _Computed, scoring: Scoring) -> list[Score]:
        scores = []
        for done in range(0, len(scoring.targets), _SCORED_AT_ONCE):
            targets = torch.tensor(scoring.targets[done : done + _SCORED_AT_ONCE])
            hidden = step.hidden.narrow(0, step.starts[scoring.span] + done, len(targets))
            if (logits := self._model.logits(hidden)) is not None:
                counts = [scoring.alternatives] * len(targets)
                scores += sampler.score(logits.log_softmax(1), targets, counts)
        return scores

    def _copy(self, batch: Copy, forward: Future[None] | None) -> None:
        if forward:
            forward.result()
        for copy in batch.pages:
            source, target = self._routes[copy.route]
            if copy.lane == self._ranks.place.lane:
                target.page(copy.group, copy.target)[:] = source.page(copy.group, copy.source)
        self._emit(Copied(batch.number))


def _starts(spans: list[Span]) -> list[int]:
    return [0, *itertools.accumulate(len(span.tokens) for span in spans)]
