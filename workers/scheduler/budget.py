"""The token budget: how many tokens each running sequence computes in the next step."""

import math

import numpy as np

from workers.kv.manager import KVCacheManager
from workers.scheduler.cost import CostModel
from workers.scheduler.requests import Requests
from workers.scheduler.rows import NOT_PENDING
from workers.scheduler.sequence import Sequence
from workers.settings import WorkerSettings
from workers.steps import Ints

# After a light tenant's prompt, so many steps stay short, so that its next one waits little.
_SHORT_STEPS = 1000
_SHORT_SHARE = 1 / 8  # of `max_num_tokens`. That still fills the device.


class TokenBudget:
    def __init__(
        self, requests: Requests, cache: KVCacheManager, costs: CostModel, settings: WorkerSettings
    ) -> None:
        self.max_num_tokens = settings.max_num_tokens
        self._table = requests.table
        self._waiting = requests.waiting
        self._cache = cache
        self._costs = costs
        self._stages = settings.pipeline_parallel
        self._short_steps = 0

    def note_arrival(self, sequence: Sequence) -> None:
        if sequence.is_light_prompt:
            self._short_steps = _SHORT_STEPS

    def note_step(self) -> None:
        self._short_steps = max(0, self._short_steps - 1)

    def for_prefill(self, prefills: list[Sequence], expects_stream: bool) -> int:
        """How many tokens these prefills may add to a step that still meets the ITL goal.

        With `expects_stream`, a KV transfer will soon bring a stream, so steps are short already.
        """
        table = self._table
        decoding = len(table.running) - len(prefills)
        if not decoding and not expects_stream:
            return self._for_prefill_alone(prefills)
        starts = [table.scheduled_of(sequence) for sequence in prefills]
        context = int(table.scheduled[table.running_rows].sum()) - sum(starts)
        return self._costs.prefill_tokens(max(1, decoding), context, max(starts, default=0))

    def divide(self, expects_stream: bool) -> tuple[Ints, Ints]:
        """The rows of the next step, in the router's order, and how many tokens each gets.

        Each gets one token. What is left goes to answers that are behind, and then to prefills.
        """
        table = self._table
        rows = table.running_rows
        wanted = (table.length - table.scheduled + (table.pending != NOT_PENDING))[rows]
        if self._cache.copies.is_busy:
            self._leave_out_unloaded(rows, wanted)
        if self._stages > 1:
            self._keep_one_micro_batch(wanted)
        if np.count_nonzero(wanted) < len(rows):
            rows = rows[wanted > 0]
            wanted = wanted[wanted > 0]
        if longer_spans := (wanted > 1).nonzero()[0].tolist():
            return rows, self._share_spare_tokens(rows, longer_spans, expects_stream)
        return rows, wanted

    def _for_prefill_alone(self, prefills: list[Sequence]) -> int:
        if not self._short_steps:
            usual = self.max_num_tokens
        else:
            usual = math.ceil(_SHORT_SHARE * self.max_num_tokens)
        # The light tenant's own prompt is not cut.
        light = [each for each in prefills if each.is_light_prompt]
        return max(usual, sum(map(self._table.unscheduled_of, light)))

    def _leave_out_unloaded(self, rows: Ints, wanted: Ints) -> None:
        """A sequence whose cached prefix is still being copied in would stall the whole step."""
        table = self._table
        is_copying = table.fence[rows] > self._cache.copies.finished
        for index in is_copying.nonzero()[0].tolist():
            sequence = table.running[index]
            if table.scheduled_of(sequence) == sequence.cached_tokens:
                wanted[index] = 0

    def _keep_one_micro_batch(self, wanted: Ints) -> None:
        """Decodes are divided into a micro-batch for each pipeline stage, so that none idles."""
        sequences = min(len(self._table.running) + len(self._waiting), self._table.size)
        decodes = (wanted == 1).nonzero()[0]
        wanted[decodes[math.ceil(sequences / self._stages) :]] = 0

    def _share_spare_tokens(self, rows: Ints, spans: list[int], expects_stream: bool) -> Ints:
        """Each row's count of tokens. `spans` are those that want more than one."""
        table = self._table
        counts = np.ones(len(rows), np.int64)
        spare = self.max_num_tokens - len(rows)
        prefill_tokens = self.for_prefill(table.prefills(), expects_stream)
        claims = []
        for span in spans:
            sequence = table.sequence[rows[span]]
            claims.append((table.is_prefilling(sequence), sequence.priority, span, sequence))
        for is_prefilling, _, span, sequence in sorted(claims):
            count = min(table.unscheduled_of(sequence), 1 + spare)
            if is_prefilling:
                count = max(1, min(count, prefill_tokens))
                prefill_tokens -= count
            counts[span] = count
            spare -= count - 1
        return counts
