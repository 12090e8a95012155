"""The arithmetic of one division of the batch slots: which tenant starts a job, and which pauses.

A tenant's *share* is its weight's part of all slots, among the tenants that have work. It may
always have its share, and slots that others leave spare go to the tenant that was served least.

Each router divides by itself, with what it has last heard of the others. So the rules also keep
routers from taking the same slots, and from all giving way at once.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from router.dispatch.accounts import Account, Claim, Usage


class Division:
    """It reads the accounts as they change, and changes nothing itself."""

    def __init__(
        self,
        accounts: Mapping[str, Account],
        others: Sequence[Mapping[str, Usage]],
        weights: Mapping[str, float],
        all_slots: float,
        router: str,
    ) -> None:
        """`others` has each other router's usage, by tenant. `all_slots` may be infinite."""
        self._others = others
        self._weights = weights
        self._all_slots = all_slots
        self._router = router
        self._slots_elsewhere = Counter[str]()
        for other in others:
            self._slots_elsewhere.update({name: use.slots for name, use in other.items()})
        self.accounts = {
            name: account
            for name, account in accounts.items()
            if account.has_work or self._slots_elsewhere[name]
        }
        self._tenants = set(self.accounts).union(*others)  # that have work on any router
        self._total_weight = sum(map(self._weight, self._tenants))
        self._led_tenants, self._takes_spare_slots = self._leads()

    @property
    def held(self) -> int:
        """The slots that this router's jobs hold."""
        return sum(account.slots for account in self.accounts.values())

    def share(self, tenant: str) -> float:
        share = self._all_slots * self._weight(tenant) / self._total_weight
        # Another router's backlog leaves no slot spare, so less than one would never be served.
        return max(1, share) if self._others else share

    def slots_of(self, tenant: str) -> int:
        """Through all routers."""
        own = self.accounts[tenant].slots if tenant in self.accounts else 0
        return own + self._slots_elsewhere[tenant]

    def rivals_of(self, tenant: str) -> set[str]:
        """The other tenants that have work."""
        return self._tenants - {tenant}

    def next_to_start(self, held_before: int) -> str | None:
        """The tenant whose first waiting job should start, even if that makes another pause.

        A router that may take no spare slots only refills the `held_before` that it had.
        """
        waiting = [name for name, account in self.accounts.items() if account.waiting]
        if entitled := list(filter(self._is_entitled, waiting)):
            return self._least_served(entitled)
        if not waiting:
            return None
        tenant = self._least_served(waiting)
        most = self._all_slots if self._takes_spare_slots else held_before
        fits = self._slots_needed(tenant) <= min(self._free(), most - self.held)
        return tenant if fits else None

    def next_to_pause(self) -> str | None:
        """While too many slots are held: the tenant that is furthest over its share."""
        holders_elsewhere = set(+self._slots_elsewhere)
        # Routers that have overshot together would all give way, so a lone tenant's excess stays.
        is_lone_and_spread = holders_elsewhere and len(holders_elsewhere | set(self.accounts)) == 1
        if self._free() >= 0 or is_lone_and_spread:
            return None
        return max(filter(self._can_give_way, self.accounts), key=self._excess, default=None)

    def must_yield_to_another_router(self, tenant: str) -> bool:
        """Whether its last job holds a slot that its more urgent job elsewhere lacks."""
        holding = self.accounts[tenant].holding
        is_over = self._free() < 0 < self._excess(tenant)
        return bool(holding) and is_over and self._is_outranked(tenant, holding[-1])

    def _weight(self, tenant: str) -> float:
        if tenant in self.accounts:
            return self.accounts[tenant].weight
        return self._weights.get(tenant, 1)

    def _free(self) -> float:
        return self._all_slots - self._slots_elsewhere.total() - self.held

    def _excess(self, tenant: str) -> float:
        return self.slots_of(tenant) - self.share(tenant)

    def _least_served(self, tenants: list[str]) -> str:
        return min(tenants, key=lambda name: self.accounts[name].served)

    def _slots_needed(self, tenant: str) -> int:
        return self.accounts[tenant].waiting[0].slots_needed(self.share(tenant))

    def _uses_elsewhere(self, tenant: str) -> list[Usage]:
        return [other[tenant] for other in self._others if tenant in other]

    def _is_outranked(self, tenant: str, claim: Claim) -> bool:
        uses = self._uses_elsewhere(tenant)
        return any(use.most_urgent_unserved < claim.priority for use in uses)

    def _portion(self, tenant: str, claim: Claim) -> float:
        """This router's part of the share. Routers with work as urgent divide that equally."""
        uses = self._uses_elsewhere(tenant)
        if not uses:
            return self.share(tenant)
        routers = 1
        for use in uses:
            held = use.least_urgent_held if use.slots else math.inf
            routers += min(held, use.most_urgent_unserved) <= claim.priority
        return max(1, self.share(tenant) / routers)

    def _is_entitled(self, tenant: str) -> bool:
        """Whether its first waiting job may start even if no slot is free.

        Otherwise a router with a backlog would refill each slot before another saw it free.
        """
        account = self.accounts[tenant]
        claim = account.waiting[0]
        needed = self._slots_needed(tenant)
        if tenant in self._led_tenants and self._excess(tenant) + needed <= 0:
            return True
        uses = self._uses_elsewhere(tenant)
        more_urgent = sum(use.slots for use in uses if use.least_urgent_held < claim.priority)
        fits_in_share = account.slots + needed <= self.share(tenant) - more_urgent
        is_below_portion = account.slots < self._portion(tenant, claim)
        return fits_in_share and is_below_portion and not self._is_outranked(tenant, claim)

    def _can_give_way(self, tenant: str) -> bool:
        account = self.accounts[tenant]
        if not account.holding or self._excess(tenant) <= 0:
            return False
        if not self._slots_elsewhere[tenant]:
            return True
        last = account.holding[-1]  # It keeps the job with which it reached its portion.
        return account.slots - last.slots >= self._portion(tenant, last)

    def _leads(self) -> tuple[set[str], bool]:
        """The tenants whose unused share is this router's to take, and whether spare slots are.

        All agree on one router for each. If several took the same slots, they would all give way,
        find them free, and take them again, for ever.
        """
        backlogs = [each for other in self._others for each in other.items() if each[1].has_backlog]
        if not backlogs:
            return set(self.accounts), True
        for name, account in self.accounts.items():
            if account.waiting:
                backlogs.append((name, account.usage(self._router)))
        backlogs.sort(key=lambda backlog: self._neediness(*backlog))
        leaders = {name: use.router for name, use in reversed(backlogs)}
        led = {name for name, router in leaders.items() if router == self._router}
        _, neediest = backlogs[0]
        return led, neediest.router == self._router

    def _neediness(self, tenant: str, use: Usage) -> tuple[float, str, float, int, str]:
        """Lower is needier. Every router works out the same order."""
        served = self.slots_of(tenant) / self._weight(tenant)
        return served, tenant, use.most_urgent_unserved, use.slots, use.router
