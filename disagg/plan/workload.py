"""The requests that a plan is for."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from disagg.bench import trace
from disagg.bench.workloads import Arrival, poisson
from disagg.plan.tiers import cached_blocks

# Where in a long trace a trial's requests come from. The first third of a trial only warms up.
_WINDOWS = (0.2, 0.8, 0, 1 / 3, 2 / 3, 1)
_POPULAR = 32  # A block in more prompts than this is a system prompt, and not one conversation's.


@dataclass(frozen=True)
class Workload:
    requests: list[Arrival]  # a trace's, or one that stands for all
    _by_capacity: dict[int, "Workload"] = field(default_factory=dict, init=False, compare=False)

    def with_store(self, capacity_tokens: int) -> "Workload":
        """Each request says what a KV store of this size would have of it, from the whole trace."""
        if capacity_tokens not in self._by_capacity:
            pairs = zip(self.requests, cached_blocks(self.requests, capacity_tokens), strict=True)
            requests = [each._replace(stored_blocks=count) for each, count in pairs]
            self._by_capacity[capacity_tokens] = Workload(requests)
        return self._by_capacity[capacity_tokens]

    def arrivals(self, rate: float, count: int, cells: int = 1) -> list[Arrival]:
        """About `count` requests at this rate, for one of a layout's `cells` equal parts."""
        if len(self.requests) == 1:
            return poisson([self.requests[0].shape], count, count / rate, seed=0)
        pool = self._for_one_cell(count, cells)
        return trace.at_rate(_joined(pool, _places(len(pool), count)), rate)

    def _for_one_cell(self, fewest: int, cells: int) -> list[Arrival]:
        """A cell gets whole conversations, and so a part of each burst.

        If it has too few requests, the trace is replayed for the next cell's conversations. Once
        every cell's have been used, they come again with new blocks, which no cache holds.
        """
        period_s = self.requests[-1].at_s * (1 + 1 / len(self.requests))
        pool: list[Arrival] = []
        replays = 0
        while len(pool) < fewest:
            lap, cell = divmod(replays, cells)
            for each, conversation in zip(self.requests, self._conversations, strict=True):
                if conversation % cells == cell:
                    blocks = tuple(hash((lap, block)) for block in each.blocks)
                    pool.append(each._replace(at_s=each.at_s + replays * period_s, blocks=blocks))
            replays += 1
        return pool

    @cached_property
    def longest(self) -> int:
        return max(each.shape.prompt_tokens + each.shape.answer_tokens for each in self.requests)

    @cached_property
    def means(self) -> tuple[float, float, float]:
        """The tokens of a prompt, those of them that no earlier prompt has, and an answer's."""
        seen: set[int] = set()
        new_tokens = []
        for _, shape, blocks, block_tokens, _ in self.requests:
            shared_blocks = list(itertools.takewhile(seen.__contains__, blocks))
            new_tokens.append(max(1, shape.prompt_tokens - block_tokens * len(shared_blocks)))
            seen.update(blocks)
        prompt = statistics.fmean(each.shape.prompt_tokens for each in self.requests)
        answer = statistics.fmean(each.shape.answer_tokens for each in self.requests)
        return prompt, statistics.fmean(new_tokens), answer

    @cached_property
    def _conversations(self) -> list[int]:
        """Each request's conversation, numbered in the order that they began.

        A conversation is known by its first block that is not part of a system prompt.
        """
        uses = Counter(block for each in self.requests for block in each.blocks)
        numbers: dict[object, int] = {}
        conversations = []
        for each in self.requests:
            own_blocks = (block for block in each.blocks if uses[block] <= _POPULAR)
            key = next(own_blocks, object())  # With no such block, a request stands alone.
            conversations.append(numbers.setdefault(key, len(numbers)))
        return conversations


def _places(available: int, count: int) -> list[int]:
    """Which requests a trial takes: the first ones of a short trace, or windows of a long one."""
    if available <= 2 * count:
        return list(range(count))
    size = count // len(_WINDOWS)
    starts = [int(share * (available - size)) for share in _WINDOWS]
    return [start + offset for start in starts for offset in range(size)]


def _joined(pool: list[Arrival], places: list[int]) -> list[Arrival]:
    """The requests at those places, from time 0. Each keeps the gap that came before it."""
    joined: list[Arrival] = []
    at_s = 0.0
    for place in places:
        if joined and place > 0:
            at_s += pool[place].at_s - pool[place - 1].at_s
        joined.append(pool[place]._replace(at_s=at_s))
    return joined
