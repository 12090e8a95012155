"""The proposer for a draft model: it holds what that model wrote at the end of the last step."""

from dataclasses import dataclass

import numpy as np

from workers.scheduler.rows import VACANT, RowTable
from workers.spec_decode.proposer import Chances
from workers.steps import Ints


@dataclass(slots=True)
class _Rate:
    """The share of recent guesses that were right."""

    value: float
    guesses: int  # The first value counts as this many.
    remembered: int

    def observe(self, is_right: bool) -> None:
        self.guesses = min(self.guesses + 1, self.remembered)
        self.value += (is_right - self.value) / self.guesses


@dataclass(frozen=True, slots=True)
class _Draft:
    tokens: list[int]
    start: int  # the place in the sequence that its first token is a guess for


class ModelProposer:
    def __init__(self, table: RowTable) -> None:
        self._table = table
        # A draft model knows no grammar, so its errors under one say little of other requests.
        self._worker_rates = {is_masked: _Rate(0.6, 4, 256) for is_masked in (False, True)}
        self._occupant = np.full(table.size, VACANT)  # whom each row's rate and draft are for
        self._rates: dict[int, _Rate] = {}
        self._rate_values = np.zeros(table.size)
        self._drafts: dict[int, _Draft] = {}

    def chances(self, rows: Ints, most: int) -> Chances:
        is_new = self._table.occupant[rows] != self._occupant[rows]
        for row in [*self._drafts, *rows[is_new].tolist()]:
            self._catch_up(row)
        return self._rate_values[rows, None] ** np.arange(1, most + 1)

    def propose(self, rows: Ints, lengths: Ints) -> list[list[int]]:
        drafts = []
        for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
            self._catch_up(row)
            drafts.append(self._drafts[row].tokens[:length] if row in self._drafts else [])
        return drafts

    def offer(self, row: int, draft: list[int]) -> None:
        """Call this once the row has the token that the draft follows."""
        self._catch_up(row)
        self._drafts[row] = _Draft(draft, self._table.length.item(row))

    def _catch_up(self, row: int) -> None:
        """Start afresh for a new sequence. Score and drop a draft that the sequence has passed."""
        table = self._table
        worker_rate = self._worker_rates[table.is_masked.item(row)]
        if self._occupant[row] != table.occupant[row]:
            self._occupant[row] = table.occupant[row]
            self._rates[row] = _Rate(worker_rate.value, guesses=12, remembered=32)
            self._drafts.pop(row, None)
        elif row in self._drafts and self._drafts[row].start < table.length[row]:
            draft = self._drafts.pop(row)
            for guess, token in zip(draft.tokens, table.tokens[row][draft.start :], strict=False):
                self._rates[row].observe(guess == token)
                worker_rate.observe(guess == token)
                if guess != token:
                    break
        self._rate_values[row] = self._rates[row].value
