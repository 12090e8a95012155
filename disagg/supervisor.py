"""Keeps the wanted workers running: starts them, replaces the dead, and retires the unwanted."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from disagg.config import Config
from disagg.replica import Replica
from disagg.site import Site
from router.cluster import Cluster
from router.errors import ApiError
from router.roster import Member, PairingError
from workers.models.catalog import Model
from workers.protocol import PING_S, Role
from workers.settings import CheckpointError, SetupError
from workers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 30
_GROWN_UP_S = 60


class Backoff:
    """A worker that keeps dying young waits twice as long each time to be replaced."""

    def __init__(self) -> None:
        self._next_s = 0

    def wait_s(self, lived_s: float) -> float:
        wait_s = 0 if lived_s > _GROWN_UP_S else self._next_s
        self._next_s = min(2 * wait_s or 1, _LONGEST_BACKOFF_S)
        return wait_s


@dataclass(eq=False)
class _Berth:
    """A place in the cluster, which one life of a worker after another fills."""

    role: Role  # the one whose settings it has
    member: Member
    keeper: asyncio.Task[None] = field(init=False)
    retired: bool = False
    is_refused: bool = False  # Its last replacement found the checkpoint changed.


class Supervisor:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        """Ray must be running."""
        self._config, self._cluster, self._site = config, cluster, Site(config)
        if self._site.cores:
            cluster.on_busy = self._site.cores.lend_to
        self._berths: dict[str, _Berth] = {}
        self._scaling = asyncio.Lock()
        # Says why, once no worker is left and none can load.
        self.hopeless: asyncio.Future[SetupError] = asyncio.get_running_loop().create_future()

    async def launch(self) -> None:
        """Start the first workers' processes, which take seconds to import torch."""
        self._first_roles = self._name(self._config.counts)
        self._first = await self._site.launch(self._first_roles)

    async def start(self, model: Model, vocabulary: asyncio.Future[Vocabulary]) -> None:
        """Return once every worker is serving."""
        self._model, self._vocabulary = model, vocabulary
        await self._appoint(self._first_roles, self._first)

    async def scale(self, counts: Mapping[Role, int]) -> None:
        """Return once there are so many workers of each role. New ones come before old ones go."""
        async with self._scaling:
            self._cluster.roster.is_scaling = True
            try:
                await self._scale(counts)
            except SetupError as error:
                raise ApiError(str(error), status=409) from None
            finally:
                self._cluster.roster.is_scaling = False

    async def _scale(self, counts: Mapping[Role, int]) -> None:
        held = {r: [p for p in self._berths.values() if p.member.role is r] for r in counts}
        roles = self._name({role: count - len(held[role]) for role, count in counts.items()})
        await self._appoint(roles, await self._site.launch(roles))
        unwanted = []
        for role, count in counts.items():
            unwanted += sorted(held[role], key=lambda berth: not berth.member.answers)[count:]
        for berth in unwanted:
            berth.retired = True
            self._cluster.drain(berth.member)
        await asyncio.gather(*(berth.keeper for berth in unwanted))

    def _name(self, counts: Mapping[Role, int]) -> dict[str, Role]:
        roles: dict[str, Role] = {}
        for role, count in counts.items():
            names = (f"{role}-{number}" for number in itertools.count())
            unused = (name for name in names if name not in self._berths)
            roles |= dict.fromkeys(itertools.islice(unused, max(0, count)), role)
        return roles

    async def _appoint(self, roles: Mapping[str, Role], replicas: Sequence[Replica]) -> None:
        for replica, member in zip(replicas, await self._load(roles, replicas), strict=True):
            berth = self._berths[member.id] = _Berth(member.role, member)
            berth.keeper = asyncio.create_task(self._keep(berth, replica))

    async def _load(self, roles: Mapping[str, Role], replicas: Sequence[Replica]) -> list[Member]:
        """Have them all join the cluster, or end them all."""
        try:
            memory_bytes = await self._site.allot(replicas)
            arguments = self._config.model, self._model, memory_bytes, self._vocabulary
            infos = await asyncio.gather(*(replica.load(*arguments) for replica in replicas))
            members = list(map(Member, roles, roles.values(), infos))
            self._check_weights(members)
            self._cluster.roster.check(members)
        except Exception as error:
            await asyncio.gather(*map(self._site.end, replicas))
            if isinstance(error, PairingError):
                raise SetupError(str(error)) from None
            raise
        for member in members:
            log.info("Loaded %s, for up to %d tokens a request", member.id, member.peer.max_seq_len)
            self._cluster.join(member)
        return members

    def _check_weights(self, members: Sequence[Member]) -> None:
        serving = {berth.member.info.fingerprint.weights for berth in self._berths.values()}
        if len(serving | {member.info.fingerprint.weights for member in members}) > 1:
            raise CheckpointError(
                f"the weights of {self._config.model} differ from those that the server started "
                "with. Put the old checkpoint back, or restart the server."
            )

    async def _keep(self, berth: _Berth, replica: Replica | None) -> None:
        name, backoff = berth.member.id, Backoff()
        while True:
            began_s = time.monotonic()
            if replica:
                await self._outlive(berth.member, replica)
            lived_s = time.monotonic() - began_s
            await asyncio.sleep(0 if berth.retired else backoff.wait_s(lived_s))
            if berth.retired:
                del self._berths[name], self._cluster.roster.members[name]
                log.info("Removed %s", name)
                return
            replica = await self._replace(berth)

    async def _outlive(self, member: Member, replica: Replica) -> None:
        running = asyncio.create_task(replica.run(self._cluster.address))
        while not (running.done() or member.dead):
            await asyncio.wait([running], timeout=PING_S)
        running.cancel()
        self._cluster.give_up(member)
        await self._site.end(replica)
        self._cluster.bury(member)

    async def _replace(self, berth: _Berth) -> Replica | None:
        name = berth.member.id
        log.info("Replacing %s", name)
        try:
            (replica,) = await self._site.launch({name: berth.role})
            (berth.member,) = await self._load({name: berth.member.role}, [replica])
        except Exception as error:  # Whatever Ray raises, the berth must not stay empty.
            log.error("Cannot replace %s yet: %s", name, error)
            berth.is_refused = isinstance(error, CheckpointError)
            staying = (each for each in self._berths.values() if not each.retired)
            if all(each.is_refused for each in staying) and not self.hopeless.done():
                self.hopeless.set_result(
                    SetupError(f"no worker is left, and none can load: {error}")
                )
            return None
        berth.is_refused = False
        if berth.retired:
            self._cluster.drain(berth.member)
        return replica
