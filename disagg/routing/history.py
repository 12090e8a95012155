"""What has lately happened to the workers and the routers, for operators to read."""

import time
from collections import deque
from collections.abc import Sequence

from router.control import ClusterEvent, EventKind
from router.dispatch.health import Member

KEPT_EVENTS = 200
_LONGEST_REASON = 300


class History:
    """Every tenant reads the events. Only the admin reads their reasons, which may quote errors."""

    def __init__(self) -> None:
        self.events: deque[ClusterEvent] = deque(maxlen=KEPT_EVENTS)
        self._members: dict[str, Member] = {}  # by incarnation, as last compared

    def record(self, who: str, what: EventKind, why: str = "") -> None:
        first_line = why.strip().partition("\n")[0]
        self.events.append(ClusterEvent(time.time(), who, what, first_line[:_LONGEST_REASON]))

    def compare(self, members: Sequence[Member]) -> None:
        """Record what the health monitor and the routing policy have changed since last time."""
        earlier = self._members
        self._members = {member.info.peer.incarnation: member for member in members}
        for incarnation, member in self._members.items():
            before = earlier.get(incarnation)
            if before is None:
                continue
            if member.silent and not before.silent:
                self.record(member.id, EventKind.WENT_SILENT, "it stopped answering pings")
            if before.silent and not member.silent:
                self.record(member.id, EventKind.BECAME_READY, "it answers again")
            if member.role is not before.role:
                why = f"{member.role} workers were short, so it became one"
                self.record(member.id, EventKind.CHANGED_ROLE, why)
