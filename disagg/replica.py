"""One life of a worker on Ray: a placement group, with an actor for each rank."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from disagg import machine
from disagg.actor import Greeting, RankActor
from disagg.placement import Need
from workers.models.catalog import Model
from workers.protocol import WorkerInfo
from workers.settings import SetupError, WorkerSettings

log = logging.getLogger(__name__)

_PLACING_S = 60


class Replica:
    """Whatever happens to it, call `end`."""

    def __init__(
        self, name: str, settings: WorkerSettings, nodes: Sequence[str], need: Need, threads: int
    ) -> None:
        self.name, self.settings, self.nodes = name, settings, nodes
        self.greetings: list[Greeting] = []
        self._gpus = need.amount if need.resource == "GPU" else 0
        takes = {need.resource: need.amount}
        self._group = ray.util.placement_group([{f"node:{node}": 0.001} | takes for node in nodes])
        actor = ray.remote(num_cpus=takes.get("CPU", 0), num_gpus=self._gpus)(RankActor)
        self._actors = [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank)
            ).remote(threads)
            for rank in range(len(nodes))
        ]

    async def greet(self) -> None:
        if not await asyncio.to_thread(self._group.wait, _PLACING_S):
            raise SetupError(
                f"{self.name}: Ray found no room on {', '.join(self.nodes)} in {_PLACING_S} s. "
                "Something else has just taken it."
            )
        self.greetings = await self._all(actor.greet.remote() for actor in self._actors)

    async def load(self, name: str, model: Model, memory_bytes: dict[str, int]) -> WorkerInfo:
        """`memory_bytes` is a rank's share on each node."""
        cards = [greeting.card for greeting in self.greetings]
        infos: list[WorkerInfo] = await self._all(
            actor.load.remote(name, model, self.settings, memory_bytes[node], self._gpus, cards)
            for actor, node in zip(self._actors, self.nodes, strict=True)
        )
        for info, node in zip(infos, self.nodes, strict=True):
            if mismatch := infos[0].fingerprint.mismatch(info.fingerprint):
                raise SetupError(f"{self.name}: {self.nodes[0]} and {node} differ: {mismatch}.")
        return infos[0]

    async def run(self, router: str) -> None:
        """Returns when any rank has stopped."""
        try:
            await asyncio.gather(*(actor.run.remote(router) for actor in self._actors))
        except ray.exceptions.RayActorError:
            log.error("%s died", self.name)
        except ray.exceptions.RayError as error:
            log.error("%s failed: %s", self.name, error)

    async def end(self) -> None:
        """Returns once each rank has exited, or Ray has given up its node.

        A write to a peer on the same machine runs inside the writer, so only that stops it.
        """
        ray.util.remove_placement_group(self._group)
        end = ray.remote(num_cpus=0)(machine.end)
        for greeting in self.greetings:
            there = NodeAffinitySchedulingStrategy(greeting.node, soft=False)
            with contextlib.suppress(ray.exceptions.RayError):
                await end.options(scheduling_strategy=there).remote(*greeting.process)

    async def _all(self, calls: Iterable[Any]) -> list[Any]:
        """Raises the first error at once: the other ranks may be waiting for the failed one."""
        try:
            return await asyncio.gather(*calls)
        except ray.exceptions.RayTaskError as error:
            reason = error.cause if isinstance(error.cause, SetupError) else error
            raise SetupError(f"{self.name}: {reason}") from None
        except ray.exceptions.ActorDiedError as error:
            if error.actor_init_failed:
                raise SetupError(f"{self.name} could not start: {error}") from None
            raise SetupError(
                f"{self.name} died as it loaded. Is there too little memory?"
            ) from None
        except ray.exceptions.RayError as error:
            raise SetupError(f"{self.name} could not start: {error}") from None
