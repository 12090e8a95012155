"""The routers that a worker hears from, and what it tells each of them.

A router gets its own requests' tokens at once. What the others cause reaches it a little later, so
a further router adds almost nothing to a step.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from workers.engine.outbox import News, Outbox
from workers.kv.manager import KVCacheManager
from workers.protocol import PING_S, BlockText, Load, Ping, Report, Status
from workers.scheduler.scheduler import Scheduler
from workers.scheduler.sequence import Sequence

# A router that is silent for this long loses its requests. Ticks are counted, not seconds, so a
# worker that was itself paused blames no one.
LOST_AFTER_S = 30.0
_STALEST_S = 0.05  # of the status, and of the other routers' load
_ENGAGED_S = 2.0  # After news of its own, a router hears of every change for this long.
_NO_LOAD = Load()
_NO_NEWS = News()


@dataclass(slots=True)
class _Router:
    ping: Ping
    quiet_s: float = 0.0
    is_new: bool = True
    told_status: Status | None = None
    told_status_s: float = 0.0
    told_others: Load = _NO_LOAD
    engaged_until_s: float = 0.0

    @property
    def is_lost(self) -> bool:
        return self.quiet_s >= LOST_AFTER_S


class Routers:
    def __init__(self, incarnation: str, scheduler: Scheduler, cache: KVCacheManager) -> None:
        self._incarnation = incarnation
        self._scheduler = scheduler
        self._cache = cache
        self._features = scheduler.images.features
        self._routers: dict[str, _Router] = {}
        self._others_loads: dict[str, Load] = {}  # by router: what all the others have asked for
        self._counted_s = 0.0
        self._was_busy = False

    def hear(self, ping: Ping) -> None:
        router = self._routers.setdefault(ping.router, _Router(ping))
        router.is_new |= router.is_lost
        router.quiet_s = 0.0
        if ping.publishes and self._cache.block_texts is None:
            self._cache.block_texts = []

    def forget(self, name: str) -> str | None:
        """Returns its address."""
        router = self._routers.pop(name, None)
        return router.ping.address if router else None

    def tick(self) -> None:
        for router in self._routers.values():
            router.quiet_s += PING_S

    def is_lost(self, name: str) -> bool:
        return name not in self._routers or self._routers[name].is_lost

    def report(
        self, status: Status, outbox: Outbox, unreached: list[str], now: float
    ) -> list[tuple[str, Report]]:
        """A report for each router that has something to hear, with its address."""
        is_busy = status.running > 0
        is_due = outbox.has_pong or is_busy != self._was_busy
        self._was_busy = is_busy
        if len(self._routers) == 1:
            self._others_loads = {}
        elif is_due or now >= self._counted_s + _STALEST_S:
            self._others_loads = self._count_others_loads()
            self._counted_s = now

        cache_changes = self._cache.take_changes() | self._features.take_changes()
        block_texts = self._take_block_texts()
        on_disk, resets = outbox.store_news
        reports = []
        for name, router in self._routers.items():
            news = outbox.news.get(name)
            if router.is_lost and not news:
                continue
            if news:
                router.engaged_until_s = now + _ENGAGED_S
            pong = outbox.has_pong and router.quiet_s <= 2 * PING_S
            cached = self._cached_for(router, cache_changes)
            tells_status = _wants_status(router, status, news, is_due, now)
            others = self._others_loads.get(name, _NO_LOAD)
            tells_others = others != router.told_others
            tells_store = cached or on_disk or resets
            if not (news or pong or tells_store or tells_status or tells_others or router.is_new):
                continue
            news = news or _NO_NEWS
            report = Report(
                incarnation=self._incarnation,
                status=status if tells_status else None,
                single_tokens=news.single_tokens,
                stream_tokens=news.stream_tokens,
                retries=news.retries,
                pong=pong,
                cached=cached,
                unreached=unreached,
                prefilling=news.prefilling,
                others=others if tells_others else None,
                is_snapshot=router.is_new,
                requeued=news.requeued,
                on_disk=on_disk,
                disk_listings=news.disk_listings,
                block_texts=block_texts if router.ping.publishes else [],
                resets=resets,
                wanted_images=news.wanted_images,
                adapter_checks=news.adapter_checks,
            )
            reports.append((router.ping.address, report))
            router.is_new = False
            router.told_others = others
            if tells_status:
                router.told_status = status
                router.told_status_s = now
        return reports

    def _take_block_texts(self) -> list[BlockText]:
        texts = self._cache.block_texts
        if not texts:
            return []
        self._cache.block_texts = []
        return texts

    def _cached_for(self, router: _Router, changes: dict[bytes, int]) -> dict[bytes, int]:
        if not (router.ping.dispatches or router.ping.publishes):
            return {}
        return self._cache.everything() | self._features.everything() if router.is_new else changes

    def _count_others_loads(self) -> dict[str, Load]:
        table = self._scheduler.table
        requests = self._scheduler.requests
        if not (table.running or requests.waiting or requests.receiving):
            return {}
        loads: dict[str, dict[str, int]] = defaultdict(_no_counts)  # by router
        routers = table.router[table.is_stream]
        lengths = table.length[table.is_stream]
        for router, streams in Counter(routers.tolist()).items():
            loads[router]["streams"] = streams
            loads[router]["length_tokens"] = int(lengths[routers == router].sum())
        for sequence in requests.all_but_running_streams():
            _add_load(sequence, loads[sequence.router])
        return {name: _sum_of_others(loads, name) for name in self._routers}


def _sum_of_others(loads: dict[str, dict[str, int]], router: str) -> Load:
    total = _no_counts()
    for other, load in loads.items():
        if other != router:
            for name, count in load.items():
                total[name] += count
    return Load(**total)


def _no_counts() -> dict[str, int]:
    """A count for each field of `Load`."""
    return dict.fromkeys(Load.__struct_fields__, 0)


def _add_load(sequence: Sequence, load: dict[str, int]) -> None:
    is_outbound = sequence.outbound is not None
    is_split = sequence.prefiller is not None
    if not is_outbound:
        load["streams"] += len(sequence.samples)
        load["length_tokens"] += len(sequence.samples) * len(sequence.tokens)
        if is_split or not sequence.has_begun:
            load["prompts"] += len(sequence.samples)
    if is_split:
        load["grants"] += 1
    elif is_outbound or not sequence.has_begun:
        computed = sequence.lease.computed if sequence.lease else 0
        load["prefill_tokens"] += len(sequence.tokens) - computed


def _wants_status(
    router: _Router, status: Status, news: News | None, is_due: bool, now: float
) -> bool:
    told = router.told_status
    if status == told:
        return False
    if is_due or router.is_new or now >= router.told_status_s + _STALEST_S:
        return True
    # In steady decoding only counters change, and a status costs more than a token.
    is_midway = news is not None and news.is_midway
    is_steady = is_midway and told is not None and _queues(told) == _queues(status)
    return now < router.engaged_until_s and not is_steady


def _queues(status: Status) -> tuple[int, ...]:
    transfers = status.transfers_in_flight, status.bytes_received, status.bytes_sent
    return status.running, status.waiting, *transfers
