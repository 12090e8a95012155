"""The workers that the router knows, and what it knows of each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from router.settings import Limits, RouterSettings
from workers.protocol import Peer, Role, Status, WorkerInfo


class PairingError(Exception):
    pass


class State(StrEnum):
    READY = "ready"
    DRAINING = "draining"
    SILENT = "silent"
    DEAD = "dead"


@dataclass(eq=False)
class WorkerHandle:
    """One life of a worker. Its successor has the same id."""

    id: str
    role: Role
    info: WorkerInfo
    status: Status = field(default_factory=Status)
    draining: bool = False
    silent: bool = False
    dead: bool = False  # given up, though its processes may not have exited yet
    quiet_s: float = 0.0
    unreached: Sequence[str] = ()  # the incarnations that it has lost touch with in mid-transfer
    missed_s: float = 0.0  # how long some other worker has said that of it
    streams: int = 0  # the samples that it is answering
    grants: int = 0  # the prompts that another worker has yet to read for it
    prefill_tokens: int = 0  # of the prompts that it has yet to read, for itself or others
    cached: set[bytes] = field(default_factory=set)  # block keys
    reserved_s: float = 0.0  # how much longer it is kept free for long prompts
    last_picked: int = 0

    @property
    def peer(self) -> Peer:
        return self.info.peer

    @property
    def is_responsive(self) -> bool:
        return not (self.silent or self.dead)

    @property
    def free_batch_slots(self) -> int:
        return self.info.settings.batch_slots - self.streams

    @property
    def is_busy(self) -> bool:
        """Waiting for another worker to read a prompt is not work."""
        return self.is_responsive and (self.prefill_tokens > 0 or self.streams > self.grants)

    @property
    def state(self) -> State:
        if not self.is_responsive:
            return State.DEAD if self.dead else State.SILENT
        return State.DRAINING if self.draining else State.READY


class WorkerRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self.workers: dict[str, WorkerHandle] = {}  # by id
        self.settings = settings
        self.is_scaling = False  # No role may change meanwhile, or the counts would be missed.

    def check(self, newcomers: Sequence[WorkerHandle]) -> None:
        """Refuse workers whose state would mean nothing to the others."""
        first = next(iter(self.workers.values()), None)
        for worker in newcomers:
            first = first or worker
            if mismatch := first.info.fingerprint.mismatch(worker.info.fingerprint):
                raise PairingError(
                    f"{first.id} and {worker.id} cannot be paired: {mismatch}. "
                    "Set one value at the top of the config."
                )

    def ready(self, role: Role | None = None, tokens: int = 0) -> list[WorkerHandle]:
        """The workers that could take a sequence of so many tokens now."""
        return [
            worker
            for worker in self.workers.values()
            if worker.state is State.READY
            and role in (None, worker.role)
            and tokens <= worker.peer.max_seq_len
        ]

    def limits(self) -> Limits:
        """They follow the workers, through scaling and changes of role."""
        staying = [worker for worker in self.workers.values() if not worker.draining]
        lengths = [(m.role, m.peer.max_seq_len) for m in staying or self.workers.values()]
        shortest = min(length for _, length in lengths)
        return Limits(
            min((n for role, n in lengths if role is Role.GENERATION), default=shortest),
            shortest - 1,
            max((worker.peer.max_seq_len for worker in self.ready()), default=0),
        )
