"""How many requests a disagg server split, and why it did not split the others."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from disagg.bench.stages import Record
from router.dispatch.reasons import Reason


@dataclass(frozen=True)
class Splits:
    """Each request that was sent is in one of the three."""

    split: int
    not_split: dict[str, int]  # by reason, the commonest first
    unknown: int  # The server no longer lists them, or never sent them to a worker.

    @property
    def known(self) -> int:
        return self.split + sum(self.not_split.values())


def count_splits(records: Iterable[Record], requests: int) -> Splits | None:
    """None if the server gave no reason for any of the requests."""
    reasons = Counter(record.reason for record in records if record.reason)
    if not reasons:
        return None
    unknown = requests - reasons.total()
    split = reasons.pop(Reason.SPLIT, 0)
    return Splits(split, dict(reasons.most_common()), unknown)
