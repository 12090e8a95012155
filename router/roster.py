"""The workers that the router knows, and which of them gets the next request."""

from dataclasses import dataclass, field
from enum import StrEnum

from router.settings import Pairing, RouterSettings
from workers.protocol import Role, Status, WorkerInfo


class PairingError(Exception):
    pass


class State(StrEnum):
    READY = "ready"
    DEAD = "dead"


@dataclass(eq=False)
class Member:
    role: Role
    number: int
    info: WorkerInfo
    state: State = State.READY
    status: Status = field(default_factory=Status)
    streams: int = 0  # the samples that it is answering
    unread_tokens: int = 0  # the prompts that it has yet to read for others
    last_picked: int = 0

    @property
    def id(self) -> str:
        return f"{self.role}-{self.number}"


class Roster:
    def __init__(self, settings: RouterSettings) -> None:
        self.members: dict[str, Member] = {}  # by incarnation
        self._settings = settings
        self._picks = 0

    def join(self, member: Member) -> None:
        for other in self.members.values():
            if mismatch := other.info.fingerprint.mismatch(member.info.fingerprint):
                raise PairingError(
                    f"{other.role} worker {other.number} and {member.role} worker {member.number} "
                    f"cannot be paired: {mismatch}. Set one value at the top of the config."
                )
        self.members[member.info.peer.incarnation] = member

    def ready(self, role: Role | None = None, tokens: int = 0) -> list[Member]:
        """The workers that could take a sequence of so many tokens now."""
        return [
            member
            for member in self.members.values()
            if member.state is State.READY
            and role in (None, member.role)
            and tokens <= member.info.peer.max_seq_len
        ]

    def max_seq_len(self, role: Role) -> int | None:
        limits = (m.info.peer.max_seq_len for m in self.members.values() if m.role is role)
        return min(limits, default=None)

    def pair(self, known_tokens: int, total_tokens: int) -> tuple[Member | None, Member | None]:
        """Who should read the known tokens, if anyone, and who should write the rest.

        With one role gone, the other does both jobs.
        """
        writers = self.ready(Role.GENERATION, total_tokens) or self.ready(None, total_tokens)
        writer = self._pick(writers, self._settings.generation_pairing, Role.GENERATION)
        if writer is None or writer.role is Role.CONTEXT:
            return None, writer
        if known_tokens <= self._settings.max_local_prefill_tokens:
            return None, writer
        readers = self.ready(Role.CONTEXT, known_tokens + 1)
        return self._pick(readers, self._settings.context_pairing, Role.CONTEXT), writer

    def _pick(self, members: list[Member], pairing: Pairing, job: Role) -> Member | None:
        def burden(member: Member) -> tuple[int, int]:
            load = member.streams if job is Role.GENERATION else member.unread_tokens
            return load if pairing is Pairing.LOAD_BALANCING else 0, member.last_picked

        member = min(members, key=burden, default=None)
        if member is not None:
            self._picks += 1
            member.last_picked = self._picks
        return member
