"""How long loads from one tier take, as measured lately."""

from collections import deque

# A load leaves the device to others, so it may take this much longer than computing would.
ALLOWANCE_S = 0.1
_REMEMBERED = 4  # quick loads, and as many slow ones
# Without loads there would be no news that a slow tier has recovered, so old times are dropped.
_REMEMBERED_S = 60.0

_Timed = deque[tuple[float, float]]  # for each load: when it ended, and its time for a token


class LoadTimes:
    """A load that ends within the allowance is *quick*. Its time may be all latency.

    So a quick load can show that a tier is faster than was thought, but never that it is slow.
    """

    def __init__(self) -> None:
        self.token_s = 0.0  # Zero until two loads have been slow: the first also connects.
        self._quick: _Timed = deque(maxlen=_REMEMBERED)
        self._slow: _Timed = deque(maxlen=_REMEMBERED)

    def note(self, tokens: int, took_s: float, now: float) -> None:
        timed = self._slow if took_s > ALLOWANCE_S else self._quick
        timed.append((now, took_s / tokens))
        self.tick(now)

    def tick(self, now: float) -> None:
        """It takes the best time, since loads share a link."""
        for timed in (self._quick, self._slow):
            while timed and timed[0][0] < now - _REMEMBERED_S:
                timed.popleft()
        times_s = [token_s for _, token_s in (*self._quick, *self._slow)]
        self.token_s = min(times_s) if len(self._slow) > 1 else 0.0
