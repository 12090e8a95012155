"""The workers that the router knows, and which of them gets the next request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from router.settings import Pairing, RouterSettings
from workers.protocol import Peer, Role, Status, WorkerInfo


class PairingError(Exception):
    pass


class State(StrEnum):
    READY = "ready"
    DRAINING = "draining"
    SILENT = "silent"
    DEAD = "dead"


@dataclass(eq=False)
class Member:
    """One life of a worker. Its successor has the same id."""

    id: str
    role: Role
    info: WorkerInfo
    status: Status = field(default_factory=Status)
    draining: bool = False
    silent: bool = False
    dead: bool = False  # given up, though its processes may not have exited yet
    quiet_s: float = 0.0
    streams: int = 0  # the samples that it is answering
    unread_tokens: int = 0  # the prompts that it has yet to read for others
    last_picked: int = 0

    @property
    def peer(self) -> Peer:
        return self.info.peer

    @property
    def answers(self) -> bool:
        return not (self.silent or self.dead)

    @property
    def state(self) -> State:
        if not self.answers:
            return State.DEAD if self.dead else State.SILENT
        return State.DRAINING if self.draining else State.READY


class Roster:
    def __init__(self, settings: RouterSettings) -> None:
        self.members: dict[str, Member] = {}  # by id
        self.settings = settings
        self._picks = 0

    def check(self, newcomers: Sequence[Member]) -> None:
        """Refuse workers whose state would mean nothing to the others."""
        first = next(iter(self.members.values()), None)
        for member in newcomers:
            first = first or member
            if mismatch := first.info.fingerprint.mismatch(member.info.fingerprint):
                raise PairingError(
                    f"{first.id} and {member.id} cannot be paired: {mismatch}. "
                    "Set one value at the top of the config."
                )

    def ready(self, role: Role | None = None, tokens: int = 0) -> list[Member]:
        """The workers that could take a sequence of so many tokens now."""
        return [
            member
            for member in self.members.values()
            if member.state is State.READY
            and role in (None, member.role)
            and tokens <= member.peer.max_seq_len
        ]

    def max_seq_len(self, role: Role) -> int | None:
        limits = (m.peer.max_seq_len for m in self.members.values() if m.role is role)
        return min(limits, default=None)

    def pair(self, known_tokens: int, total_tokens: int) -> tuple[Member | None, Member | None]:
        """Who should read the known tokens, if anyone, and who should write the rest.

        With one role gone, the other does both jobs.
        """
        writers = self.ready(Role.GENERATION, total_tokens) or self.ready(None, total_tokens)
        writer = self._pick(writers, self.settings.generation_pairing, Role.GENERATION)
        if writer is None or writer.role is Role.CONTEXT:
            return None, writer
        if known_tokens <= self.settings.max_local_prefill_tokens:
            return None, writer
        readers = self.ready(Role.CONTEXT, known_tokens + 1)
        return self._pick(readers, self.settings.context_pairing, Role.CONTEXT), writer

    def _pick(self, members: list[Member], pairing: Pairing, job: Role) -> Member | None:
        def burden(member: Member) -> tuple[int, int]:
            load = member.streams if job is Role.GENERATION else member.unread_tokens
            return load if pairing is Pairing.LOAD_BALANCING else 0, member.last_picked

        member = min(members, key=burden, default=None)
        if member is not None:
            self._picks += 1
            member.last_picked = self._picks
        return member
