"""The routing policy: which workers prefill and decode a request.

Pairing picks one generation worker and one context worker. A fixed rule, or else the weighing of
`--split auto`, then says what each of the two does.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from msgspec.structs import replace

from router.dispatch.cache_misses import CacheMisses
from router.dispatch.keeping import keeper
from router.dispatch.pairing import STREAM_TOKENS, pick
from router.dispatch.reasons import Reason
from router.dispatch.registry import WorkerHandle, WorkerRegistry
from router.dispatch.roles import RoleBalancer
from router.dispatch.ways import Demand, Pair, UsualRequest, Way, Weighing
from workers.protocol import PING_S, Adapter, Image, Role, Sharing

_RESERVED_S = 60  # how long a context worker takes no streams after a light tenant's prompt
_STARVED = 2  # A prefill that takes so many times its forecast is starved by pacing.


@dataclass(frozen=True)
class Want:
    """What a sequence needs of its workers."""

    tokens: list[int]
    total_tokens: int
    salt: bytes = b""
    version: str | None = None  # None if any will do
    is_light_prompt: bool = False  # as in `Standing.is_light`, and it has no token yet
    samples: int = 1
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None

    @property
    def tokens_left(self) -> int:
        return self.total_tokens - len(self.tokens)

    @property
    def stream_tokens(self) -> int:
        return min(self.tokens_left, STREAM_TOKENS)


@dataclass(frozen=True)
class Plan:
    decoder: WorkerHandle
    prefiller: WorkerHandle | None  # None if the decoder does its own prefill
    prefill_tokens: int
    reason: Reason
    clears_prefiller: bool = False  # The prefiller's own streams should first migrate away.
    sharing: Sharing = dataclasses.field(default_factory=Sharing)
    patience_s: float = math.inf  # If its decoder has not prefilled it by then, it is split.
    burst_s: float = 0.0  # as in `Submit`


class Policy:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._settings = registry.settings
        self._roles = RoleBalancer(registry)
        self._picks = itertools.count(1)
        self._usual = UsualRequest()

    def plan(self, want: Want, may_split: bool) -> Plan | None:
        """One that may not split follows a failed transfer, so it fetches nothing either."""
        misses = self._misses(want, self._registry.ready() if may_split else [])
        plan = self._plan(want, may_split, misses)
        if plan is None:
            return None
        return self._note(dataclasses.replace(plan, sharing=self._sharing(want, plan, misses)))

    def note_answer(self, tokens: int) -> None:
        self._usual.note_answer(tokens)

    def migrate(self, want: Want, holder: WorkerHandle, needs_slot: bool) -> Plan | None:
        """Choose where a stream migrates from `holder`. It would stall without free KV blocks."""
        needed = len(want.tokens) + want.stream_tokens
        others = [worker for worker in self._decoders(want) if worker is not holder]
        targets = [worker for worker in others if worker.status.free_tokens >= needed]
        with_slots = [worker for worker in targets if worker.free_batch_slots > 0]
        if with_slots or needs_slot:
            targets = with_slots
        if not targets:
            return None
        misses = self._misses(want, self._registry.ready())
        target = self._pick_decoder(targets, want, misses)
        # Take the blocks off its status now: more streams may migrate before its next report.
        target.status = replace(target.status, free_tokens=target.status.free_tokens - needed)
        prefiller = None if target.role is Role.CONTEXT else holder
        tokens = misses.to_compute(prefiller or target)
        sharing = Sharing(misses.holders_for(prefiller or target))
        return self._note(Plan(target, prefiller, tokens, Reason.MIGRATION, sharing=sharing))

    def take_over(self, want: Want, decoder: WorkerHandle) -> Plan | None:
        """Split a prompt that `decoder` has no time for. It keeps the blocks that it has."""
        prefillers = self._prefillers(want, decoder)
        if decoder not in self._registry.ready(Role.GENERATION) or not prefillers:
            return None
        misses = self._misses(want, self._registry.ready())
        prefiller = self._pick_prefiller(prefillers, want, misses)
        plan = Plan(decoder, prefiller, misses.to_compute(prefiller), Reason.SPLIT)
        return self._note(dataclasses.replace(plan, sharing=self._sharing(want, plan, misses)))

    def tick(self, changes_roles: bool = True) -> None:
        """Call this every `PING_S`."""
        for worker in self._registry.ready(Role.CONTEXT):
            worker.reserved_s = max(0, worker.reserved_s - PING_S)
        is_auto = self._settings.max_local_prefill_tokens is None
        has_fixed_size = not (self._registry.is_scaling or self._registry.is_autoscaled)
        if is_auto and changes_roles and has_fixed_size:
            self._roles.tick()
        else:
            self._roles.pause()

    def _misses(self, want: Want, peers: list[WorkerHandle]) -> CacheMisses:
        has_encoders = bool(want.images and self._registry.ready(Role.ENCODE))
        return CacheMisses(want.tokens, want.salt, peers, want.images, has_encoders, want.adapter)

    def _note(self, plan: Plan) -> Plan:
        for worker in filter(None, (plan.decoder, plan.prefiller)):
            worker.last_picked = next(self._picks)
        return plan

    def _sharing(self, want: Want, plan: Plan, misses: CacheMisses) -> Sharing:
        prefiller = plan.prefiller
        decoder = plan.decoder
        if prefiller is None:
            return Sharing(misses.holders_for(decoder))
        kept_by = keeper(want.tokens, prefiller, decoder, misses, self._registry.ready())
        return Sharing(
            holders=misses.holders_for(prefiller),
            is_spare_on_prefiller=kept_by is decoder,
            is_spare_on_decoder=kept_by is prefiller,
        )

    def _decoders(self, want: Want) -> list[WorkerHandle]:
        """With one role gone, the other does both jobs."""
        serving = self._registry.serving
        generation = serving(want.version, Role.GENERATION, want.total_tokens)
        return generation or serving(want.version, None, want.total_tokens)

    def _prefillers(self, want: Want, decoder: WorkerHandle) -> list[WorkerHandle]:
        """Two workers that each granted blocks for the other to fill could deadlock."""
        context = self._registry.serving(decoder.version, Role.CONTEXT, len(want.tokens) + 1)
        reachable = (each for each in context if each.peer.incarnation not in decoder.unreached)
        return [worker for worker in reachable if not worker.grants]

    def _pick_decoder(
        self, workers: list[WorkerHandle], want: Want, misses: CacheMisses
    ) -> WorkerHandle:
        pairing = self._settings.generation_pairing
        return pick(workers, pairing, misses.to_receive, want.stream_tokens, want.adapter)

    def _pick_prefiller(
        self, workers: list[WorkerHandle], want: Want, misses: CacheMisses
    ) -> WorkerHandle:
        pairing = self._settings.context_pairing
        return pick(workers, pairing, misses.to_compute, want.stream_tokens, want.adapter)

    def _plan(self, want: Want, may_split: bool, misses: CacheMisses) -> Plan | None:
        decoders = self._decoders(want)
        if not decoders:
            return None
        with_slots = [worker for worker in decoders if worker.free_batch_slots > 0]
        decoder = self._pick_decoder(with_slots or decoders, want, misses)
        uncached = misses.to_compute(decoder)
        if not may_split:
            return Plan(decoder, None, uncached, Reason.RETRY)
        if decoder.role is Role.CONTEXT:
            return Plan(decoder, None, uncached, Reason.NO_GENERATION_WORKER)
        prefillers = self._prefillers(want, decoder)
        if not prefillers:
            return Plan(decoder, None, uncached, Reason.NO_CONTEXT_WORKER)
        prefiller = self._pick_prefiller(prefillers, want, misses)
        split = Plan(decoder, prefiller, misses.to_compute(prefiller), Reason.SPLIT)
        threshold = self._settings.max_local_prefill_tokens
        if threshold is not None:
            local = Plan(decoder, None, uncached, Reason.BELOW_THRESHOLD)
            return split if uncached > threshold else local
        if want.is_light_prompt:
            # It is not weighed: it gets the worker, which stays free for the tenant's next ones.
            prefiller.reserved_s = _RESERVED_S
            return dataclasses.replace(split, clears_prefiller=_may_clear(prefiller))
        if not _has_timed(want, decoder, prefiller):
            return split  # That times both prefill and decode.
        demand = Demand(
            length=len(want.tokens),
            samples=want.samples,
            most_answer=want.tokens_left,
            uncached_on_generation=uncached,
            uncached_on_context=split.prefill_tokens,
        )
        is_on_cpu = decoder.info.settings.device == "cpu"
        pair = Pair(
            generation=decoder,
            context=prefiller,
            generation_per_context=len(decoders) / len(prefillers),
            shares_cores=is_on_cpu and not self._settings.is_on_cluster,
        )
        return self._weigh(demand, pair, want.adapter)

    def _weigh(self, demand: Demand, pair: Pair, adapter: Adapter | None) -> Plan:
        generation = pair.generation
        context = pair.context
        self._usual.note_prompt(demand, pair)
        weighing = Weighing(demand, self._usual, pair, self._settings.ttft_goal_s)
        if burst_s := weighing.burst_s():
            uncached = demand.uncached_on_context
            return Plan(generation, context, uncached, Reason.SPLIT, burst_s=burst_s)
        ways = [Way.SPLIT, Way.ON_GENERATION]
        if _can_decode(context, demand, adapter) and not weighing.must_keep_roles():
            ways.append(Way.ON_CONTEXT)
        if context.streams and _may_clear(context):
            ways.append(Way.CLEAR_AND_SPLIT)
        way = min(ways, key=weighing.cost)
        if way is Way.ON_GENERATION:
            reason = Reason.SHORT_PROMPT if weighing.is_prompt_short() else Reason.CONTEXT_BUSY
            local = Plan(generation, None, demand.uncached_on_generation, reason)
            if generation.info.settings.itl_goal_s is None:
                return local  # Half of each step is then the prompts', so none starves.
            # Patience is counted down by ticks, and the first may come at once. So one tick is
            # added, and half of another, since a short forecast can be out by more than itself.
            patience_s = _STARVED * weighing.ttft_s(way) + 1.5 * PING_S
            return dataclasses.replace(local, patience_s=patience_s)
        if way is Way.ON_CONTEXT:
            return Plan(context, None, demand.uncached_on_context, Reason.GENERATION_BUSY)
        clears = way is Way.CLEAR_AND_SPLIT
        return Plan(generation, context, demand.uncached_on_context, Reason.SPLIT, clears)


def _has_timed(want: Want, *workers: WorkerHandle) -> bool:
    """Whether the workers, between them, have timed the work that the request needs."""
    has_decoded = any(worker.status.decode_step_s for worker in workers)
    has_prefilled = any(worker.status.prefill_token_s for worker in workers)
    return has_prefilled and (has_decoded or want.tokens_left == 1)


def _may_clear(context: WorkerHandle) -> bool:
    """A migration pauses a stream for several steps, which would break an ITL goal that was set."""
    return context.info.settings.itl_goal_s is None


def _can_decode(context: WorkerHandle, demand: Demand, adapter: Adapter | None) -> bool:
    """It keeps a batch slot and an adapter's slot for prefills.

    It needs prefix caching to migrate streams away.
    """
    has_slots = context.free_batch_slots > demand.samples
    has_slots &= adapter is None or context.status.free_adapter_slots > 1
    fits = demand.length + demand.most_answer <= context.peer.max_seq_len
    return has_slots and fits and context.info.settings.block_reuse and not context.reserved_s
