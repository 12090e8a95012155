"""The scheduler's waiting queue: one admission order for local prefills and KV transfers alike."""

import bisect
from collections.abc import Container, Iterator
from operator import attrgetter

from workers.engine.sequence import Sequence, SequenceStatus

# Even a batch of one keeps a few context workers busy.
_MIN_LOOKAHEAD = 4


class WaitingQueue:
    """The sequences that wait for memory or for a batch slot, in order of priority.

    A sequence may skip ahead only for a batch slot or KV blocks that the earlier one cannot use
    yet. Once a sequence has been refused blocks, no later one gets any.
    """

    def __init__(self) -> None:
        self._queue: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._queue)

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._queue, sequence, key=attrgetter("priority"))

    def remove(self, sequence: Sequence) -> None:
        self._queue.remove(sequence)

    def latest_prompt(self) -> Sequence | None:
        """Of those with no token yet, the last to have arrived."""
        return self._queue[-1] if self._queue and not self._queue[-1].position else None

    def for_batch(self, uncompiled: Container[bytes]) -> Iterator[Sequence]:
        """Those that may be offered a batch slot. The caller may change the queue meanwhile.

        `uncompiled` has the keys of the rules that are not ready.
        """
        memory_is_short = False
        for sequence in self._queue.copy():
            is_local = sequence.prefiller is None
            has_rules = sequence.request.sampling.rules.key not in uncompiled
            if is_local and has_rules and (sequence.lease or not memory_is_short):
                yield sequence
            memory_is_short |= sequence.status is SequenceStatus.BLOCKED

    def next_to_receive(
        self, running: list[Sequence], receiving: list[int], batch_slots: int
    ) -> Sequence | None:
        """The sequence whose KV transfer may begin now. `receiving` has each transfer's samples.

        Transfers run ahead of the free slots, so that the batch refills at once. That stops while
        an earlier request has yet to be prefilled here, since they would take its slot.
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
        if sequence.position:
            return sequence  # A stream that migrates here must not wait for other prompts.
        order = sequence.request.order
        prefilling = any(not s.position and s.request.order <= order for s in running)
        if prefilling or not all(s.lease and s.position for s in ahead):
            claimed = sum(len(s.samples) for s in running + ahead) + sum(receiving)
            return sequence if claimed + len(sequence.samples) <= batch_slots else None
        return sequence if len(receiving) + len(ahead) < max(_MIN_LOOKAHEAD, batch_slots) else None
