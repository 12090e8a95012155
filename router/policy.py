"""Who reads a prompt, who answers it, and which role each worker has.

Time is counted in the decoding steps that the workers measure, so no constant here knows a device.
"""

import bisect
import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from router.roster import Member, Roster
from router.settings import Pairing
from workers.protocol import PING_S, Role, WorkerInfo, block_key, snapshot_key

log = logging.getLogger(__name__)

_LONG_STEPS = 12  # A prompt that takes longer than this to read is long.
_HANDOFF_STEPS = 2
_SLOWED = 3  # Reading beside streams takes this many times as long, since they come first.
_RESERVED = 20  # A long prompt keeps its reader free of streams for this many times its length.
_STREAM_TOKENS = 256  # A stream weighs as much as reading this many tokens, or what it may write.
_CROWD = 16  # More streams than this slow a step on any device.

_Uncached = Callable[[Member], int]


@dataclass(frozen=True)
class Plan:
    writer: Member
    reader: Member | None  # None if the writer reads for itself
    unread_tokens: int
    clears_reader: bool = False  # The reader should first hand its own streams over.


class Policy:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._settings = roster, roster.settings
        self._picks = itertools.count(1)
        self._reading = self._decoding = 0.0  # busy context workers, and streams, on average
        self._wanted: Role | None = None  # the role that is short of workers
        self._wanted_s = 0.0

    def plan(self, tokens: list[int], total_tokens: int, may_split: bool) -> Plan | None:
        plan = self._plan(tokens, total_tokens, may_split)
        return plan and self._note(plan)

    def hand_over(
        self, tokens: list[int], total_tokens: int, holder: Member, needs_slot: bool
    ) -> Plan | None:
        """Who takes a stream from `holder`. Without memory for it, the stream would stall there."""
        weight = min(total_tokens - len(tokens), _STREAM_TOKENS)
        takers = [
            member
            for member in self._writers(total_tokens)
            if member is not holder and member.status.free_tokens >= len(tokens) + weight
        ]
        seated = [member for member in takers if member.free_seats > 0]
        if not (takers := seated if seated or needs_slot else takers):
            return None
        unsent, uncached = _lacks(tokens, holder.info)
        taker = _pick(takers, self._settings.generation_pairing, unsent, weight)
        # Its next report will say so too, but more streams may move before then.
        free_tokens = taker.status.free_tokens - len(tokens) - weight
        taker.status = replace(taker.status, free_tokens=free_tokens)
        reader = None if taker.role is Role.CONTEXT else holder
        return self._note(Plan(taker, reader, uncached(reader or taker)))

    def tick(self) -> None:
        """Call this every `PING_S`."""
        context, generation = self._roster.ready(Role.CONTEXT), self._roster.ready(Role.GENERATION)
        for member in context:
            member.reserved_s = max(0, member.reserved_s - PING_S)
        if self._roster.is_scaling:
            self._wanted = None
        elif self._settings.max_local_prefill_tokens is None and context and generation:
            self._reconsider_roles(context, generation)

    def _note(self, plan: Plan) -> Plan:
        for member in filter(None, (plan.writer, plan.reader)):
            member.last_picked = next(self._picks)
        return plan

    def _writers(self, total_tokens: int) -> list[Member]:
        """With one role gone, the other does both jobs."""
        roster = self._roster
        return roster.ready(Role.GENERATION, total_tokens) or roster.ready(None, total_tokens)

    def _plan(self, tokens: list[int], total_tokens: int, may_split: bool) -> Plan | None:
        roster, settings, writers = self._roster, self._settings, self._writers(total_tokens)
        if not writers:
            return None
        writers = [member for member in writers if member.free_seats > 0] or writers
        unsent, uncached = _lacks(tokens, writers[0].info)
        weight = min(total_tokens - len(tokens), _STREAM_TOKENS)
        writer = _pick(writers, settings.generation_pairing, unsent, weight)
        local = Plan(writer, None, uncached(writer))
        if writer.role is Role.CONTEXT or not may_split:
            return local
        # Two workers that each held memory for the other to fill could wait for ever.
        readers = [m for m in roster.ready(Role.CONTEXT, len(tokens) + 1) if not m.grants]
        readers = [m for m in readers if m.peer.incarnation not in writer.unreached]
        if not readers:
            return local
        reader = _pick(readers, settings.context_pairing, uncached, weight)
        split = Plan(writer, reader, uncached(reader))
        if settings.max_local_prefill_tokens is None:
            return _weigh(local, split, total_tokens)
        return split if local.unread_tokens > settings.max_local_prefill_tokens else local

    def _reconsider_roles(self, context: list[Member], generation: list[Member]) -> None:
        """Neither change can bring about the other's condition, so a steady load settles."""
        patience_s = self._settings.change_role_after_s
        weight = min(1, 3 * PING_S / patience_s)
        self._reading += (sum(m.unread_tokens > 0 for m in context) - self._reading) * weight
        self._decoding += (sum(m.streams - m.grants for m in generation) - self._decoding) * weight
        crowd, wanted = _crowd(generation[0], context[0]), None
        if self._reading < 0.5 * (len(context) - 1) and self._decoding > crowd * len(generation):
            wanted = Role.GENERATION
        elif self._reading > 0.9 * len(context) and self._decoding < 3 * crowd * len(
            generation[1:]
        ):
            wanted = Role.CONTEXT
        self._wanted_s = self._wanted_s + PING_S if wanted is self._wanted else 0.0
        self._wanted = wanted
        if wanted and self._wanted_s >= patience_s:
            others = generation if wanted is Role.CONTEXT else context
            member = min(others, key=lambda m: (m.streams, m.unread_tokens))
            log.info("%s is now a %s worker", member.id, wanted)
            member.role, self._wanted_s = wanted, 0.0


def _weigh(local: Plan, split: Plan, total_tokens: int) -> Plan:
    """Choose the sooner first token, unless an idle context worker can relieve a crowded writer."""
    writer, reader = local.writer, split.reader
    assert reader is not None
    step_s, token_s = writer.status.decode_step_s, _token_s(writer, reader)
    if not (step_s and token_s):
        return split  # which measures both
    long = local.unread_tokens * token_s > _LONG_STEPS * step_s
    spare = not (long or reader.reserved_s) and _can_answer(reader, total_tokens)
    if spare and writer.streams >= max(_crowd(writer, reader), reader.streams + 1):
        return Plan(reader, None, split.unread_tokens)
    here_s = (writer.unread_tokens + local.unread_tokens) * token_s
    there_s = (reader.unread_tokens + split.unread_tokens) * _token_s(reader, writer)
    here_s *= _SLOWED if long or writer.streams else 1  # Streams will come before a long one ends.
    there_s *= _SLOWED if reader.streams and not long else 1
    # Were it left to the estimates, a reader that once seemed slow would never be measured again.
    relieves = long and writer.streams and not reader.unread_tokens
    if here_s <= there_s + _HANDOFF_STEPS * step_s and not relieves:
        return local
    if long:
        reader.reserved_s = max(reader.reserved_s, _RESERVED * local.unread_tokens * token_s)
    return Plan(writer, reader, split.unread_tokens, clears_reader=long)


def _can_answer(reader: Member, total_tokens: int) -> bool:
    """It keeps a seat for prompts. It hands streams over from its cache, so it must have one."""
    has_room = reader.free_seats > 1 and total_tokens <= reader.peer.max_seq_len
    return has_room and reader.info.settings.block_reuse


def _token_s(member: Member, otherwise: Member) -> float:
    return member.status.prefill_token_s or otherwise.status.prefill_token_s


def _crowd(writer: Member, reader: Member) -> float:
    """How many streams make a third of a step's time. Fewer gain little from a second worker."""
    step_s, token_s = writer.status.decode_step_s, _token_s(writer, reader)
    return min(step_s / token_s / 3, _CROWD) if step_s and token_s else _CROWD


def _pick(members: list[Member], pairing: Pairing, uncached: _Uncached, weight: int) -> Member:
    def burden(member: Member) -> tuple[int, int]:
        tokens = member.unread_tokens + member.streams * weight
        if pairing is Pairing.KV_CACHE_AWARE:
            tokens += uncached(member)
        return 0 if pairing is Pairing.ROUND_ROBIN else tokens, member.last_picked

    return min(members, key=burden)


def _lacks(tokens: list[int], info: WorkerInfo) -> tuple[_Uncached, _Uncached]:
    """How many of these tokens a worker would have to be sent, and how many to read."""
    block_tokens = info.fingerprint.tokens_per_block
    is_recurrent = any(group.recurrent for group in info.fingerprint.state)
    first = block_key(b"", tokens[:block_tokens])

    @functools.cache
    def keys() -> list[bytes]:
        starts = range(0, len(tokens) - block_tokens, block_tokens)
        blocks = (tokens[start : start + block_tokens] for start in starts)
        return list(itertools.accumulate(blocks, block_key, initial=b""))[1:]

    def held(member: Member) -> int:
        """A worker evicts a prefix from its end."""
        if first not in member.cached:
            return 0
        return bisect.bisect_left(keys(), True, key=lambda key: key not in member.cached)

    def unread(member: Member) -> int:
        blocks = held(member)
        while is_recurrent and blocks and snapshot_key(keys()[blocks - 1]) not in member.cached:
            blocks -= 1
        return len(tokens) - blocks * block_tokens

    return lambda member: len(tokens) - held(member) * block_tokens, unread
