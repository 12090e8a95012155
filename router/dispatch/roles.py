"""Changes a worker's role when the mix of requests has shifted for long."""

import logging

from router.dispatch.registry import WorkerHandle, WorkerRegistry
from workers.protocol import PING_S, Role

log = logging.getLogger(__name__)

# A role gives a worker up only if the rest would be at most this busy.
_ROOMY = 0.5
_ALWAYS_BUSY = 0.9


class RoleBalancer:
    """It follows what the policy does: a role is short if the other one does its work for it."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        # Moving averages
        self._busy_prefillers = 0.0
        self._streams = dict.fromkeys(Role, 0.0)
        self._short: Role | None = None
        self._short_s = 0.0

    def pause(self) -> None:
        """Call this in place of `tick` while no role may change."""
        self._short = None

    def tick(self) -> None:
        """Call this every `PING_S`."""
        workers = {role: self._registry.ready(role) for role in Role}
        if not all(workers.values()):
            return
        self._observe(workers)
        short = self._short_role(workers[Role.CONTEXT], workers[Role.GENERATION])
        self._short_s = self._short_s + PING_S if short is self._short else 0.0
        self._short = short
        if short and self._short_s >= self._registry.settings.change_role_after_s:
            others = workers[Role.GENERATION if short is Role.CONTEXT else Role.CONTEXT]
            worker = min(others, key=lambda each: (each.streams, each.prefill_tokens))
            log.info("%s is now a %s worker", worker.id, short)
            worker.role = short
            self._short_s = 0.0

    def _observe(self, workers: dict[Role, list[WorkerHandle]]) -> None:
        weight = min(1, 3 * PING_S / self._registry.settings.change_role_after_s)
        busy = sum(worker.prefill_tokens > 0 for worker in workers[Role.CONTEXT])
        self._busy_prefillers += weight * (busy - self._busy_prefillers)
        for role, its_workers in workers.items():
            streams = sum(worker.streams - worker.grants for worker in its_workers)
            self._streams[role] += weight * (streams - self._streams[role])

    def _short_role(
        self, context: list[WorkerHandle], generation: list[WorkerHandle]
    ) -> Role | None:
        """The two conditions lie far apart, so no worker goes back and forth."""
        on_context = self._streams[Role.CONTEXT]
        on_generation = self._streams[Role.GENERATION]
        context_decodes = on_context > max(1, _ROOMY * on_generation / len(generation))
        if context_decodes:
            can_spare = self._busy_prefillers < _ROOMY * (len(context) - 1)
            return Role.GENERATION if can_spare else None
        has_backlog = self._busy_prefillers > _ALWAYS_BUSY * len(context)
        slots = sum(worker.info.settings.batch_slots for worker in generation[1:])
        can_spare = on_generation < _ROOMY * slots
        return Role.CONTEXT if has_backlog and can_spare else None
