"""Gives sequences the features of the images that they have yet to prefill.

A sequence *claims* the features of all its images that end after its cached prefix. It is `LOADING`
until they are all there, and only then gets its KV blocks. So no running sequence ever waits for an
image, and an image whose blocks are cached is not encoded. A claim is met whole or not at all, so
two sequences cannot each hold a part of what the other needs.

Encoding is paced like prefill. A step of streams has either a prompt's chunk, or a slice of
encoding that takes as long. `workers/engine/images.py` decides what is encoded, and where.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from workers.images.cache import FeatureCache, FeaturePool, Features
from workers.images.local import LocalEncoder
from workers.kv.manager import KVCacheManager
from workers.protocol import Image, Request
from workers.scheduler.cost import CostModel
from workers.scheduler.rows import RowTable
from workers.scheduler.sequence import Sequence, SequenceStatus
from workers.scheduler.step import Step
from workers.steps import ImageRun, Ints


@dataclass(slots=True)
class _Claim:
    images: list[tuple[bytes, Image]]  # each with its key
    held: dict[bytes, Features] = field(default_factory=dict)  # by key; none until there is room
    is_waiting: bool = False

    @property
    def is_met(self) -> bool:
        return bool(self.held) and all(each.is_ready for each in self.held.values())


class ImageSupply:
    def __init__(
        self,
        pool: FeaturePool,
        table: RowTable,
        cache: KVCacheManager,
        costs: CostModel,
        device: str,
    ) -> None:
        self.features = FeatureCache(pool.slots)
        self.encoder = LocalEncoder(self.features, device)
        self.claims: dict[Sequence, _Claim] = {}
        self.unclaimed: list[Sequence] = []  # that have yet to find out how much is cached
        self.next_encoded: Sequence | None = None  # the first in line for this worker's tower
        self._pool = pool
        self._table = table
        self._cache = cache
        self._costs = costs
        self._is_short_of_slots = False

    def check(self, request: Request) -> None:
        """Raises `ValueError` for a request whose images this worker could never prefill."""
        if sum(image.tokens for image in request.images) > self._pool.slots:
            raise ValueError("the model has no vision tower")
        if not all(map(self._cache.fits_in_one_step, self._unbroken(request))):
            raise ValueError("an image is too large for the KV cache")

    def add(self, sequence: Sequence) -> None:
        sequence.prefix.unbroken = self._unbroken(sequence.request)
        if sequence.request.images and sequence.prefiller is None:
            self.unclaimed.append(sequence)

    def update(self) -> None:
        """Make and meet claims in order, and wake the sequences whose features have come."""
        for sequence, claim in list(self.claims.items()):
            if sequence.is_finished:
                self._drop(sequence)
            elif any(each.is_lost for each in claim.held.values()):
                self._let_go(claim)
        self._is_short_of_slots = False
        for sequence, claim in self._waiting():
            self._hold(sequence, claim)
            if claim.is_met:
                claim.is_waiting = False
                sequence.become(SequenceStatus.WAITING)
        self._claim_early()

    def has_features(self, sequence: Sequence, start: int) -> bool:
        """Whether it can prefill from `start`. If not, it is `LOADING` until it can."""
        request = sequence.request
        needed = [image for image in request.images if image.stop > start]
        if sequence in self.claims:
            if len(needed) == len(self.claims[sequence].images):
                return True
            self._drop(sequence)
        if not needed:
            return True
        claim = _Claim([(self._cache.image_key(each, request.salt), each) for each in needed])
        self.claims[sequence] = claim
        self._hold(sequence, claim)
        if not claim.is_met:
            claim.is_waiting = True
            sequence.become(SequenceStatus.LOADING)
        return not claim.is_waiting

    def lacking(self) -> Iterator[tuple[Sequence, Image, Features]]:
        """The features that have slots and are not there yet, in the order of their sequences."""
        for sequence, claim in self._waiting():
            for key, image in claim.images if claim.held else ():
                if not claim.held[key].is_ready:
                    yield sequence, image, claim.held[key]

    def holds_up(self, sequence: Sequence) -> bool:
        """Whether an earlier sequence's image is to have this worker's time for prefill."""
        return self.next_encoded is not None and self.next_encoded.priority < sequence.priority

    def keep_runs_whole(self, rows: Ints, counts: Ints) -> tuple[Ints, Ints]:
        """With two-way attention, a span cannot end inside a run of placeholders.

        It ends before the run instead. If that leaves nothing, one span of the step may take the
        whole run, even past the token budget. So a step may have over `max_num_tokens`.
        """
        may_grow = True
        for span, sequence in self._claimants_in(rows):
            start = self._table.scheduled_of(sequence)
            stop = start + counts.item(span)
            if run := sequence.prefix.run_around(stop):
                grows = may_grow and run.start <= start
                may_grow &= not grows
                counts[span] = max(0, (run.stop if grows else run.start) - start)
        return rows[counts > 0], counts[counts > 0]

    def add_to(self, step: Step) -> None:
        """Give a step its placeholders' features or, if it has no prefill, a slice of encoding."""
        runs = []
        for span, sequence in self._claimants_in(step.rows):
            claim = self.claims[sequence]
            row = step.rows.item(span)
            positions = range(step.forward.starts.item(span), step.stops.item(span))
            for key, image in claim.images:
                if parts := list(_runs_within(image, claim.held[key], row, positions)):
                    runs += parts
                    step.features += (claim.held[key],)
                    self.features.hold(claim.held[key])
            if positions.stop >= claim.images[-1][1].stop:
                self._drop(sequence)
        step.forward = replace(step.forward, image_runs=runs)
        if runs:
            step.only_decodes = False
        elif self.encoder.wants_slice and step.only_decodes:
            # Drafts would want the same spare time. A recurrent model also replays the accepted
            # ones, so that no later step would be free for a slice either.
            step.only_decodes = False
            if len(step.forward.tokens) == len(step.rows):
                self._add_slice(step)

    def _unbroken(self, request: Request) -> list[range]:
        images = request.images if self._pool.is_two_way else ()
        return [range(start, start + count) for image in images for start, count in image.runs]

    def _add_slice(self, step: Step) -> None:
        """Until a decode step has been timed, there is nothing to pace a slice by."""
        if not self._costs.decode_step_s:
            return
        decode_s = self._costs.cost.step_s(len(step.rows), int(step.forward.starts.sum()))
        spare_s = self._costs.slowest_step_s(decode_s) - decode_s
        step.forward = replace(step.forward, encode=self.encoder.next_slice(spare_s))

    def _claim_early(self) -> None:
        """An encode worker can begin long before the sequence's turn to prefill has come."""
        unclaimed = sorted(self.unclaimed, key=lambda each: each.priority)
        self.unclaimed = []
        for sequence in unclaimed:
            if sequence.is_finished or sequence.lease or sequence in self.claims:
                continue
            if sequence.sources or sequence.status is SequenceStatus.LOADING:
                self.unclaimed.append(sequence)  # A peer or the disk may have its images' blocks.
            elif sequence.needs_prompt_logprobs:
                self.has_features(sequence, 0)
            else:
                cached_blocks = self._cache.cached_blocks(sequence.prefix)
                self.has_features(sequence, cached_blocks * self._cache.block_tokens)

    def _waiting(self) -> list[tuple[Sequence, _Claim]]:
        waiting = [(each, claim) for each, claim in self.claims.items() if claim.is_waiting]
        return sorted(waiting, key=lambda each: each[0].priority)

    def _claimants_in(self, rows: Ints) -> list[tuple[int, Sequence]]:
        """The spans whose sequences have claims, in order."""
        is_claimant = np.isin(rows, [each.row for each in self.claims if each.row is not None])
        spans = is_claimant.nonzero()[0].tolist()
        return [(span, self._table.sequence[rows[span]]) for span in spans]

    def _hold(self, sequence: Sequence, claim: _Claim) -> None:
        """Once a claim has been refused, no later one gets any slots."""
        if claim.held or self._is_short_of_slots:
            return
        sizes = {key: image.tokens for key, image in claim.images}
        held = self.features.hold_all(sizes)
        while held is None and (later := self._next_to_give_way(sequence)):
            self._drop(later)
            self.unclaimed.append(later)
            held = self.features.hold_all(sizes)
        claim.held = held or {}
        self._is_short_of_slots = not claim.held

    def _next_to_give_way(self, earlier: Sequence) -> Sequence | None:
        """The last of the later sequences that have their features, but no KV blocks yet.

        Blocks go in order, so it might get none until `earlier` has run.
        """
        met = [each for each, claim in self.claims.items() if not claim.is_waiting]
        later = [each for each in met if each.lease is None and each.priority > earlier.priority]
        return max(later, key=lambda each: each.priority, default=None)

    def _let_go(self, claim: _Claim) -> None:
        for features in claim.held.values():
            self.features.release(features)
        claim.held = {}

    def _drop(self, sequence: Sequence) -> None:
        self._let_go(self.claims.pop(sequence))


def _runs_within(
    image: Image, features: Features, row: int, positions: range
) -> Iterator[ImageRun]:
    earlier_tokens = 0
    for start, count in image.runs:
        first = max(start, positions.start)
        end = min(start + count, positions.stop)
        if first < end:
            slots = features.slots[earlier_tokens + first - start :][: end - first]
            yield ImageRun(row, first, slots)
        earlier_tokens += count
