"""The executor carries out the engine's commands on a rank, with a `ModelRunner` for each model.

Steps and copies each have a thread, which launches them into its stream. Neither thread waits for a
device that runs behind. Two more wait for the streams, and report.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.adapters.bank import AdapterBank
from workers.adapters.commands import (
    AdapterCommand,
    AdapterRead,
    DropAdapter,
    PlaceAdapter,
    ReadAdapter,
)
from workers.arena import Arena
from workers.devices import Device, StreamEvent
from workers.devices.cpu import prefault
from workers.experts.commands import ExpertCommand, ExpertCounts
from workers.kv.copies import Copied, Copy, Route
from workers.kv.prefault import Prefault
from workers.models.decoder import Decoder
from workers.parallel.collectives import Collectives
from workers.protocol import NO_TOKEN, Finish
from workers.runner.adapted_runner import AdaptedRunner
from workers.runner.band_reports import BandReports
from workers.runner.batch import PersistentBatch
from workers.runner.draws import hidden_rows
from workers.runner.graphs import Capture
from workers.runner.image_feed import ImageFeed
from workers.runner.masker import Masker
from workers.runner.model_runner import ModelRunner, logit_parts
from workers.runner.sampler import Prepared, Sampler, pack_logprobs
from workers.runner.warmup import DummyStep, with_adapters
from workers.settings import TransferMode
from workers.spec_decode.draft_passes import Draw, draft_passes
from workers.spec_decode.models import DraftModel
from workers.steps import (
    MOST_SAMPLES,
    BandsComputed,
    Compile,
    Compiled,
    Forward,
    PromptTargets,
    Release,
    Sample,
    Sampled,
    SampledShare,
    draft_lengths,
)
from workers.vocabulary import Vocabulary

Command = Forward | Sample | Copy | Prefault | Compile | Release | ExpertCommand | AdapterCommand
Reply = Sampled | SampledShare | BandsComputed | Copied | Compiled | ExpertCounts | AdapterRead
_Launch = Future[StreamEvent | None]


class Executor:
    """Calls `emit` from its threads as work ends. Work never changes after it is submitted."""

    def __init__(
        self,
        model: Decoder,
        drafter: DraftModel | None,
        device: Device,
        ranks: Collectives,
        emit: Callable[[Reply | BaseException], None],
    ) -> None:
        self.images: ImageFeed | None = None  # for a model that reads them; set it before `bind`
        self.adapters: AdapterBank | None = None  # if they are enabled; likewise
        self._model = model
        self._drafter = drafter
        self._device = device
        self._emit = emit
        self._ranks = ranks
        parallel = ranks.parallel
        slots = parallel.settings.batch_slots
        # Every rank of the last stage has a share of the logits, and the first one samples.
        samples = parallel.is_last_stage and not parallel.index
        self._sampler = Sampler(slots, model.vocabulary, device) if samples else None
        self._sampled = torch.empty(
            slots * MOST_SAMPLES, dtype=torch.int32, device=device.torch_device
        )
        self._steps = ThreadPoolExecutor(1, "step", device.start_stream)
        self._copies = ThreadPoolExecutor(1, "copy", device.start_stream)
        self._compiles = ThreadPoolExecutor(1, "grammar")
        self._adapter_reads = ThreadPoolExecutor(1, "adapter")
        self._step_reports = ThreadPoolExecutor(1, "step report")
        self._copy_reports = ThreadPoolExecutor(1, "copy report")
        self._last_forward: _Launch | None = None
        self._pending_copies: dict[int, _Launch] = {}
        self._last_copied = 0
        self._computed: deque[tuple[Forward, Tensor]] = deque()  # each with its hidden states

    def bind(self, arena: Arena, host: Arena, longest: int) -> None:
        """Call this before any work, and never while there is some."""
        arguments = arena, self._ranks.parallel, self._device, longest, self._sampled
        batch = self._steps.submit(PersistentBatch, *arguments).result()
        self._runners: list[ModelRunner] = []  # the target's, and then any draft model's
        settings = self._ranks.parallel.settings
        sends_bands = settings.transfer_mode is TransferMode.ASYNC and arena.layout.band_ends
        reports = BandReports(arena.layout, self._device, self._report_bands)
        for model in filter(None, (self._model, self._drafter)):
            self._steps.submit(model.bind, arena).result()
            # A draft model's layers come last, and leave when the step has ended.
            bands = reports if sends_bands and model is self._model else None
            parts = model, batch, self._sampler, self._device, settings, bands
            # A draft is only a guess, so a draft model does without adapters.
            if self.adapters and model is self._model:
                runner = self._steps.submit(AdaptedRunner, *parts, self.adapters).result()
                self._runners.append(runner)
            else:
                self._runners.append(ModelRunner(*parts))
        if self.images:
            self._runners[0].images = self.images
            batch.rope_shifts = self._steps.submit(self.images.new_rope_shifts).result()
        self._arena = arena
        self._routes = {
            Route.WITHIN: (arena, arena),
            Route.TO_HOST: (arena, host),
            Route.FROM_HOST: (host, arena),
        }

    @property
    def step_thread(self) -> ThreadPoolExecutor:
        """What is submitted to it runs between steps."""
        return self._steps

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Call this before any request masks tokens."""
        if self._sampler:
            self._sampler.masker = Masker(vocabulary, self._model.vocabulary)

    def warm_up(self, steps: Iterable[DummyStep]) -> None:
        """Run steps and report nothing. Every rank calls this, and `capture`, at once."""
        for forward, sample in steps:
            for each in (forward, with_adapters(forward)) if self.adapters else (forward,):
                self._steps.submit(self._forward, each, None).result()
                self._steps.submit(self._sample, sample).result()

    def probe(self, steps: Iterable[DummyStep]) -> list[int]:
        """Like `warm_up`, but the rank that samples returns the tokens."""
        tokens = []
        for forward, sample in steps:
            self._steps.submit(self._forward, forward, None).result()
            read = self._steps.submit(self._sample, sample).result()
            if event := self._steps.submit(self._device.record_event).result():
                event.synchronize()
            if read:
                tokens += read().tokens.tolist()
        return tokens

    def capture(self, capture: Capture, longest: int) -> None:
        for each in self._runners:
            self._steps.submit(torch.inference_mode()(each.capture), capture, longest).result()

    def submit(self, command: Command) -> None:
        work: Future[Any]
        match command:
            case Forward():
                copy = self._pending_copies.get(command.fence)
                self._last_forward = self._steps.submit(self._forward, command, copy)
                work = self._last_forward
            case Sample():
                work = self._steps.submit(self._sample_and_report, command)
            case Prefault():
                work = self._steps.submit(self._prefault, command)
            case Compile():
                work = self._compiles.submit(self._compile, command)
            case Release():
                work = self._compiles.submit(self._release, command)
            case ReadAdapter():
                work = self._adapter_reads.submit(self._read_adapter, command)
            case PlaceAdapter() | DropAdapter():
                work = self._steps.submit(self._move_adapter, command)
            case Copy(number):
                forward = self._last_forward if command.follows_steps else None
                work = self._copies.submit(self._copy, command, forward)
                pending = {n: c for n, c in self._pending_copies.items() if n > self._last_copied}
                self._pending_copies = pending | {number: work}
        work.add_done_callback(self._report_failure)

    def close(self) -> None:
        """Once this returns, we launch nothing more."""
        self._compiles.shutdown(cancel_futures=True)
        self._adapter_reads.shutdown(cancel_futures=True)
        for thread in (self._steps, self._copies, self._step_reports, self._copy_reports):
            thread.shutdown()

    def _report_failure(self, work: Future[Any]) -> None:
        if not work.cancelled() and (error := work.exception()):
            self._emit(error)

    def _when_done(
        self, waiter: ThreadPoolExecutor, report: Callable[[], None]
    ) -> StreamEvent | None:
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
        if self._sampler and step.new_rows:
            self._sampler.add(step.new_rows)
        self._computed.append((step, self._runners[0].forward(step)))
        return self._device.record_event()

    def _report_bands(self, event: BandsComputed) -> None:
        # A sublayer ends with an all-reduce, so the first rank of a stage speaks for all of them.
        if self._ranks.parallel.index == 0:
            self._when_done(self._step_reports, lambda: self._emit(event))

    def _sample_and_report(self, sample: Sample) -> None:
        # UCX ignores streams, so report a step only once it has finished writing the KV cache.
        if read := self._sample(sample):
            self._when_done(self._step_reports, lambda: self._emit(read()))

    @torch.inference_mode()
    def _sample(self, sample: Sample) -> Callable[[], Sampled] | None:
        step, hidden = self._computed.popleft()
        if not self._ranks.parallel.is_last_stage:
            return None
        rows = hidden_rows(step.counts, draft_lengths(step), sample.spans)
        tokens = self._sampled[: len(rows)]
        logprobs = {}
        failures: dict[int, Finish] = {}
        if len(rows):
            prepared = self._sampler.prepare(step, sample) if self._sampler else None
            failures = prepared.failures if prepared else {}
            logprobs = self._runners[0].draw(hidden, rows, prepared, tokens)
            self._ranks.broadcast(tokens)
        prompts = [
            self._prompt_logprobs(hidden, int(step.counts[: each.span].sum()), each)
            for each in sample.prompt_targets
        ]
        draws = self._draft(self._drafter, step, sample, hidden, tokens) if self._drafter else []
        if not self._sampler:
            return None
        on_host = self._device.download(self._sampled[: len(rows) + len(draws)])

        def read() -> Sampled:
            drawn = on_host.numpy().astype(np.int64)
            drafts: dict[int, list[int]] = {}
            for draw, token in zip(draws, drawn[len(rows) :].tolist(), strict=True):
                drafts.setdefault(draw.span, []).append(token)
            for index in failures:
                drawn[index] = NO_TOKEN
            return Sampled(
                drawn[: len(rows)],
                {start + n: each for start, get in logprobs.items() for n, each in get().items()},
                [_joined([part() for part in prompt]) for prompt in prompts],
                drafts,
                failures,
            )

        return read

    def _draft(
        self, model: DraftModel, step: Forward, sample: Sample, hidden: Tensor, tokens: Tensor
    ) -> list[Draw]:
        """Its draws follow the target's among the sampled tokens. The host waits only for those."""
        drawn = self._device.download(tokens if step.drafts else tokens[:0])
        draws: list[Draw] = []
        if step.drafts and (event := self._device.record_event()):
            event.synchronize()
        for each in draft_passes(step, sample, drawn.tolist(), model.IS_HEAD):
            if model.IS_HEAD:
                sources = self._device.upload(np.array(each.sources))
                model.read(hidden.index_select(0, sources), is_targets=not draws)
            hidden = self._runners[1].forward(each.forward)
            if each.draws:
                facts = np.array([(step.rows[d.span], d.sample, d.length) for d in each.draws])
                prepared = Prepared(self._sampler.draws(*facts.T.copy())) if self._sampler else None
                out = self._sampled[each.first :][: len(facts)]
                self._runners[1].draw(hidden, np.array(each.rows), prepared, out, reports=False)
                self._ranks.broadcast(out)
                draws += each.draws
        return draws

    def _prompt_logprobs(
        self, hidden: Tensor, first_row: int, prompt: PromptTargets
    ) -> list[Callable[[], bytes | None]]:
        reads = []
        rows = self._device.upload(first_row + np.arange(len(prompt.targets), dtype=np.int32))
        for part in logit_parts(len(prompt.targets)):
            targets = self._device.upload(np.array(prompt.targets[part]))
            if (logits := self._runners[0].logits(hidden, rows[part])) is not None:
                logprobs = logits.log_softmax(1)
                reads.append(pack_logprobs(logprobs, targets, prompt.alternatives, self._device))
        return reads

    def _prefault(self, command: Prefault) -> None:
        if command.dp_rank == self._ranks.parallel.dp_rank:
            for page in command.pages:
                prefault(self._arena.page(command.group, page))

    def _compile(self, command: Compile) -> None:
        if self._sampler and self._sampler.masker:
            self._sampler.masker.compile(command)
        self._emit(Compiled(command.number))

    def _release(self, command: Release) -> None:
        if self._sampler and self._sampler.masker:
            self._sampler.masker.release(command.key)

    def _read_adapter(self, command: ReadAdapter) -> None:
        assert self.adapters is not None
        self._emit(self.adapters.read(command))

    @torch.inference_mode()
    def _move_adapter(self, command: PlaceAdapter | DropAdapter) -> None:
        assert self.adapters is not None
        if isinstance(command, PlaceAdapter):
            self.adapters.place(command)
        else:
            self.adapters.drop(command.number)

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
