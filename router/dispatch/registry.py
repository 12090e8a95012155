"""The worker registry: the workers that the router knows, and what it knows of each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from router.dispatch.disk_index import DiskIndex
from router.settings import Limits, RouterSettings
from workers.protocol import KV_ROLES, Load, Peer, Report, Role, Status, WorkerInfo

log = logging.getLogger(__name__)


class PairingError(Exception):
    pass


class State(StrEnum):
    READY = "ready"
    DRAINING = "draining"
    SILENT = "silent"
    DEAD = "dead"


@dataclass(eq=False)
class WorkerHandle:
    """One incarnation of a worker. Its replacement has the same id."""

    id: str
    role: Role
    info: WorkerInfo
    status: Status = field(default_factory=Status)
    draining: bool = False
    silent: bool = False
    dead: bool = False  # given up, though its processes may not have exited yet
    quiet_s: float = 0.0  # since it last answered
    unreached: Sequence[str] = ()  # the incarnations that it lost touch with during a KV transfer
    missed_s: float = 0.0  # how long it has been in another worker's `unreached`
    is_lost: bool = False  # Its last replacement failed.
    # As in `Load`: what we have asked of it, plus `others`, which it reports a little late.
    streams: int = 0
    grants: int = 0
    prefill_tokens: int = 0
    prompts: int = 0
    length_tokens: int = 0
    others: Load = field(default_factory=Load)
    cached: set[bytes] = field(default_factory=set)  # the block keys in its prefix cache
    disk: DiskIndex | None = None  # It is shared by the workers that use one folder.
    reserved_s: float = 0.0  # how much longer it is kept free for a light tenant's prompts
    last_picked: int = 0
    idle_ticks: int = 0  # while it drains

    @property
    def peer(self) -> Peer:
        return self.info.peer

    @property
    def version(self) -> str:
        """Of its weights. An encode worker has only those of the vision tower."""
        return self.info.fingerprint.weights + self.info.fingerprint.vision

    def note_report(self, report: Report) -> None:
        self.status = report.status or self.status
        self.unreached = report.unreached
        if report.others:
            self.note_others(report.others)
        if report.is_snapshot:
            self.cached.clear()
        for key, is_cached in report.cached.items():
            if is_cached:
                self.cached.add(key)
            else:
                self.cached.discard(key)
        if self.disk is not None:
            _note_disk(self.disk, report)
        if report.pong or report.tokens:
            self.quiet_s = 0.0
            self.silent = False

    def note_others(self, new: Load) -> None:
        old = self.others
        self.others = new
        self.streams += new.streams - old.streams
        self.grants += new.grants - old.grants
        self.prefill_tokens += new.prefill_tokens - old.prefill_tokens
        self.prompts += new.prompts - old.prompts
        self.length_tokens += new.length_tokens - old.length_tokens

    @property
    def is_responsive(self) -> bool:
        return not (self.silent or self.dead)

    @property
    def free_batch_slots(self) -> int:
        return self.info.settings.batch_slots - self.streams

    @property
    def is_busy(self) -> bool:
        """Waiting for another worker's prefill is not work."""
        if self.role is Role.ENCODE:
            return self.is_responsive and self.status.running > 0
        return self.is_responsive and (self.prefill_tokens > 0 or self.streams > self.prompts)

    @property
    def state(self) -> State:
        if self.dead:
            # A drained worker's exit was asked for, so it is no failure.
            return State.DRAINING if self.draining and not self.is_lost else State.DEAD
        if self.silent:
            return State.SILENT
        return State.DRAINING if self.draining else State.READY


def _note_disk(disk: DiskIndex, report: Report) -> None:
    if report.resets:
        disk.clear()
    for listing in report.disk_listings:
        disk.note_listing(listing)
    for name, is_there in report.on_disk.items():
        disk.note(name, is_there)


def _mismatch(first: WorkerHandle, other: WorkerHandle) -> str | None:
    """How their fingerprints differ, but for the weights. An encode worker has no KV cache."""
    ours = first.info.fingerprint
    theirs = other.info.fingerprint
    if other.role is Role.ENCODE:
        return ours.mismatch(replace(ours, protocol=theirs.protocol, dtype=theirs.dtype))
    return ours.mismatch(replace(theirs, weights=ours.weights, vision=ours.vision))


class WorkerRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self.workers: dict[str, WorkerHandle] = {}  # by id
        self.settings = settings
        self.is_scaling = False  # No role changes meanwhile, so each role reaches its count.
        self.is_autoscaled = False  # If so, only the autoscaler changes roles.
        self.retiring: str | None = None  # a version that takes no new requests

    def check(self, newcomers: Sequence[WorkerHandle]) -> None:
        """Refuse workers that could not be paired with the others, had they the same weights."""
        first = next(iter(self.with_kv_cache()), None)
        for worker in sorted(newcomers, key=lambda each: each.role is Role.ENCODE):
            first = first or worker
            if mismatch := _mismatch(first, worker):
                raise PairingError(
                    f"{first.id} and {worker.id} cannot be paired: {mismatch}. "
                    "Set one value at the top of the config."
                )

    def change_role(self, worker_id: str, role: Role) -> None:
        """The worker reloads nothing, and finishes the work that it has."""
        log.info("%s is now a %s worker", worker_id, role)
        self.workers[worker_id].role = role

    def with_kv_cache(self) -> list[WorkerHandle]:
        """All but the encode workers, which can answer no request by themselves."""
        return [worker for worker in self.workers.values() if worker.role in KV_ROLES]

    def ready(self, role: Role | None = None, tokens: int = 0) -> list[WorkerHandle]:
        """Those that could take a sequence of so many tokens now. By default, of `KV_ROLES`."""
        roles = KV_ROLES if role is None else (role,)
        ready = [w for w in self.workers.values() if not (w.draining or w.silent or w.dead)]
        return [w for w in ready if w.role in roles and tokens <= w.info.peer.max_seq_len]

    def serving(self, version: str | None, role: Role | None, tokens: int) -> list[WorkerHandle]:
        """Of those, the ones with these weights, or with any that a new request may have."""
        ready = self.ready(role, tokens)
        if version is None:
            return [w for w in ready if w.version != self.retiring] if self.retiring else ready
        return [worker for worker in ready if worker.version == version]

    def limits(self) -> Limits:
        """The length limits follow the workers, through scaling and changes of role."""
        workers = self.with_kv_cache()
        staying = [worker for worker in workers if not worker.draining]
        lengths = [(w.role, w.peer.max_seq_len) for w in staying or workers]
        shortest = min(length for _, length in lengths)
        max_seq_len = min((n for role, n in lengths if role is Role.GENERATION), default=shortest)
        servable_len = max((worker.peer.max_seq_len for worker in self.ready()), default=0)
        return Limits(max_seq_len, shortest - 1, servable_len)
