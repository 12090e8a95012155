"""Makes the streams of a burst of prompts begin together.

On one machine's CPU, a generation worker that begins to decode takes its cores back from the
context worker. For the first stream of a burst, that would halve the speed of all the other
prefills. So the router marks such requests, and those whose KV cache has come wait for the rest.
"""

from collections.abc import Iterable

from workers.protocol import Token
from workers.scheduler.scheduler import Scheduler
from workers.scheduler.sequence import Sequence


class Burst:
    """A sequence that waits here is still `RECEIVING`. So its worker counts as having no work."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.arrived: dict[Sequence, list[Token]] = {}  # each with its samples' first tokens
        self._scheduler = scheduler

    def take_due(self, receiving: Iterable[Sequence], now: float) -> dict[Sequence, list[Token]]:
        """The sequences that may begin to decode now: all that are held here, or none.

        `receiving` are the sequences whose KV cache is still on its way.
        """
        if not self.arrived or self._should_wait(receiving, now):
            return {}
        due = self.arrived
        self.arrived = {}
        return due

    def _should_wait(self, receiving: Iterable[Sequence], now: float) -> bool:
        has_other_work = self._scheduler.running or self._scheduler.waiting
        may_all_wait = all(now < each.burst_ends_s for each in self.arrived)
        to_come = [each for each in receiving if now < each.burst_ends_s and not each.is_finished]
        # No request waits for a prompt that its client has made less urgent.
        most_urgent = min(each.request.standing.priority for each in self.arrived)
        awaits_more = any(each.request.standing.priority <= most_urgent for each in to_come)
        return awaits_more and may_all_wait and not has_other_work
