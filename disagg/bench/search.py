"""Chooses the trials that find a server's goodput.

A trial's size is its rate, in requests per `--trial-s`. The size grows fourfold until a trial
fails, or halves until one passes. Each later trial lies between the largest size that has passed
and the smallest that has failed.
"""

import math
from dataclasses import dataclass

FEWEST_REQUESTS = 5  # A smaller trial would lack the mix's long prompt.
_CLOSE_ENOUGH = 1.1  # the ratio of a failing size to a passing one


def allowed_misses(requests: int) -> int:
    """How many requests of a trial may miss the limits."""
    return requests // 10


@dataclass
class TrialSizes:
    first: int
    largest_passed: int = 0  # 0 until a trial has passed
    smallest_failed: int | None = None

    def next(self) -> int | None:
        """None means that the goodput is known as well as trials of this length can tell."""
        passed = self.largest_passed
        failed = self.smallest_failed
        if failed is None:
            return 4 * passed if passed else max(FEWEST_REQUESTS, self.first)
        if not passed:
            can_shrink = failed > FEWEST_REQUESTS
            return max(FEWEST_REQUESTS, failed // 2) if can_shrink else None
        are_close = failed <= passed + 1 or failed <= passed * _CLOSE_ENOUGH
        if are_close:
            return None
        geometric_mean = math.isqrt(passed * failed)
        return max(passed + 1, geometric_mean)

    def note(self, size: int, passed: bool) -> None:
        if passed:
            self.largest_passed = size
        else:
            self.smallest_failed = size
