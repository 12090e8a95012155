"""The sequences that have no memory yet."""

from collections import deque

from workers.engine.sequence import Sequence


class Waiting:
    """One line for prompts that we read, and one for those that a context worker will.

    Either may overtake the other, except a sequence that has been refused memory.
    """

    def __init__(self) -> None:
        self.local: deque[Sequence] = deque()
        self.remote: deque[Sequence] = deque()

    def __len__(self) -> int:
        return len(self.local) + len(self.remote)

    def line_of(self, sequence: Sequence) -> deque[Sequence]:
        return self.local if sequence.context is None else self.remote

    def next_in(self, line: deque[Sequence]) -> Sequence | None:
        other = self.remote if line is self.local else self.local
        if not line or (other and other[0].refused and other[0].number < line[0].number):
            return None
        return line[0]
