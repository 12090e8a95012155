"""The health monitor: follows each worker from joining to exit, and tells the others if it fails.

Silence is counted in ticks, not by a clock, so a router that was itself paused blames no one.
"""

import itertools
import logging

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.registry import WorkerHandle
from workers.protocol import PING_S, PeerGone, PeerSilent, Ping, Post, Report, Status, ToWorker

log = logging.getLogger(__name__)


class HealthMonitor:
    """Each method returns the messages to send. Whoever runs the workers must end the dead ones."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._registry = dispatcher, dispatcher.registry
        self._living: dict[str, WorkerHandle] = {}  # by incarnation
        self._pings = itertools.count()

    def join(self, worker: WorkerHandle) -> list[Post]:
        self._registry.workers[worker.id] = self._living[worker.peer.incarnation] = worker
        return self._dispatcher.reassign()

    def receive(self, report: Report) -> list[Post]:
        if worker := self._living.get(report.incarnation):
            worker.status, worker.unreached = report.status, report.unreached
            for key, cached in report.cached.items():
                (worker.cached.add if cached else worker.cached.discard)(key)
            if report.pong or report.tokens:
                worker.quiet_s, worker.silent = 0.0, False
        return self._dispatcher.receive(report)

    def tick(self) -> list[Post]:
        """Call this every `PING_S`."""
        settings, workers = self._registry.settings, list(self._living.values())
        pings, lost = self._broadcast(Ping(next(self._pings))), []
        missed = {name for worker in workers if worker.is_responsive for name in worker.unreached}
        for worker in workers:
            # Blocks granted to a sender across a partition stay in quarantine until it has exited.
            worker.missed_s = worker.missed_s + PING_S if worker.peer.incarnation in missed else 0
            if worker.missed_s >= settings.replace_after_s:
                log.warning("%s is out of another worker's reach", worker.id)
                lost += self._mark_dead(worker)
            elif worker.quiet_s >= settings.replace_after_s or (worker.draining and _idle(worker)):
                lost += self._mark_dead(worker)
            elif worker.quiet_s >= settings.suspect_after_s and not worker.silent:
                log.warning("%s has not answered for %g s", worker.id, worker.quiet_s)
                worker.silent = True
                lost.append(worker)
            worker.quiet_s += PING_S
        # Mark all the lost workers first, so that no request fails over to another lost one.
        return pings + self._fail_over(lost) + self._dispatcher.tick()

    def drain(self, worker: WorkerHandle) -> list[Post]:
        """Migrate its streams to others. It is given up once it has nothing left to do."""
        worker.draining = True
        return self._dispatcher.evacuate(worker)

    def give_up(self, worker: WorkerHandle) -> list[Post]:
        return self._fail_over(self._mark_dead(worker))

    def confirm_exit(self, worker: WorkerHandle) -> list[Post]:
        """Its processes have exited, or its machine is out of reach for good."""
        return self.give_up(worker) + self._broadcast(PeerGone(worker.peer))

    def _mark_dead(self, worker: WorkerHandle) -> list[WorkerHandle]:
        """Returns it, unless it was dead already."""
        if not self._living.pop(worker.peer.incarnation, None):
            return []
        worker.dead, worker.status = True, Status()
        return [worker]

    def _fail_over(self, lost: list[WorkerHandle]) -> list[Post]:
        posts = []
        for worker in lost:
            posts += self._broadcast(PeerSilent(worker.peer), but=worker)
            posts += self._dispatcher.evacuate(worker)
        return posts

    def _broadcast(self, message: ToWorker, but: WorkerHandle | None = None) -> list[Post]:
        return [Post(worker.peer, message) for worker in self._living.values() if worker is not but]


def _idle(worker: WorkerHandle) -> bool:
    return not (worker.streams or worker.prefill_tokens or worker.status.transfers_in_flight)
