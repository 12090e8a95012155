"""The routing policy: which workers prefill and decode a request, and which role each one has.

Time is counted in the decode steps that the workers measure, so no constant depends on a device.
"""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from router.dispatch.reasons import Reason
from router.dispatch.registry import WorkerHandle, WorkerRegistry
from router.settings import Pairing
from workers.protocol import PING_S, Role, WorkerInfo, block_hash, snapshot_hash

log = logging.getLogger(__name__)

_LONG_STEPS = 12  # A prompt is long if its prefill takes more than this many decode steps.
_TRANSFER_STEPS = 2  # what a KV transfer is taken to cost
_LEAST_PREFILL_SHARE = 0.2  # of a step, which a prefill takes however tight the ITL goal is
_RESERVED = 20  # After a long prefill, its worker takes no streams for this many times as long.
_MOST_RESERVED_S = 60  # so that one huge prompt, even if it is cancelled, idles no worker for long
_RESERVED_FOR_TENANT_S = 60
_STREAM_TOKENS = 256  # A stream's load, in prefill tokens, unless it has fewer left to generate.
_CROWD = 16  # More streams than this slow a decode step on any device.

_Uncached = Callable[[WorkerHandle], int]


@dataclass(frozen=True)
class Want:
    """What a sequence needs of its workers."""

    tokens: list[int]
    total_tokens: int
    salt: bytes = b""
    version: str | None = None  # None if any will do
    passes: bool = False  # whether it will go ahead of the prompts that workers have now


@dataclass(frozen=True)
class Plan:
    decoder: WorkerHandle
    prefiller: WorkerHandle | None  # None if the decoder does its own prefill
    prefill_tokens: int
    reason: Reason
    clears_prefiller: bool = False  # The prefiller's own streams should first migrate away.


class Policy:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry, self._settings = registry, registry.settings
        self._picks = itertools.count(1)
        self._prefilling = self._decoding = 0.0  # moving averages of busy prefillers, and streams
        self._wanted: Role | None = None  # the role that is short of workers
        self._wanted_s = 0.0

    def plan(self, want: Want, may_split: bool) -> Plan | None:
        plan = self._plan(want, may_split)
        return plan and self._note(plan)

    def migrate(self, want: Want, holder: WorkerHandle, needs_slot: bool) -> Plan | None:
        """Choose where a stream migrates from `holder`. It would stall without free KV blocks."""
        weight = min(want.total_tokens - len(want.tokens), _STREAM_TOKENS)
        needed = len(want.tokens) + weight
        others = [worker for worker in self._decoders(want) if worker is not holder]
        targets = [worker for worker in others if worker.status.free_tokens >= needed]
        with_slots = [worker for worker in targets if worker.free_batch_slots > 0]
        if not (targets := with_slots if with_slots or needs_slot else targets):
            return None
        unsent, uncached = _cache_misses(want, holder.info)
        target = _pick(targets, self._settings.generation_pairing, unsent, weight)
        # Take the blocks off its status now: more streams may migrate before its next report.
        target.status = replace(target.status, free_tokens=target.status.free_tokens - needed)
        prefiller = None if target.role is Role.CONTEXT else holder
        return self._note(Plan(target, prefiller, uncached(prefiller or target), Reason.MIGRATION))

    def tick(self, changes_roles: bool = True) -> None:
        """Call this every `PING_S`."""
        context = self._registry.ready(Role.CONTEXT)
        generation = self._registry.ready(Role.GENERATION)
        for worker in context:
            queued_s = worker.prefill_tokens * worker.status.prefill_token_s
            if queued_s < _MOST_RESERVED_S:  # A reservation must outlast its own prefill.
                worker.reserved_s = max(0, worker.reserved_s - PING_S)
        if self._registry.is_scaling or not changes_roles:
            self._wanted = None
        elif self._settings.max_local_prefill_tokens is None and context and generation:
            self._balance_roles(context, generation)

    def _note(self, plan: Plan) -> Plan:
        for worker in filter(None, (plan.decoder, plan.prefiller)):
            worker.last_picked = next(self._picks)
        return plan

    def _decoders(self, want: Want) -> list[WorkerHandle]:
        """With one role gone, the other does both jobs."""
        serving, version, tokens = self._registry.serving, want.version, want.total_tokens
        return serving(version, Role.GENERATION, tokens) or serving(version, None, tokens)

    def _plan(self, want: Want, may_split: bool) -> Plan | None:
        registry, settings, decoders = self._registry, self._settings, self._decoders(want)
        tokens, total_tokens = want.tokens, want.total_tokens
        if not decoders:
            return None
        decoders = [worker for worker in decoders if worker.free_batch_slots > 0] or decoders
        unsent, uncached = _cache_misses(want, decoders[0].info)
        weight = min(total_tokens - len(tokens), _STREAM_TOKENS)
        decoder = _pick(decoders, settings.generation_pairing, unsent, weight)

        def local(reason: Reason) -> Plan:
            return Plan(decoder, None, uncached(decoder), reason)

        if not may_split:
            return local(Reason.RETRY)
        if decoder.role is Role.CONTEXT:
            return local(Reason.NO_GENERATION_WORKER)
        # Two workers that each granted blocks for the other to fill could deadlock.
        prefillers = registry.serving(decoder.version, Role.CONTEXT, len(tokens) + 1)
        prefillers = [
            w for w in prefillers if not (w.grants or w.peer.incarnation in decoder.unreached)
        ]
        if not prefillers:
            return local(Reason.NO_CONTEXT_WORKER)
        prefiller = _pick(prefillers, settings.context_pairing, uncached, weight)
        split = Plan(decoder, prefiller, uncached(prefiller), Reason.SPLIT)
        if settings.max_local_prefill_tokens is not None:
            is_long = uncached(decoder) > settings.max_local_prefill_tokens
            return split if is_long else local(Reason.BELOW_THRESHOLD)
        if want.passes:
            # A prefiller that is kept free of streams need not pace this tenant's prompts.
            prefiller.reserved_s = max(prefiller.reserved_s, _RESERVED_FOR_TENANT_S)
            return Plan(
                decoder, prefiller, split.prefill_tokens, split.reason, _may_clear(prefiller)
            )
        return _weigh(local(Reason.SHORT_PROMPT), split, total_tokens)

    def _balance_roles(self, context: list[WorkerHandle], generation: list[WorkerHandle]) -> None:
        """Move a worker to the role that is short. The two thresholds lie apart, so none flaps."""
        patience_s = self._settings.change_role_after_s
        weight = min(1, 3 * PING_S / patience_s)
        self._prefilling += (sum(w.prefill_tokens > 0 for w in context) - self._prefilling) * weight
        self._decoding += (sum(w.streams - w.grants for w in generation) - self._decoding) * weight
        crowd, wanted = _crowd(generation[0], context[0]), None
        prefilling, decoding = self._prefilling, self._decoding
        if prefilling < 0.5 * (len(context) - 1) and decoding > crowd * len(generation):
            wanted = Role.GENERATION
        elif prefilling > 0.9 * len(context) and decoding < 3 * crowd * (len(generation) - 1):
            wanted = Role.CONTEXT
        self._wanted_s = self._wanted_s + PING_S if wanted is self._wanted else 0.0
        self._wanted = wanted
        if wanted and self._wanted_s >= patience_s:
            others = generation if wanted is Role.CONTEXT else context
            worker = min(others, key=lambda w: (w.streams, w.prefill_tokens))
            log.info("%s is now a %s worker", worker.id, wanted)
            worker.role, self._wanted_s = wanted, 0.0


def _weigh(local: Plan, split: Plan, total_tokens: int) -> Plan:
    """Choose the lower TTFT, unless an idle context worker can relieve a crowded decoder."""
    decoder, prefiller = local.decoder, split.prefiller
    assert prefiller is not None
    step_s, token_s = decoder.status.decode_step_s, _token_s(decoder, prefiller)
    if not (step_s and token_s):
        return split  # No costs are known yet, and a split request measures both.
    long = local.prefill_tokens * token_s > _LONG_STEPS * step_s
    spare = not (long or prefiller.reserved_s) and _can_decode(prefiller, total_tokens)
    if spare and decoder.streams >= max(_crowd(decoder, prefiller), prefiller.streams + 1):
        return Plan(prefiller, None, split.prefill_tokens, Reason.GENERATION_BUSY)
    # A long local prefill will be paced, since streams arrive meanwhile. A long remote one will
    # not, since the prefiller first migrates its streams away.
    clears = long and _may_clear(prefiller)
    paced_here, paced_there = long or decoder.streams > 0, prefiller.streams > 0 and not clears
    here_s = _prefill_s(decoder, prefiller, local.prefill_tokens, paced_here)
    there_s = _prefill_s(prefiller, decoder, split.prefill_tokens, paced_there)
    # Overrule the estimates here, or a prefiller that once seemed slow is never measured again.
    relieves = long and decoder.streams and not prefiller.prefill_tokens
    is_sooner_here = here_s <= there_s + _TRANSFER_STEPS * step_s
    if is_sooner_here and not relieves and not _would_miss_itl_goal(decoder):
        reason = Reason.CONTEXT_BUSY if prefiller.prefill_tokens else Reason.SHORT_PROMPT
        return Plan(decoder, None, local.prefill_tokens, reason)
    if long:
        reserved_s = min(_RESERVED * local.prefill_tokens * token_s, _MOST_RESERVED_S)
        prefiller.reserved_s = max(prefiller.reserved_s, reserved_s)
    return Plan(decoder, prefiller, split.prefill_tokens, split.reason, clears_prefiller=clears)


def _would_miss_itl_goal(decoder: WorkerHandle) -> bool:
    """Whether even the least prefill that a step takes would make its streams miss a set goal."""
    goal_s = decoder.info.settings.itl_goal_s
    if goal_s is None or not decoder.streams:
        return False
    share_for_prefill = 1 - decoder.status.decode_step_s / goal_s
    return share_for_prefill < _LEAST_PREFILL_SHARE


def _may_clear(prefiller: WorkerHandle) -> bool:
    """A migration pauses a stream for several steps, which would break an ITL goal that was set."""
    return prefiller.info.settings.itl_goal_s is None


def _prefill_s(worker: WorkerHandle, otherwise: WorkerHandle, tokens: int, is_paced: bool) -> float:
    """By its cost model, when it would end this prefill after those that it has already."""
    status, tokens = worker.status, worker.prefill_tokens + tokens
    tokens_s = tokens * _token_s(worker, otherwise)
    if is_paced and status.itl_goal_s:  # Of each step, prefill gets what decode leaves of the goal.
        return tokens_s / max(1 - status.decode_step_s / status.itl_goal_s, _LEAST_PREFILL_SHARE)
    return tokens_s + -(-tokens // worker.info.settings.max_num_tokens) * status.step_cost.fixed_s


def _can_decode(prefiller: WorkerHandle, total_tokens: int) -> bool:
    """It keeps a batch slot for prefills, and needs prefix caching to migrate streams away."""
    has_room = prefiller.free_batch_slots > 1 and total_tokens <= prefiller.peer.max_seq_len
    return has_room and prefiller.info.settings.block_reuse


def _token_s(worker: WorkerHandle, otherwise: WorkerHandle) -> float:
    return worker.status.prefill_token_s or otherwise.status.prefill_token_s


def _crowd(decoder: WorkerHandle, prefiller: WorkerHandle) -> float:
    """The batch size at which per-token work is a third of a decode step, and worth dividing."""
    step_s, token_s = decoder.status.decode_step_s, _token_s(decoder, prefiller)
    return min(step_s / token_s / 3, _CROWD) if step_s and token_s else _CROWD


def _pick(
    workers: list[WorkerHandle], pairing: Pairing, uncached: _Uncached, weight: int
) -> WorkerHandle:
    def load(worker: WorkerHandle) -> tuple[int, int]:
        tokens = worker.prefill_tokens + worker.streams * weight
        if pairing is Pairing.KV_CACHE_AWARE:
            tokens += uncached(worker)
        return 0 if pairing is Pairing.ROUND_ROBIN else tokens, worker.last_picked

    return min(workers, key=load)


def _cache_misses(want: Want, info: WorkerInfo) -> tuple[_Uncached, _Uncached]:
    """Two functions of a worker: the tokens whose KV it must receive, and those it must compute."""
    tokens, block_tokens = want.tokens, info.fingerprint.tokens_per_block
    is_recurrent = any(group.recurrent for group in info.fingerprint.state)
    first = block_hash(want.salt, tokens[:block_tokens])

    @functools.cache
    def keys() -> list[bytes]:
        starts = range(0, len(tokens) - block_tokens, block_tokens)
        blocks = (tokens[start : start + block_tokens] for start in starts)
        return list(itertools.accumulate(blocks, block_hash, initial=want.salt))[1:]

    def held(worker: WorkerHandle) -> int:
        """How many leading blocks it has. A prefix is evicted from its end, so we can bisect."""
        if first not in worker.cached:
            return 0
        return bisect.bisect_left(keys(), True, key=lambda key: key not in worker.cached)

    def uncached(worker: WorkerHandle) -> int:
        blocks = held(worker)
        while is_recurrent and blocks and snapshot_hash(keys()[blocks - 1]) not in worker.cached:
            blocks -= 1
        return len(tokens) - blocks * block_tokens

    return lambda worker: len(tokens) - held(worker) * block_tokens, uncached
