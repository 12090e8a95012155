"""The waiting queue: one order of admission for local prefills and KV transfers alike."""

import bisect
from collections.abc import Container, Iterator
from operator import attrgetter

from workers.scheduler.sequence import Sequence, SequenceStatus

# Even a batch of one may have this many transfers open, to keep a few context workers busy.
_FEWEST_TRANSFERS_AHEAD = 4


class WaitingQueue:
    """The sequences that wait for memory or for a batch slot, in order of priority.

    A sequence may skip ahead only for a batch slot or KV blocks that the earlier one cannot use
    yet. Once a sequence has been refused blocks, no later one gets any.
    """

    def __init__(self) -> None:
        self._queue: list[Sequence] = []
        self._split_requests = 0

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._queue)

    @property
    def has_split_requests(self) -> bool:
        """Whether some sequence waits for another worker to prefill it."""
        return self._split_requests > 0

    @property
    def has_answers(self) -> bool:
        """Whether some sequence's answer has begun."""
        return bool(self._queue) and self._queue[0].has_begun

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._queue, sequence, key=attrgetter("priority"))
        self._split_requests += sequence.prefiller is not None

    def remove(self, sequence: Sequence) -> None:
        self._queue.remove(sequence)
        self._split_requests -= sequence.prefiller is not None

    def for_batch(self, uncompiled: Container[bytes]) -> Iterator[Sequence]:
        """Those that may be offered a batch slot. The caller may change the queue meanwhile.

        `uncompiled` has the keys of the rules that are not ready.
        """
        memory_is_short = False
        for sequence in self._queue.copy():
            is_local = sequence.prefiller is None
            is_loading = sequence.status is SequenceStatus.LOADING
            has_rules = sequence.request.sampling.rules.key not in uncompiled
            may_have_blocks = sequence.lease or not memory_is_short
            if is_local and has_rules and may_have_blocks and not is_loading:
                yield sequence
            memory_is_short |= sequence.status is SequenceStatus.BLOCKED

    def next_to_receive(
        self,
        running: list[Sequence],
        pausable: list[Sequence],
        receiving: list[Sequence],
        batch_slots: int,
    ) -> Sequence | None:
        """The sequence whose KV transfer may begin now, beside those that are `receiving`.

        Transfers run ahead of the free slots, so that the batch refills at once. That stops while
        an earlier request has yet to be prefilled here, since they would take its slot. Of
        the `running` ones, only the `pausable` can lose theirs.
        """
        ahead: list[Sequence] = []
        for sequence in self._queue:
            if sequence.prefiller is not None:
                break
            if sequence.status is SequenceStatus.BLOCKED:
                return None
            ahead.append(sequence)
        else:
            return None
        if sequence.has_begun:
            return sequence  # A stream that migrates here must not wait for other prompts.

        standing = sequence.request.standing
        earlier_prompt_runs = any(each.request.standing <= standing for each in pausable)
        earlier_prefill_waits = not all(each.lease and each.has_begun for each in ahead)
        if earlier_prompt_runs or earlier_prefill_waits:
            claimed = sum(len(each.samples) for each in running + ahead + receiving)
            has_room = claimed + len(sequence.samples) <= batch_slots
        else:
            has_room = len(receiving) + len(ahead) < max(_FEWEST_TRANSFERS_AHEAD, batch_slots)
        return sequence if has_room else None
