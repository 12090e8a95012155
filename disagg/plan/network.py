"""The simulated clock, and links that keep their order but may be slow, cut or broken."""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_Link = tuple[str, str]
_SLOWEST = 30  # times the usual latency


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = itertools.count()

    def at(self, when: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._due, (when, next(self._order), action, arguments))

    def after(self, delay_s: float, action: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + delay_s, action, *arguments)

    def step(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)


class Network:
    def __init__(self, clock: Clock, rng: random.Random, latency_s: float) -> None:
        self._clock = clock
        self._rng = rng
        self._latency_s = latency_s
        self._last_s = defaultdict[_Link, float](float)
        # When each heals, and whether it loses what is sent meanwhile.
        self._cuts: dict[_Link, tuple[float, bool]] = {}

    def cut(self, one: str, other: str, seconds: float, lossy: bool) -> None:
        for link in (one, other), (other, one):
            heals_s, was_lossy = self._cuts.get(link, (0, False))
            if not (was_lossy and heals_s > self._clock.now):
                self._cuts[link] = self._clock.now + seconds, lossy

    def healed_s(self, source: str, target: str) -> float:
        return max(self._clock.now, self._cuts.get((source, target), (0,))[0])

    def delay_s(self) -> float:
        """Mostly short, and now and then very long."""
        return self._latency_s * self._rng.random() * (_SLOWEST if self._rng.random() < 0.03 else 1)

    @property
    def longest_delay_s(self) -> float:
        return self._latency_s * _SLOWEST

    def send(
        self, source: str, target: str, deliver: Callable[[Any], object], message: object
    ) -> None:
        link = source, target
        leaves_s = self.healed_s(source, target)
        if leaves_s == self._clock.now or not self._cuts[link][1]:
            self._last_s[link] = max(self._last_s[link], leaves_s + self.delay_s())
            self._clock.at(self._last_s[link], deliver, message)
