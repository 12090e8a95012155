"""Follows each worker through its life, and tells the others and the dispatcher of each turn.

Silence is counted in ticks, not by a clock, so a router that was itself paused blames no one.
"""

import itertools
import logging

from router.dispatcher import Dispatcher
from router.roster import Member
from workers.protocol import PING_S, PeerGone, PeerSilent, Ping, Post, Report, Status, ToWorker

log = logging.getLogger(__name__)


class Watch:
    """It adds to the dispatcher's `posts`. Whoever runs the workers must end the dead ones."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._roster = dispatcher, dispatcher.roster
        self._living: dict[str, Member] = {}  # by incarnation
        self._pings = itertools.count()

    def join(self, member: Member) -> None:
        self._roster.members[member.id] = self._living[member.peer.incarnation] = member
        self._dispatcher.rescue()

    def receive(self, report: Report) -> None:
        if member := self._living.get(report.incarnation):
            member.status, member.unreached = report.status, report.unreached
            for key, cached in report.cached.items():
                (member.cached.add if cached else member.cached.discard)(key)
            if report.pong or report.tokens:
                member.quiet_s, member.silent = 0.0, False
        self._dispatcher.receive(report)

    def tick(self) -> None:
        """Call this every `PING_S`."""
        settings = self._roster.settings
        self._tell_all(Ping(next(self._pings)))
        members = list(self._living.values())
        missed = {name for member in members if member.answers for name in member.unreached}
        lost = []
        for member in members:
            # Only its end frees the pages that a worker keeps for it across a partition.
            member.missed_s = member.missed_s + PING_S if member.peer.incarnation in missed else 0
            if member.missed_s >= settings.replace_after_s:
                log.warning("%s is out of another worker's reach", member.id)
                lost += self._strike_off(member)
            elif member.quiet_s >= settings.replace_after_s or (member.draining and _idle(member)):
                lost += self._strike_off(member)
            elif member.quiet_s >= settings.suspect_after_s and not member.silent:
                log.warning("%s has not answered for %g s", member.id, member.quiet_s)
                member.silent = True
                lost.append(member)
            member.quiet_s += PING_S
        self._go_on_without(lost)  # only now, or requests could move from one of them to the next
        self._dispatcher.tick()

    def drain(self, member: Member) -> None:
        """Hand its streams to others. It is given up once it has nothing left to do."""
        member.draining = True
        self._dispatcher.evacuate(member)

    def give_up(self, member: Member) -> None:
        self._go_on_without(self._strike_off(member))

    def bury(self, member: Member) -> None:
        """Its processes have exited, or its machine is out of reach for good."""
        self.give_up(member)
        self._tell_all(PeerGone(member.peer))

    def _strike_off(self, member: Member) -> list[Member]:
        """Returns it, unless that had been done before."""
        if not self._living.pop(member.peer.incarnation, None):
            return []
        member.dead, member.status = True, Status()
        return [member]

    def _go_on_without(self, lost: list[Member]) -> None:
        for member in lost:
            self._tell_all(PeerSilent(member.peer), but=member)
            self._dispatcher.evacuate(member)

    def _tell_all(self, message: ToWorker, but: Member | None = None) -> None:
        others = (member for member in self._living.values() if member is not but)
        self._dispatcher.posts += (Post(member.peer, message) for member in others)


def _idle(member: Member) -> bool:
    return not (member.streams or member.unread_tokens or member.status.transfers_in_flight)
