"""The worker's one copy of each request's `TokenRules`.

A request may have a thousand prompts, and rules that take megabytes. So whoever sends prompts to a
worker sends the rules with the first, and only their key for as long as that worker has others of
them. The worker keeps rules a little longer than it needs them, since a message may be on its way.
If it lacks them all the same, it hands the request back, and the retry carries them.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from workers.protocol import Request, TokenRules
from workers.steps import Compile, Release

_KEPT_TICKS = 4


@dataclass(slots=True)
class _KeptRules:
    rules: TokenRules
    idle_ticks: int = 0


class RuleBook:
    def __init__(self) -> None:
        self._entries: dict[bytes, _KeptRules] = {}
        self._compiling: dict[int, bytes] = {}  # keys, by the number of their `Compile`
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def lacks(self, request: Request) -> bool:
        rules = request.sampling.rules
        return rules.is_omitted and rules.key not in self._entries

    def add(self, request: Request) -> Iterator[Compile]:
        """Keep the request's rules. The ranks compile new ones that mask tokens."""
        rules = request.sampling.rules
        if not rules.key or rules.key in self._entries:
            return
        self._entries[rules.key] = _KeptRules(rules)
        if rules.is_masked:
            number = next(self._numbers)
            self._compiling[number] = rules.key
            yield Compile(number, rules, request.salt)

    def with_kept_rules(self, request: Request) -> Request:
        if not (key := request.sampling.rules.key):
            return request
        entry = self._entries[key]
        entry.idle_ticks = 0
        return request.with_rules(entry.rules)

    def finish_compile(self, number: int) -> None:
        del self._compiling[number]

    def uncompiled(self) -> set[bytes]:
        """A request with one of these keys stays out of the batch, so that no step waits."""
        return set(self._compiling.values())

    def tick(self, in_use: Container[bytes]) -> Iterator[Release]:
        """Forget the rules that have not been in use for a few ticks."""
        uncompiled = self.uncompiled()
        for key, entry in list(self._entries.items()):
            is_needed = key in in_use or key in uncompiled
            entry.idle_ticks = 0 if is_needed else entry.idle_ticks + 1
            if entry.idle_ticks > _KEPT_TICKS:
                del self._entries[key]
                if entry.rules.is_masked:
                    yield Release(key)
