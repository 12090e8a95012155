"""Chooses the trials that find a server's goodput. A rate is in requests per `--trial-s`."""

import math
from dataclasses import dataclass

FEWEST = 5  # requests in a trial: fewer would lack a long prompt
_CLOSE_ENOUGH = 1.1


def spare(count: int) -> int:
    """How many requests of a trial may miss the limits."""
    return count // 10


@dataclass
class Search:
    start: int
    passed: int = 0  # the largest trial that passed
    failed: int | None = None  # the smallest that failed

    def next(self) -> int | None:
        """None means that the goodput is known as well as trials of this length can tell."""
        if self.failed is None:
            return 4 * self.passed or max(FEWEST, self.start)
        if not self.passed:
            return max(FEWEST, self.failed // 2) if self.failed > FEWEST else None
        if self.failed <= max(self.passed + 1, self.passed * _CLOSE_ENOUGH):
            return None
        return max(self.passed + 1, math.isqrt(self.passed * self.failed))

    def note(self, count: int, passed: bool) -> None:
        if passed:
            self.passed = count
        else:
            self.failed = count
