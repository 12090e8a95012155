"""What each tenant holds and waits for in one router, and what other routers hear of that."""

import bisect
import math
from dataclasses import dataclass, field

from msgspec import Struct

from router.dispatch.dispatcher import Job


class Usage(Struct, frozen=True, array_like=True):
    """Of one tenant through one router. A lower priority is more urgent."""

    slots: int
    least_urgent_held: float  # the priority of the last job that holds a slot
    most_urgent_unserved: float  # the priority of the first job that has yet to get a token
    has_backlog: bool = False  # whether any job has no slot
    router: str = ""  # It breaks ties.
    has_priorities: bool = False  # whether any open job has one


@dataclass(eq=False)
class Claim:
    """A job's claim on batch slots. It either holds some, or waits for them."""

    job: Job
    waiting_samples: set[int] = field(default_factory=set)
    slots: int = 0
    charged_tokens: int = 0  # those of its generated tokens that its account has counted

    @property
    def priority(self) -> int:
        return self.job.terms.priority

    def slots_needed(self, share: float) -> int:
        """A job with more samples than its tenant's share must still get to run."""
        return max(1, int(min(len(self.waiting_samples), share)))


def _rank(claim: Claim) -> tuple[int, int]:
    return claim.priority, claim.job.place


@dataclass
class Account:
    """One tenant's claims. Both lists are in order of priority, and then of arrival."""

    weight: float
    served: float = 0  # the tokens that it has had, over its weight
    waiting: list[Claim] = field(default_factory=list)
    holding: list[Claim] = field(default_factory=list)
    slots: int = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.holding)

    @property
    def has_priorities(self) -> bool:
        """Any priority that is not 0 shows at an end of one of the lists."""
        ends = self.waiting[:1] + self.waiting[-1:] + self.holding[:1] + self.holding[-1:]
        return any(claim.priority for claim in ends)

    def usage(self, router: str) -> Usage:
        unserved = self.waiting[:1] + [each for each in self.holding if not each.job.has_begun]
        return Usage(
            slots=self.slots,
            least_urgent_held=self.holding[-1].priority if self.holding else -math.inf,
            most_urgent_unserved=min((each.priority for each in unserved), default=math.inf),
            has_backlog=bool(self.waiting),
            router=router,
            has_priorities=self.has_priorities,
        )

    def add(self, claim: Claim) -> None:
        bisect.insort(self.holding if claim.slots else self.waiting, claim, key=_rank)
        self.slots += claim.slots

    def remove(self, claim: Claim) -> None:
        claims = self.holding if claim.slots else self.waiting
        del claims[bisect.bisect_left(claims, _rank(claim), key=_rank)]
        self.slots -= claim.slots

    def holders_around(self, claim: Claim) -> tuple[list[Claim], list[Claim]]:
        """The claims that hold slots and rank before this one, and those that rank after it."""
        place = bisect.bisect(self.holding, _rank(claim), key=_rank)
        return self.holding[:place], self.holding[place:]

    def charge(self, claim: Claim) -> None:
        """Count the tokens that its job has generated since the last time."""
        generated = sum(map(len, claim.job.outputs))
        self.served += max(0, generated - claim.charged_tokens) / self.weight
        claim.charged_tokens = generated
