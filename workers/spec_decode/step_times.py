"""How much longer than a plain step each kind of step with drafts takes, as measured lately."""

from dataclasses import dataclass
from typing import NamedTuple

_REMEMBERED_TIMES = 8
_FORGOTTEN_AFTER_STEPS = 512  # A kind that has been forgotten is tried again.


class StepKind(NamedTuple):
    streams: int
    extra_tokens: int  # beyond one for each stream
    passes: int  # of a draft model

    def rounded(self) -> "StepKind":
        """Steps of nearly one size share their times."""
        return StepKind(_leading(self.streams, 2), _leading(self.extra_tokens, 3), self.passes)


@dataclass(slots=True)
class _Slowdown:
    value: float
    last_step: int
    times: int = 1


class StepTimes:
    def __init__(self) -> None:
        self._slowdowns: dict[StepKind, _Slowdown] = {}

    def slowdown(self, kind: StepKind, step_number: int) -> float | None:
        """None if this kind has not been timed lately."""
        known = self._recent(kind.rounded(), step_number)
        return known.value if known else None

    def observe(self, kind: StepKind, slowdown: float, step_number: int) -> None:
        kind = kind.rounded()
        if known := self._recent(kind, step_number):
            known.times = min(known.times + 1, _REMEMBERED_TIMES)
            known.last_step = step_number
            known.value += (min(slowdown, 2 * known.value) - known.value) / known.times
        elif slowdown > 0:
            self._slowdowns[kind] = _Slowdown(slowdown, step_number)

    def _recent(self, kind: StepKind, step_number: int) -> _Slowdown | None:
        """A kind that was timed only once or twice may have been unlucky, and is forgotten soon."""
        known = self._slowdowns.get(kind)
        if known is None:
            return None
        life_steps = _FORGOTTEN_AFTER_STEPS * known.times // _REMEMBERED_TIMES
        return known if step_number - known.last_step < life_steps else None


def _leading(number: int, bits: int) -> int:
    """The number with all but so many of its leading bits cleared."""
    dropped = max(0, number.bit_length() - bits)
    return number >> dropped << dropped
