"""Divides the workers' batch slots among tenants by weight, and within a tenant by priority.

Workers serve what they are sent in one order, so a job waits here until it has a slot. One that
must give its slot up is cancelled and later submitted again, which changes no token. With one
tenant, jobs wait here only around the time that some open request has a priority.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from router.dispatch.dispatcher import Dispatcher, Job
from workers.protocol import Post, Role

# Workers go by the time of arrival, which all routers can tell. A job of a tenant that already has
# its whole share counts as this much later, so that a light tenant's prompt passes it.
_FULL_SHARE_S = 60.0
# How long a lone tenant's backlog stays here after the last request with a priority has ended.
# Otherwise each of a series of urgent requests would call the whole backlog back from the workers.
_BACKLOG_KEPT_S = 5.0


class Usage(Struct, frozen=True, array_like=True):
    """Of one tenant through one router, as the other routers hear of it."""

    slots: int
    worst: float  # the last priority that holds any
    wanted: float  # the first priority that has yet to run
    waits: bool = False  # whether any job has no slot
    router: str = ""  # It breaks ties.
    has_priorities: bool = False  # whether any open job has one


@dataclass(eq=False)
class _Claim:
    job: Job
    rank: tuple[int, int]  # its priority and its arrival
    samples: set[int] = field(default_factory=set)  # that wait
    slots: int = 0  # that it holds
    charged: int = 0  # of its generated tokens


@dataclass
class _Account:
    weight: float
    served: float = 0  # the tokens that it has had, over its weight
    waiting: list[_Claim] = field(default_factory=list)  # by rank, and so is the next
    holding: list[_Claim] = field(default_factory=list)
    slots: int = 0

    @property
    def has_priorities(self) -> bool:
        """Each list is sorted by priority, so any that is not 0 shows at one of its ends."""
        ends = self.waiting[:1] + self.waiting[-1:] + self.holding[:1] + self.holding[-1:]
        return any(claim.job.terms.priority for claim in ends)


class Shares:
    """It does no I/O: each method returns the messages to send to workers."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._registry = dispatcher, dispatcher.registry
        self._weights = {tenant.name: tenant.weight for tenant in self._registry.settings.tenants}
        self._has_several_tenants = len(self._weights) > 1
        self._priority_seen_us = -math.inf
        self._has_backlog = False  # whether the last division left any job waiting
        self._held = 0  # the slots that this router had after its last division
        self._accounts: dict[str, _Account] = {}
        self._claims: dict[Job, _Claim] = {}
        self._arrivals, self._now_us = itertools.count(1), 0
        self._elsewhere = Counter[str]()  # the slots that each tenant holds through other routers
        self._others: Sequence[Mapping[str, Usage]] = ()

    @property
    def usage(self) -> dict[str, Usage]:
        usage = {}
        for name, account in self._accounts.items():
            holding = account.holding
            unserved = account.waiting[:1] + [c for c in holding if _is_prompt(c.job)]
            wanted = min((claim.rank[0] for claim in unserved), default=math.inf)
            if holding or unserved:
                usage[name] = Usage(
                    slots=account.slots,
                    worst=holding[-1].rank[0] if holding else -math.inf,
                    wanted=wanted,
                    waits=bool(account.waiting),
                    router=self._dispatcher.name,
                    has_priorities=account.has_priorities,
                )
        return usage

    def hear(self, others: Sequence[Mapping[str, Usage]], now: float) -> list[Post]:
        """Each other router's `usage`."""
        if others == self._others:
            return []
        self._others = others
        self._elsewhere = sum(
            (Counter({n: u.slots for n, u in o.items()}) for o in others), Counter()
        )
        return self.tick(now)

    @property
    def waiting(self) -> int:
        return sum(len(account.waiting) for account in self._accounts.values())

    def submit(self, job: Job, samples: Iterable[int], now: float) -> list[Post]:
        """`now` is the Unix time."""
        self._now_us = max(self._now_us, int(1e6 * now))
        account, claim, samples = self._account(job), self._claims.get(job), set(samples)
        if claim and claim.slots:
            return self._dispatcher.submit(job, samples)
        if claim is None and samples:
            if not (account.waiting or account.holding):  # Time without work earns no credit.
                busy = [a.served for a in self._accounts.values() if a.waiting or a.holding]
                account.served = min(busy, default=0)
            job.place = job.place or next(self._arrivals)
            claim = self._claims[job] = _Claim(job, (job.terms.priority, job.place))
            claim.charged = sum(map(len, job.outputs))
            bisect.insort(account.waiting, claim, key=_rank)
        if claim:
            claim.samples |= samples
        return self._divide()

    def cancel(self, job: Job, samples: Iterable[int]) -> list[Post]:
        samples = list(samples)
        posts, claim = self._dispatcher.cancel(job, samples), self._claims.get(job)
        if claim:
            claim.samples.difference_update(samples)
            if not (claim.samples or job.attempts):
                self._end(claim)
                posts += self._divide()
        return posts

    def tick(self, now: float) -> list[Post]:
        """Call this every `PING_S`."""
        self._now_us = max(self._now_us, int(1e6 * now))
        for account in self._accounts.values():
            for claim in account.holding.copy():
                self._charge(account, claim)
                if not claim.job.attempts:
                    self._end(claim)
        return self._divide()

    def _divide(self) -> list[Post]:
        accounts, posts = self._accounts, list[Post]()
        if (room := self._room()) == math.inf:
            for account in accounts.values():
                posts += [p for _ in account.waiting.copy() for p in self._start(account, room)]
            self._has_backlog = False
            return posts
        active = {n: a for n, a in accounts.items() if a.waiting or a.slots or self._elsewhere[n]}
        total = sum(self._weights.get(name, 1) for name in set(active).union(*self._others))
        least = 1 if self._others else 0  # Another router's backlog leaves no slot spare.
        shares = {name: max(least, room * each.weight / total) for name, each in active.items()}
        leads, takes_spare = self._leads()

        def excess(name: str) -> float:
            return active[name].slots + self._elsewhere[name] - shares[name]

        def held() -> int:
            return sum(account.slots for account in active.values())

        def free() -> float:
            return room - self._elsewhere.total() - held()

        def is_outranked(name: str, claim: _Claim) -> bool:
            return any(name in o and o[name].wanted < claim.rank[0] for o in self._others)

        def portion(name: str, claim: _Claim) -> float:
            """Of its share, which the routers with work as urgent as this divide equally."""
            uses = [other[name] for other in self._others if name in other]
            rivals = sum(
                min(u.worst if u.slots else math.inf, u.wanted) <= claim.rank[0] for u in uses
            )
            return max(1, shares[name] / (1 + rivals)) if uses else shares[name]

        def is_entitled(name: str, need: int) -> bool:
            """Or a router with a backlog would refill each slot before another saw it free."""
            account, claim = active[name], active[name].waiting[0]
            uses = (other[name] for other in self._others if name in other)
            left = shares[name] - sum(use.slots for use in uses if use.worst < claim.rank[0])
            has_turn = account.slots < portion(name, claim) and account.slots + need <= left
            is_owed = excess(name) + need <= 0 and name in leads
            return is_owed or (has_turn and not is_outranked(name, claim))

        # A tenant gets its share even if no slot is free, and spare slots go to the least served.
        most = room if takes_spare else self._held
        while waiting := [name for name, account in active.items() if account.waiting]:
            needs = {name: _slots(active[name].waiting[0], shares[name]) for name in waiting}
            entitled = [name for name in waiting if is_entitled(name, needs[name])]
            name = min(entitled or waiting, key=lambda name: active[name].served)
            if not entitled and needs[name] > min(free(), most - held()):
                break
            posts += self._start(active[name], shares[name])
        # Routers that have overshot together would all give way, so one tenant's excess may stay.
        while free() < 0 and (len({*shares, *+self._elsewhere}) > 1 or not +self._elsewhere):
            over = [name for name in active if active[name].holding and excess(name) > 0]
            # It keeps the job with which it reached its portion.
            lasts = {name: active[name].holding[-1] for name in over}
            over = [
                name
                for name, last in lasts.items()
                if not self._elsewhere[name]
                or active[name].slots - last.slots >= portion(name, last)
            ]
            if not over:
                break
            posts += self._pause(active[max(over, key=excess)])
        for name, account in active.items():
            queue, holding = account.waiting, account.holding
            while holding and free() < 0 < excess(name) and is_outranked(name, holding[-1]):
                posts += self._pause(account)
            while queue and holding and queue[0].rank[0] < holding[-1].rank[0]:
                posts += self._pause(account) + self._start(account, shares[name])
        self._held = held()
        self._has_backlog = self.waiting > 0
        return posts

    def _leads(self) -> tuple[set[str], bool]:
        """The tenants whose unused share is this router's to take, and whether spare slots are.

        All agree on one router for each. If several took the same slots, they would all give way,
        find them free, and take them again, for ever.
        """
        backlogs = [(name, use) for o in self._others for name, use in o.items() if use.waits]
        if not backlogs:
            return set(self._accounts), True
        own, me = self.usage, self._dispatcher.name
        backlogs += [(name, use) for name, use in own.items() if use.waits]

        def need(backlog: tuple[str, Usage]) -> tuple[float, str, float, int, str]:
            name, use = backlog
            slots = self._elsewhere[name] + (own[name].slots if name in own else 0)
            return slots / self._weights.get(name, 1), name, use.wanted, use.slots, use.router

        backlogs.sort(key=need)
        leaders = {name: use.router for name, use in reversed(backlogs)}
        return {name for name in leaders if leaders[name] == me}, backlogs[0][1].router == me

    def _room(self) -> float:
        """With no worker, jobs go to the dispatcher, whose wait has a limit.

        Nor is any held while a version retires, since the upgrade waits for its answers.
        """
        is_needed = self._has_several_tenants or self._follows_priorities()
        is_on = is_needed and not self._registry.retiring
        workers = is_on and (self._registry.ready(Role.GENERATION) or self._registry.ready())
        return sum(w.info.settings.batch_slots for w in workers) if workers else math.inf

    def _follows_priorities(self) -> bool:
        is_here = any(account.has_priorities for account in self._accounts.values())
        is_elsewhere = any(use.has_priorities for other in self._others for use in other.values())
        if is_here or is_elsewhere:
            self._priority_seen_us = self._now_us
            return True
        is_recent = self._now_us - self._priority_seen_us < 1e6 * _BACKLOG_KEPT_S
        return self._has_backlog and is_recent

    def _has_rivals(self, tenant: str) -> bool:
        """Whether another tenant has work, on any router."""
        busy = {name for name, each in self._accounts.items() if each.waiting or each.holding}
        return bool(busy.union(*self._others) - {tenant})

    def _order(self, account: _Account, claim: _Claim, share: float) -> int:
        """Where a job will stand in the workers' queues, as a time in microseconds."""
        tenant = claim.job.terms.tenant.name
        self._now_us += 1
        order = self._now_us
        place = bisect.bisect(account.holding, claim.rank, key=_rank)
        if self._has_several_tenants:
            held = account.slots + self._elsewhere[tenant]
            order += int(1e6 * _FULL_SHARE_S * min(1, held / share))
            # The tenant may have held more when its last prompt came. That one still goes first.
            if place and _is_prompt(previous := account.holding[place - 1].job):
                order = max(order, (previous.order or 0) + 1)
        outranked = [each.job for each in account.holding[place:]]
        if outranked and self._has_rivals(tenant):
            # To stand before an old stream would be to stand before other tenants' prompts too.
            outranked = [job for job in outranked if _is_prompt(job)]
        return min([order, *((job.order or 0) - 1 for job in outranked)])

    def _start(self, account: _Account, share: float) -> list[Post]:
        claim = account.waiting.pop(0)
        job, samples = claim.job, claim.samples
        claim.slots, claim.samples = _slots(claim, share), set()
        if job.order is None:
            job.order = self._order(account, claim, share)
            job.has_rivals = self._has_rivals(job.terms.tenant.name)
            account.served += len(job.prompt) / account.weight
        bisect.insort(account.holding, claim, key=_rank)
        account.slots += claim.slots
        return self._dispatcher.submit(job, samples)

    def _pause(self, account: _Account) -> list[Post]:
        claim = account.holding[-1]
        samples = set(claim.job.attempts)
        self._end(claim)
        if samples:
            self._claims[claim.job], claim.samples = claim, samples
            bisect.insort(account.waiting, claim, key=_rank)
        return self._dispatcher.cancel(claim.job, samples)

    def _end(self, claim: _Claim) -> None:
        account = self._account(claim.job)
        self._charge(account, claim)
        queue = account.holding if claim.slots else account.waiting
        del queue[bisect.bisect_left(queue, claim.rank, key=_rank)], self._claims[claim.job]
        account.slots, claim.slots = account.slots - claim.slots, 0

    def _charge(self, account: _Account, claim: _Claim) -> None:
        before, claim.charged = claim.charged, sum(map(len, claim.job.outputs))
        account.served += max(0, claim.charged - before) / account.weight

    def _account(self, job: Job) -> _Account:
        tenant = job.terms.tenant
        return self._accounts.setdefault(tenant.name, _Account(tenant.weight))


def _rank(claim: _Claim) -> tuple[int, int]:
    return claim.rank


def _is_prompt(job: Job) -> bool:
    return not any(job.outputs)


def _slots(claim: _Claim, share: float) -> int:
    """A job with more samples than its tenant's share must still get to run."""
    return max(1, int(min(len(claim.samples), share)))
