"""The model runner. Steps and copies each have a thread, which launches them into its stream.

Neither thread waits for a device that runs behind. Two more wait for the streams, and report.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.arena import Arena
from workers.cache.copies import Copied, Copy, Route
from workers.devices import Device, StreamEvent
from workers.engine import sampler
from workers.engine.grammar import Grammars
from workers.engine.graphs import Capture, DecodeGraphs
from workers.engine.input_buffers import Drawn, InputBuffers, first_rows
from workers.engine.steps import Compile, Compiled, Draw, Forward, PromptTargets, Sample, Sampled
from workers.engine.warmup import DummyStep
from workers.models.decoder import Decoder
from workers.parallel.collectives import Collectives
from workers.vocabulary import Vocabulary

# Logits for a whole prompt, or for every sample of a batch, would take gigabytes.
LOGITS_AT_ONCE = 128

_Launch = Future[StreamEvent | None]


@dataclass(frozen=True, slots=True)
class _Computed:
    hidden: Tensor
    starts: list[int]


class ModelRunner:
    """Calls `emit` from its threads as work ends. Work never changes after it is submitted."""

    def __init__(
        self,
        model: Decoder,
        device: Device,
        ranks: Collectives,
        emit: Callable[[Sampled | Copied | Compiled | BaseException], None],
    ) -> None:
        self._model, self._device, self._emit = model, device, emit
        self._ranks = ranks
        self._grammars: Grammars | None = None  # only on the rank that samples
        self._graphs = DecodeGraphs(ranks.parallel.settings)
        self._steps = ThreadPoolExecutor(1, "step", device.start_stream)
        self._copies = ThreadPoolExecutor(1, "copy", device.start_stream)
        self._compiles = ThreadPoolExecutor(1, "grammar")
        self._step_reports = ThreadPoolExecutor(1, "step report")
        self._copy_reports = ThreadPoolExecutor(1, "copy report")
        self._last_forward: _Launch | None = None
        self._pending_copies: dict[int, _Launch] = {}
        self._last_copied = 0
        self._computed: deque[_Computed] = deque()
        self._drawn: Drawn | None = None

    def bind(self, arena: Arena, host: Arena) -> None:
        """Call this before any work, and never while there is some."""
        self._steps.submit(self._model.bind, arena).result()
        self._buffers = InputBuffers(arena, self._ranks.parallel, self._device)
        self._routes = {
            Route.WITHIN: (arena, arena),
            Route.TO_HOST: (arena, host),
            Route.FROM_HOST: (host, arena),
        }

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Call this before any request has a grammar."""
        if self._ranks.parallel.is_last_stage and not self._ranks.parallel.index:
            self._grammars = Grammars(vocabulary, self._model.vocabulary)

    def warm_up(self, steps: Iterable[DummyStep]) -> None:
        """Run steps and report nothing. Every rank calls this, and `capture`, at once."""
        for forward, sample in steps:
            self._steps.submit(self._forward, forward, None).result()
            self._steps.submit(self._sample, sample).result()

    def capture(self, capture: Capture, longest: int) -> None:
        work = torch.inference_mode()(self._graphs.capture)
        self._steps.submit(work, self._model, self._buffers, capture, longest).result()

    def submit(self, command: Forward | Sample | Copy | Compile) -> None:
        work: Future[Any]
        match command:
            case Forward():
                copy = self._pending_copies.get(command.fence)
                work = self._last_forward = self._steps.submit(self._forward, command, copy)
            case Sample():
                work = self._steps.submit(self._sample_and_report, command)
            case Compile():
                work = self._compiles.submit(self._compile, command)
            case Copy(number):
                work = self._copies.submit(self._copy, command, self._last_forward)
                pending = {n: c for n, c in self._pending_copies.items() if n > self._last_copied}
                self._pending_copies = pending | {number: work}
        work.add_done_callback(self._report_failure)

    def close(self) -> None:
        """Once this returns, we launch nothing more."""
        self._compiles.shutdown(cancel_futures=True)
        for thread in (self._steps, self._copies, self._step_reports, self._copy_reports):
            thread.shutdown()

    def _report_failure(self, work: Future[Any]) -> None:
        if not work.cancelled() and (error := work.exception()):
            self._emit(error)

    def _when_done(self, waiter: Executor, report: Callable[[], None]) -> StreamEvent | None:
        """Report once the device has done all that this thread has launched."""
        if event := self._device.record_event():
            waiter.submit(_after, event, report).add_done_callback(self._report_failure)
        else:
            report()
        return event

    @torch.inference_mode()
    def _forward(self, step: Forward, copy: _Launch | None) -> StreamEvent | None:
        _follow(copy)
        self._device.prepare_step()
        size = self._graphs.size_for(step.spans)
        inputs = self._buffers.prepare(step.spans, self._drawn, padded_to=size)
        hidden = self._graphs.run(inputs) if size else self._model(inputs.tokens, inputs.batch())
        self._computed.append(_Computed(hidden, first_rows(step.spans)))
        return self._device.record_event()

    def _sample_and_report(self, sample: Sample) -> None:
        # UCX ignores streams, so report a step only once it has finished writing the KV cache.
        if read := self._sample(sample):
            self._when_done(self._step_reports, lambda: self._emit(read()))

    @torch.inference_mode()
    def _sample(self, sample: Sample) -> Callable[[], Sampled] | None:
        """Every rank of the last stage has a share of the logits, and the first one samples."""
        step, draws, parallel = self._computed.popleft(), sample.draws, self._ranks.parallel
        if not parallel.is_last_stage:
            return None
        tokens = torch.empty(len(draws), dtype=torch.int64, device=self._device.torch_device)
        logprobs = [self._draw(step, draws[part], tokens[part]) for part in _parts(len(draws))]
        if draws:
            self._ranks.broadcast(tokens)
        self._drawn = Drawn(tokens, {draw.span: row for row, draw in enumerate(draws)})
        prompts = [self._prompt_logprobs(step, prompt) for prompt in sample.prompt_targets]
        if parallel.index:
            return None
        drawn = self._device.download(tokens)
        return lambda: Sampled(
            drawn.tolist(),
            [each for part in logprobs if part for each in part()],
            [_joined([part() for part in prompt]) for prompt in prompts],
        )

    def _draw(self, step: _Computed, draws: list[Draw], out: Tensor) -> sampler.ReadLogprobs | None:
        rows = self._device.upload(np.array([step.starts[draw.span + 1] - 1 for draw in draws]))
        if (logits := self._model.logits(step.hidden.index_select(0, rows))) is None:
            return None
        mask = self._grammars.mask(draws) if self._grammars else None
        tokens, logprobs = sampler.sample(logits, draws, mask, self._device)
        out.copy_(tokens)
        return logprobs

    def _prompt_logprobs(self, step: _Computed, prompt: PromptTargets) -> list[sampler.ReadPacked]:
        reads = []
        for part in _parts(len(prompt.targets)):
            targets = self._device.upload(np.array(prompt.targets[part]))
            hidden = step.hidden.narrow(0, step.starts[prompt.span] + part.start, len(targets))
            if (logits := self._model.logits(hidden)) is not None:
                logprobs, top = logits.log_softmax(1), prompt.alternatives
                reads.append(sampler.pack_logprobs(logprobs, targets, top, self._device))
        return reads

    def _compile(self, command: Compile) -> None:
        if self._grammars:
            self._grammars.compile(command.grammar)
        self._emit(Compiled(command.number))

    def _copy(self, batch: Copy, forward: _Launch | None) -> StreamEvent | None:
        _follow(forward)
        for copy in batch.pages:
            source, target = self._routes[copy.route]
            if copy.dp_rank == self._ranks.parallel.dp_rank:
                page = source.page(copy.group, copy.source)
                self._device.copy(page, target.page(copy.group, copy.target))
        return self._when_done(self._copy_reports, lambda: self._copied(batch.number))

    def _copied(self, number: int) -> None:
        self._last_copied = number
        self._emit(Copied(number))


def _follow(launch: _Launch | None) -> None:
    """Put what this thread launches next after some work of the other stream."""
    if launch and (event := launch.result()):
        event.wait()


def _after(event: StreamEvent, report: Callable[[], None]) -> None:
    event.synchronize()
    report()


def _joined(parts: list[bytes | None]) -> bytes | None:
    return None if None in parts else b"".join(filter(None, parts))


def _parts(rows: int) -> list[slice]:
    return [slice(start, start + LOGITS_AT_ONCE) for start in range(0, rows, LOGITS_AT_ONCE)]
