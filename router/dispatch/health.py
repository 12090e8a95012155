"""The health monitor: follows each worker from joining to exit, and tells the others if it fails.

Silence is counted in ticks, not by a clock, so a router that was itself paused blames no one.
"""

import logging
import random

from msgspec import Struct
from msgspec.structs import replace

from router.dispatch.disk_index import DiskIndex
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.registry import WorkerHandle
from workers.protocol import (
    PING_S,
    ListDisk,
    PeerGone,
    PeerSilent,
    Ping,
    Post,
    Report,
    Role,
    Status,
    ToWorker,
    WorkerInfo,
)

log = logging.getLogger(__name__)

LONGEST_FLUSH_S = 10.0  # that a worker which is to end gets to write its last blocks to disk


class Member(Struct, frozen=True):
    """A worker, as the supervisor tells the routers of it."""

    id: str
    role: Role
    info: WorkerInfo
    draining: bool
    dead: bool
    is_lost: bool
    silent: bool

    @classmethod
    def of(cls, worker: WorkerHandle) -> "Member":
        return cls(
            id=worker.id,
            role=worker.role,
            info=worker.info,
            draining=worker.draining,
            dead=worker.dead,
            is_lost=worker.is_lost,
            silent=worker.silent,
        )


class HealthMonitor:
    """Each method returns the messages to send. Whoever runs the workers must end the dead ones."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        address: str = "",
        supervises: bool = True,
        dispatches: bool = True,
        publishes: bool = False,
    ) -> None:
        """Only one that `supervises` gives workers up, and changes their roles."""
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._living: dict[str, WorkerHandle] = {}  # by incarnation
        self._ping = Ping(dispatcher.name, address, dispatches, publishes)
        self._supervises = supervises

    def join(self, worker: WorkerHandle) -> list[Post]:
        self._registry.workers[worker.id] = worker
        self._living[worker.peer.incarnation] = worker
        return [Post(worker.peer, self._ping), *self._dispatcher.reassign()]

    def receive(self, report: Report) -> list[Post]:
        posts = []
        if worker := self._living.get(report.incarnation):
            if report.status and report.status.disk_id and worker.disk is None:
                posts = self._meet_disk(worker, report.status.disk_id)
            worker.note_report(report)
        return posts + self._dispatcher.receive(report)

    def tick(self) -> list[Post]:
        """Call this every `PING_S`."""
        settings = self._registry.settings
        workers = list(self._living.values())
        is_idle = self._supervises and not any(worker.streams for worker in workers)
        pings = self.broadcast(replace(self._ping, is_server_idle=is_idle)) + self._list_disks()
        lost = []
        missed = {name for worker in workers if worker.is_responsive for name in worker.unreached}
        for worker in workers:
            # Blocks granted to a sender across a partition stay in quarantine until it has exited.
            worker.missed_s = worker.missed_s + PING_S if worker.peer.incarnation in missed else 0
            if self._supervises and self._is_over(worker):
                lost += self._mark_dead(worker)
            elif worker.quiet_s >= settings.suspect_after_s and not worker.silent:
                if self._supervises:
                    log.warning("%s has not answered for %g s", worker.id, worker.quiet_s)
                worker.silent = True
                lost.append(worker)
            worker.quiet_s += PING_S
        # Mark all the lost workers first, so that no request fails over to another lost one.
        return pings + self._fail_over(lost) + self._dispatcher.tick(self._supervises)

    def members(self) -> list[Member]:
        return [Member.of(worker) for worker in self._registry.workers.values()]

    def follow(self, members: list[Member], rng: random.Random | None = None) -> list[Post]:
        """Take the supervisor's list. With `rng`, routers break their ties differently."""
        leaving = []  # the workers whose streams must move
        alive = {member.info.peer.incarnation for member in members if not member.dead}
        for worker in list(self._living.values()):
            if worker.peer.incarnation not in alive:
                leaving += self._mark_dead(worker)

        posts = []
        known = self._registry.workers
        self._registry.workers = {}
        for member in members:
            if member.id in known and known[member.id].peer == member.info.peer:
                worker = known[member.id]
            else:
                worker = WorkerHandle(member.id, member.role, member.info, dead=member.dead)
                worker.last_picked = -rng.randrange(1000) if rng else 0
                if not member.dead:
                    self._living[worker.peer.incarnation] = worker
                    posts.append(Post(worker.peer, self._ping))
            if member.draining and not worker.draining:
                leaving.append(worker)
            worker.info = member.info  # Its weights may have changed.
            worker.role = member.role
            worker.draining = member.draining
            worker.is_lost = member.is_lost
            self._registry.workers[member.id] = worker

        for worker in leaving:
            posts += self._dispatcher.evacuate(worker)
        return posts + self._dispatcher.reassign()

    def is_cut_off(self, members: list[Member]) -> bool:
        """Whether we have long lost a worker that the supervisor hears. Such a link never heals."""
        limit_s = 2 * self._registry.settings.replace_after_s
        for member in members:
            worker = self._living.get(member.info.peer.incarnation)
            if worker and worker.quiet_s >= limit_s and not member.silent:
                return True
        return False

    def _meet_disk(self, worker: WorkerHandle, disk_id: str) -> list[Post]:
        if not self._ping.dispatches:
            return []
        sharers = (each for each in self._living.values() if each.status.disk_id == disk_id)
        worker.disk = next((each.disk for each in sharers if each.disk is not None), DiskIndex())
        return self._list_disk(worker)

    def _list_disks(self) -> list[Post]:
        users = {id(w.disk): w for w in self._living.values() if w.is_responsive}
        posts = []
        for worker in users.values():
            if worker.disk is not None:
                worker.disk.tick()
                posts += self._list_disk(worker)
        return posts

    def _list_disk(self, worker: WorkerHandle) -> list[Post]:
        is_due = worker.disk is not None and worker.disk.begin_listing()
        return [Post(worker.peer, ListDisk(self._ping.router))] if is_due else []

    def _is_over(self, worker: WorkerHandle) -> bool:
        limit_s = self._registry.settings.replace_after_s
        if worker.missed_s >= limit_s:
            log.warning("%s is out of another worker's reach", worker.id)
        # Routers hear of a drain a little late, and it must outlast what they send meanwhile.
        worker.idle_ticks = worker.idle_ticks + 1 if worker.draining and _is_idle(worker) else 0
        idle_ticks = LONGEST_FLUSH_S / PING_S if worker.status.disk_saves_pending else 1
        return max(worker.missed_s, worker.quiet_s) >= limit_s or worker.idle_ticks > idle_ticks

    def drain(self, worker: WorkerHandle) -> list[Post]:
        """Migrate its streams to others. It is given up once it has nothing left to do."""
        worker.draining = True
        return self._dispatcher.evacuate(worker)

    def give_up(self, worker: WorkerHandle) -> list[Post]:
        return self._fail_over(self._mark_dead(worker))

    def confirm_exit(self, worker: WorkerHandle, may_wake: bool = False) -> list[Post]:
        """Its processes have exited. If it `may_wake`, their node is only out of reach."""
        machines = worker.info.machines if may_wake else frozenset()
        return self.give_up(worker) + self.broadcast(PeerGone(worker.peer, machines))

    def _mark_dead(self, worker: WorkerHandle) -> list[WorkerHandle]:
        """Returns it, unless it was dead already."""
        if not self._living.pop(worker.peer.incarnation, None):
            return []
        worker.dead = True
        worker.status = Status()
        return [worker]

    def _fail_over(self, lost: list[WorkerHandle]) -> list[Post]:
        posts = []
        for worker in lost:
            posts += self.broadcast(PeerSilent(worker.peer), but=worker)
            posts += self._dispatcher.evacuate(worker)
        return posts

    def broadcast(self, message: ToWorker, but: WorkerHandle | None = None) -> list[Post]:
        return [Post(worker.peer, message) for worker in self._living.values() if worker is not but]


def _is_idle(worker: WorkerHandle) -> bool:
    return not (worker.streams or worker.prefill_tokens or worker.status.transfers_in_flight)
