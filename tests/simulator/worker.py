"""A worker's processes: the real engine, over a device that runs late and writes that land late."""

import dataclasses
import functools
import itertools
from collections import deque

from tests.drafting import random_plan
from tests.simulator import model
from tests.simulator.adapters import Bank, adapted
from tests.simulator.disk import Disk
from tests.simulator.fairness import Fairness
from tests.simulator.images import Tower
from tests.simulator.process import Process
from tests.simulator.sampler import Histories
from transceiver.layout import MOST_BANDS, Layout
from transceiver.messages import Reopen, Write
from workers.adapters.commands import DropAdapter, PlaceAdapter, ReadAdapter
from workers.engine.encode_loop import EncodeEngine
from workers.engine.loop import Engine
from workers.images.commands import ImageWork
from workers.kv.copies import Copied, Copy, Route
from workers.kv.disk.commands import DiskCommand
from workers.kv.sizing import size_pools
from workers.parallel.acks import Pong, Tick
from workers.parallel.state import ParallelState
from workers.protocol import Peer, WorkerInfo
from workers.quota import RUNTIME_BYTES, MemoryBudget
from workers.spec_decode.draft_passes import draft_passes
from workers.steps import (
    BandsComputed,
    Compile,
    Compiled,
    EncodeSlice,
    Forward,
    Release,
    Sample,
    Sampled,
    ints,
)

_JUNK = 7


class Rank:
    def __init__(self, place, layout, sizes):
        self.dp_rank = place.dp_rank
        self.layout = layout
        self.sizes = sizes
        self.arena = [_JUNK] * (sizes.arena_extents * layout.extent_bytes)
        self.host = [_JUNK] * (sizes.host_arena_extents * layout.extent_bytes)
        self.port = None
        self.writes = {}  # by number: the write, and how many of its parts are under way

    @staticmethod
    def wrap(event):
        return event

    def offset(self, group, page):
        extent, place = divmod(page, self.layout.pages_per_extent[group])
        return extent * self.layout.extent_bytes + place * self.layout.page_bytes[group]

    def page(self, group, page):
        start = self.offset(group, page)
        return slice(start, start + self.layout.page_bytes[group])


def agree(budgets):
    """Each rank's quota."""
    least = [min(each) for each in zip(*(budget.propose() for budget in budgets), strict=True)]
    return [budget.accept(least) for budget in budgets]


def _little_staging(sizes):
    """So that a load takes several reads, and each extent is used again at once."""
    reading = sizes.reading_extents[:3]
    writing = range(reading.stop, reading.stop + len(sizes.writing_extents[:2]))
    return dataclasses.replace(sizes, reading_extents=reading, writing_extents=writing)


def _ranks(scenario, spec):
    settings = spec.settings
    places = [ParallelState(rank, settings, model.LAYERS) for rank in range(settings.ranks)]
    groups = scenario.groups + scenario.drafter_groups
    layouts = [Layout(groups, settings.tokens_per_block, place.shard) for place in places]
    # Room for twice the quota in the fullest rank, since by default a cache takes half.
    needed = size_pools(layouts[0], settings, spec.quota_tokens, scenario.longest).arena_extents
    room = 2 * needed * max(layout.extent_bytes for layout in layouts)
    memory = RUNTIME_BYTES + room + settings.host_cache_bytes // settings.ranks
    quotas = agree(
        [MemoryBudget(layout, settings, scenario.longest, memory, 0) for layout in layouts]
    )
    return [
        Rank(place, layout, _little_staging(size_pools(layout, settings, quota, scenario.longest)))
        for place, layout, quota in zip(places, layouts, quotas, strict=True)
    ]


class EncodeWorker(Process):
    def __init__(self, world, name, spec):
        super().__init__(world, name)
        pool = world.scenario.feature_pool
        fingerprint = model.fingerprint(pool.layout)
        self.info = WorkerInfo(Peer(name, name, pool.slots), fingerprint, (), spec.settings)
        self.engine = EncodeEngine(self.info, pool)
        self.features = self.engine.features
        self._tower = Tower(self, pool, self._rng)
        self.start()

    def _carry_out(self, work):
        for command in work:
            if isinstance(command, EncodeSlice):
                self.later(command.seconds * self._rng.random(), self._tower.end_slice, command)
            else:
                self._tower.submit(command)


class Worker(Process):
    def __init__(self, world, name, spec):
        super().__init__(world, name)
        self.early_writes = 0  # of a step's first bands, while it runs
        self.overlapped_drafts = 0  # steps that took draws from one with drafts, unseen by the host
        self.paced_slices = 0
        self.waited_for_burst = set()
        self._last_forward = None
        self._spec = spec
        ranks = _ranks(world.scenario, spec)
        self.ranks = ranks
        shares = [[r for r in ranks if r.dp_rank == n] for n in range(spec.settings.dp_size)]
        self._models = [model.Paged(share, world.scenario.groups) for share in shares]
        self._drafters = [model.Paged(share, world.scenario.drafter_groups) for share in shares]
        layout = ranks[0].layout
        sizes = ranks[0].sizes
        fingerprint = model.fingerprint(layout)
        self.info = WorkerInfo(Peer(name, name, sizes.max_seq_len), fingerprint, (), spec.settings)
        pool = world.scenario.feature_pool
        self.engine = Engine(self.info, layout, sizes, pool=pool)
        self.features = self.engine.scheduler.images.features
        if world.scenario.drafts_at_random:
            scheduler = self.engine.scheduler
            scheduler._lengths.plan = functools.partial(random_plan, self._rng, scheduler.table)
        self._fairness = Fairness(self.engine.scheduler, self.engine.cache, world.scenario.is_fifo)
        self._steps = deque()
        self._copies = deque()
        self._stepping = False
        self._copying = False
        self._launched = 0  # steps, and so is the next
        self._computed = 0
        self._copied = 0  # the number of the last copy that has ended
        self._digests = deque()
        self._drawn = []
        self._rows = {}
        self._histories = Histories()
        self._compiler_free_s = 0.0
        self.bank = Bank(self, self._rng)
        for rank in ranks:
            self.open(rank)
        self._disk = Disk(world, self, self.later) if spec.settings.uses_disk else None
        self._tower = Tower(self, pool, self._rng) if pool.slots else None
        self.start()

    def _carry_out(self, work):
        for command in work:
            match command:
                case Forward() | Sample() | EncodeSlice() | PlaceAdapter() | DropAdapter():
                    self._launched += isinstance(command, Forward)
                    self._steps.append(command)
                case Copy():
                    self._copies.append((command, self._launched if command.follows_steps else 0))
                case Compile() | Release():
                    took_s = self._rng.choice([0.001, 0.001, 0.02, 0.3]) * self._rng.random()
                    self._compiler_free_s = max(self._compiler_free_s, self._clock.now) + took_s
                    self.later(self._compiler_free_s - self._clock.now, self._compile, command)
                case ReadAdapter():
                    self.bank.read(command)
                case Tick():
                    self._events_of_all(Pong(command.number))
                case Write():
                    self.early_writes += command.end_band < MOST_BANDS
                    for rank in self.ranks:
                        self.post(rank, command)
                case Reopen():
                    for rank in self.ranks:
                        self.later(self._rng.random() * 0.4, self.open, rank)
                case _ if isinstance(command, DiskCommand):
                    self._disk.submit(command)
                case _ if isinstance(command, ImageWork):
                    self._tower.submit(command)
        self.waited_for_burst.update(self.engine._kv_receiver._burst.arrived)
        self._fairness.check(self.engine.receiver.is_open, self.engine.transfers_in_flight)
        self._drive()

    def _compile(self, command):
        """Rules are compiled and released in order, on a thread that no step waits for."""
        if isinstance(command, Release):
            self._histories.compiled.remove(command.key)
        else:
            self._histories.compiled.add(command.rules.key)
            self._events_of_all(Compiled(command.number))

    def _events_of_all(self, event):
        for _ in self.ranks:
            self.receive(event)

    def _drive(self):
        """Steps run in order, and so do copies. Only their fences order the two."""
        while self._is_adapter_next():
            self.bank.move(self._steps.popleft())
        if self._steps and not self._stepping:
            step = self._steps[0]
            if isinstance(step, Sample):
                self._stepping = True
                self.later(0, self._sample)
            elif isinstance(step, EncodeSlice):
                self._stepping = True
                self.later(step.seconds * self._rng.random(), self._end_slice)
            elif step.fence <= self._copied:
                self._stepping = True
                spec = self._spec
                tokens = len(step.tokens)
                late = 12 if self._rng.random() < 0.05 else 0.5 + self._rng.random()
                bands = len(self.ranks[0].layout.band_ends) + 1 if step.watch else 1
                band_s = late * (spec.step_s + tokens * spec.token_s) / bands
                self.later(band_s, self._forward, band_s)
        if self._copies and not self._copying and self._copies[0][1] <= self._computed:
            self._copying = True
            self.later(self._rng.random() * 3 * self._spec.step_s, self._copy)

    def _is_adapter_next(self):
        is_free = self._steps and not self._stepping
        return is_free and isinstance(self._steps[0], PlaceAdapter | DropAdapter)

    def _end_slice(self):
        self._tower.end_slice(self._steps.popleft())
        self._stepping = False
        self._drive()

    def _forward(self, band_s):
        """As on a device, a row is known only by the changes that earlier steps have brought."""
        step = self._steps.popleft()
        if step.encode:
            self.paced_slices += 1
            assert len(step.tokens) == len(step.rows), "a slice beside a prefill"
            self._tower.end_slice(step.encode)
        for new in step.new_rows:
            self._rows[new.row] = new
            self._histories.start(new)
        for group, row, place, page in step.new_blocks:
            self._rows[row].block_tables[group][place:] = [page]
        if self._last_forward and self._last_forward.drafts and min(step.tokens) < 0:
            self.overlapped_drafts += 1
        self._last_forward = step
        overwritten = {} if step.watch else None
        self._digests.append((step, self._run(self._models, step, overwritten)))
        if not step.watch:
            self._end_forward()
            return
        # The model computes all its layers at once, so take back what it wrote until it is due.
        cells = [(band, rank, at, rank.arena[at]) for band, rank, at in overwritten]
        for (_, rank, at), old in overwritten.items():
            rank.arena[at] = old
        self._end_band(step, 0, cells, band_s)

    def _end_band(self, step, band, cells, band_s):
        for its_band, rank, at, new in cells:
            if its_band == band:
                rank.arena[at] = new
        if band == len(self.ranks[0].layout.band_ends):
            self._end_forward()
            return
        # It may come from another stage than `Sampled` does, and so in any order.
        self.later(self._world.network.delay_s(), self.receive, BandsComputed(step.watch, band + 1))
        self.later(band_s, self._end_band, step, band + 1, cells, band_s)

    def _end_forward(self):
        self._computed += 1
        self._stepping = False
        self._drive()

    def _run(self, models, step, overwritten=None):
        tokens = (
            token if token >= 0 else self._drawn[-1 - token] for token in step.tokens.tolist()
        )
        digests = []
        features = self._tower.read(step) if step.image_runs else {}
        adapters = self.bank.of_spans(step)
        for span, (start, count) in enumerate(
            zip(step.starts.tolist(), step.counts.tolist(), strict=True)
        ):
            row = self._rows[step.rows.item(span)]
            own = list(itertools.islice(tokens, count))
            if row.images and models is self._models:
                own = [features.get((row.row, at), token) for at, token in enumerate(own, start)]
                runs = [run for image in row.images for run in image.runs]
                is_cut = any(first < start + count < first + length for first, length in runs)
                assert not (is_cut and self._world.scenario.feature_pool.is_two_way), "a cut image"
            own = adapted(own, adapters[span])
            drafted = len(step.drafts.get(span, ()))
            digests.append(
                models[row.dp_rank].run(start, own, row.block_tables, drafted, overwritten)
            )
        return digests

    def _sample(self):
        sample = self._steps.popleft()
        (step, digests) = self._digests.popleft()
        self._drawn = []
        logprobs = {}
        for span, number, last in zip(
            sample.spans.tolist(), sample.samples.tolist(), sample.last_tokens.tolist(), strict=True
        ):
            row = self._rows[step.rows.item(span)]
            draft = step.drafts.get(span, [])
            length = step.starts.item(span) + step.counts.item(span) - len(draft)
            histories = self._histories.at_each_draw(row.row, length, last, draft)
            for depth, (digest, history) in enumerate(zip(digests[span], histories, strict=True)):
                position = length + depth - row.prompt_tokens
                logprobs[len(self._drawn)] = model.logprobs(digest)
                self._drawn.append(model.draw(digest, row.sampling, number, position, history))
        drawn = ints(self._drawn)
        drafts = self._draft(step, sample) if self._world.scenario.drafter_groups else {}
        self.receive(Sampled(drawn, logprobs, [], drafts))
        self._stepping = False
        self._drive()

    def _draft(self, step, sample):
        """It peeks at the answer, and is often wrong. Its own KV cache must be right."""
        drafts = {}
        shape = self._world.scenario.drafter_groups, self._world.scenario.block_tokens
        for each in draft_passes(step, sample, self._drawn, is_head=False):
            digests = self._run(self._drafters, each.forward)
            for draw in each.draws:
                truth = self._world.truth(self._rows[step.rows[draw.span]].request, draw.sample)
                if draw.span not in drafts and draw.length <= len(truth):
                    right = model.digests(*shape, truth)[draw.length]
                    assert digests[draw.span] == [right], "a wrong answer, by the drafter's cache"
                is_right = draw.length < len(truth) and self._rng.random() < 0.7
                self._drawn.append(truth[draw.length] if is_right else 3)
                drafts.setdefault(draw.span, []).append(self._drawn[-1])
        return drafts

    def _copy(self):
        batch, _ = self._copies.popleft()
        for rank in self.ranks:
            for copy in (copy for copy in batch.pages if copy.dp_rank == rank.dp_rank):
                source = rank.host if copy.route is Route.FROM_HOST else rank.arena
                target = rank.host if copy.route is Route.TO_HOST else rank.arena
                cells = source[rank.page(copy.group, copy.source)]
                target[rank.page(copy.group, copy.target)] = cells
        self._copied = batch.number
        self._copying = False
        self._events_of_all(Copied(batch.number))
        self._drive()
