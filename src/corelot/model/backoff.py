"""Exponential back-off."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

_MOST_DOUBLINGS = 64  # A float would overflow in the end.


class Backoff(NamedTuple):
    """A delay in seconds that doubles with each failure in a row, up to a limit."""

    first: float
    longest: float

    def after(self, failures: int) -> float:
        return min(self.first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), self.longest)

    def delays(self) -> Iterator[float]:
        return map(self.after, count(1))
