"""How long loads from one tier take, as measured lately."""

from collections import deque

_REMEMBERED = 4
# Without loads there would be no news that a slow tier has recovered, so old times are dropped.
_REMEMBERED_S = 60.0


class LoadTimes:
    def __init__(self) -> None:
        self.token_s = 0.0  # Zero until two loads have been timed: the first also connects.
        self._timed: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)  # when, and token_s

    def note(self, tokens: int, took_s: float, now: float) -> None:
        self._timed.append((now, took_s / tokens))
        self.tick(now)

    def tick(self, now: float) -> None:
        """It takes the best time, since a short load is mostly latency, and loads share a link."""
        while self._timed and self._timed[0][0] < now - _REMEMBERED_S:
            self._timed.popleft()
        times_s = [token_s for _, token_s in self._timed]
        self.token_s = min(times_s) if len(times_s) > 1 else 0.0
