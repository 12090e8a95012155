"""The routers that a worker hears from, and what it tells each of them.

A router gets its own requests' tokens at once. What the others cause reaches it a little later, so
a further router adds almost nothing to a step.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import astuple

from workers.cache.manager import KVCacheManager
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.protocol import PING_S, Load, Ping, Report, Retry, Status, Token, router_of

# A router that is silent for this long loses its requests. Ticks are counted, not seconds, so a
# worker that was itself paused blames no one.
LOST_AFTER_S = 30.0
_LATE_S = 0.05  # how stale the status and the others' load may be
_ENGAGED_S = 2.0  # After news of its own, a router hears of every change for this long.
_NO_LOAD = Load()


@dataclass(slots=True)
class News:
    tokens: list[Token] = field(default_factory=list)
    retries: list[Retry] = field(default_factory=list)
    prefilling: list[str] = field(default_factory=list)
    pong: bool = False
    unreached: list[str] = field(default_factory=list)
    slotless: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Router:
    ping: Ping
    quiet_s: float = 0.0
    is_new: bool = True
    status: Status | None = None  # as it was last told, and so is the next
    others: Load = _NO_LOAD
    told_s: float = 0.0
    engaged_s: float = 0.0  # until


class Routers:
    def __init__(self, incarnation: str, scheduler: Scheduler, cache: KVCacheManager) -> None:
        self._incarnation, self._scheduler, self._cache = incarnation, scheduler, cache
        self._routers: dict[str, _Router] = {}
        self._loads: dict[str, Load] = {}  # by router: what all the others have asked for
        self._counted_s, self._was_busy = 0.0, False

    def hear(self, ping: Ping) -> None:
        router = self._routers.setdefault(ping.router, _Router(ping))
        router.is_new |= router.quiet_s >= LOST_AFTER_S
        router.quiet_s = 0.0

    def forget(self, name: str) -> str | None:
        """Returns its address."""
        return router.ping.address if (router := self._routers.pop(name, None)) else None

    def tick(self) -> None:
        for router in self._routers.values():
            router.quiet_s += PING_S

    def is_lost(self, request: str) -> bool:
        router = self._routers.get(router_of(request))
        return router is None or router.quiet_s >= LOST_AFTER_S

    def report(self, status: Status, news: News, now: float) -> list[tuple[str, Report]]:
        """Each with the address to send it to."""
        cached, by_router, reports = self._cache.take_changes(), self._sort(news), []
        is_busy = status.running > 0
        is_due = news.pong or is_busy != self._was_busy
        if len(self._routers) > 1 and (is_due or now >= self._counted_s + _LATE_S):
            self._loads, self._counted_s = self._others_loads(), now
        self._was_busy = is_busy
        for name, router in self._routers.items():
            own, is_lost = by_router.get(name), router.quiet_s >= LOST_AFTER_S
            if is_lost and not own:
                continue
            pong, changes = news.pong and router.quiet_s <= 2 * PING_S, cached
            if not router.ping.dispatches:
                changes = {}
            elif router.is_new:
                changes = self._cache.everything()
            router.engaged_s = now + _ENGAGED_S if own else router.engaged_s
            is_late = is_due or router.is_new or now >= router.told_s + _LATE_S
            # In steady decoding only counters change, and a status costs more than a token.
            is_steady = own and _is_steady(own.tokens, router.status, status)
            is_wanted = is_late or (now < router.engaged_s and not is_steady)
            tells = is_wanted and status != router.status
            others = self._loads.get(name, _NO_LOAD) if len(self._routers) > 1 else _NO_LOAD
            if own or pong or changes or tells or others != router.others or router.is_new:
                own = own or News()
                report = Report(
                    self._incarnation,
                    status if tells else None,
                    own.tokens,
                    own.retries,
                    pong,
                    changes,
                    news.unreached,
                    own.prefilling,
                    others if others != router.others else None,
                    router.is_new,
                    own.slotless,
                )
                reports.append((router.ping.address, report))
                router.others, router.is_new = others, False
                if tells:
                    router.status, router.told_s = status, now
        return reports

    def _sort(self, news: News) -> dict[str, News]:
        by_router = defaultdict[str, News](News)
        for token in news.tokens:
            by_router[router_of(token.request)].tokens.append(token)
        for retry in news.retries:
            by_router[router_of(retry.request)].retries.append(retry)
        for request in news.prefilling:
            by_router[router_of(request)].prefilling.append(request)
        for request in news.slotless:
            by_router[router_of(request)].slotless.append(request)
        return by_router

    def _others_loads(self) -> dict[str, Load]:
        scheduler = self._scheduler
        outbound = (s for s in (*scheduler.running, *scheduler.waiting) if s.outbound is not None)
        by_router = defaultdict[str, list[Load]](list)
        for sequence in (*scheduler.sequences(), *outbound):
            by_router[router_of(sequence.request.id)].append(_load_of(sequence))
        loads = {name: _total(each) for name, each in by_router.items()}
        return {
            name: _total(load for other, load in loads.items() if other != name)
            for name in self._routers
        }


def _load_of(sequence: Sequence) -> Load:
    is_outbound = sequence.outbound is not None
    is_granted = sequence.prefiller is not None
    streams = 0 if is_outbound else len(sequence.samples)
    prefills_here = not is_granted and (is_outbound or not sequence.position)
    computed = sequence.lease.computed if sequence.lease else 0
    return Load(
        streams=streams,
        grants=int(is_granted),
        prefill_tokens=len(sequence.tokens) - computed if prefills_here else 0,
        prompts=streams if is_granted or not sequence.position else 0,
    )


def _total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*map(astuple, loads), strict=True)))


def _is_steady(tokens: list[Token], old: Status | None, new: Status) -> bool:
    def queues(s: Status) -> tuple[int, ...]:
        return s.running, s.waiting, s.transfers_in_flight, s.bytes_received, s.bytes_sent

    is_midway = bool(tokens) and all(token.position and not token.finish for token in tokens)
    return is_midway and old is not None and queues(old) == queues(new)
