"""What the speculator asks of a source of drafts."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from workers.steps import Ints

Chances = NDArray[np.float64]


class Proposer(Protocol):
    """It reads the row table, and learns how good its guesses are from the tokens that come.

    So a guess need not be checked to be scored, and finding out that guesses are bad is free.
    """

    def chances(self, rows: Ints, most: int) -> Chances:
        """For each row: the chances that at least 1, 2, ... and `most` drafted tokens are right."""

    def propose(self, rows: Ints, lengths: Ints) -> list[list[int]]:
        """A draft for each row, of at most its length. It may be empty."""
