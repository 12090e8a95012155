"""The clock, and links that keep their order but may be slow, cut or broken."""

import heapq
import itertools
from collections import defaultdict


class Clock:
    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._due, (when, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)


class Network:
    def __init__(self, clock, rng, latency_s):
        self._clock, self._rng, self._latency_s = clock, rng, latency_s
        self._last_s = defaultdict(float)
        self._cuts = {}  # link -> when it heals, and whether it loses what is sent meanwhile

    def cut(self, one, other, seconds, lossy):
        for link in (one, other), (other, one):
            heals_s, was_lossy = self._cuts.get(link, (0, False))
            if not (was_lossy and heals_s > self._clock.now):
                self._cuts[link] = self._clock.now + seconds, lossy

    def healed_s(self, source, target):
        return max(self._clock.now, self._cuts.get((source, target), (0,))[0])

    def delay_s(self):
        """Mostly short, and now and then very long."""
        return self._latency_s * self._rng.random() * (30 if self._rng.random() < 0.03 else 1)

    def send(self, source, target, deliver, message):
        link = source, target
        leaves_s = self.healed_s(source, target)
        if leaves_s == self._clock.now or not self._cuts[link][1]:
            self._last_s[link] = max(self._last_s[link], leaves_s + self.delay_s())
            self._clock.at(self._last_s[link], deliver, message)
