"""A small linear programme whose columns arrive while it is being solved."""

import numpy as np

from corelot.auction.prefilter import Floats

TOLERANCE = 1e-7
_PIVOTS_PER_ROW = 10  # Ends a stall. The solution at hand is feasible all the same.


class LinearProgramme:
    """Minimise `costs @ x` where `x @ columns == targets` and `x >= 0`, by the revised simplex.

    The first columns are the unit vectors, so there is a solution from the start. Products go
    through `einsum`, because BLAS would round them differently for each number of threads.
    """

    def __init__(self, targets: Floats, unit_costs: Floats) -> None:
        self.columns, self.costs = np.eye(len(targets)), unit_costs
        self._basis = np.arange(len(targets))
        self._inverse, self._levels = np.eye(len(targets)), targets.copy()

    @property
    def duals(self) -> Floats:
        """What one more unit of each target would cost."""
        duals: Floats = np.einsum("i,ij->j", self.costs[self._basis], self._inverse)
        return duals

    @property
    def solution(self) -> Floats:
        levels = np.zeros(len(self.costs))
        levels[self._basis] = self._levels
        return levels

    def add(self, columns: Floats, costs: Floats) -> None:
        self.columns = np.concatenate([self.columns, columns])
        self.costs = np.concatenate([self.costs, costs])

    def solve(self) -> None:
        for _ in range(_PIVOTS_PER_ROW * len(self._basis)):
            reduced = self.costs - np.einsum("ij,j->i", self.columns, self.duals)
            entering = int(reduced.argmin())
            if reduced[entering] > -TOLERANCE or not self._pivot(entering):
                return

    def _pivot(self, entering: int) -> bool:
        direction = np.einsum("ij,j->i", self._inverse, self.columns[entering])
        rows = np.flatnonzero(direction > TOLERANCE)
        if not len(rows):
            return False
        # Among near ties the tolerance favours the largest pivot, which keeps the inverse accurate.
        leaving = rows[((self._levels[rows] + TOLERANCE / 100) / direction[rows]).argmin()]
        step, row = self._levels[leaving], self._inverse[leaving].copy()
        pivot = direction[leaving]
        direction[leaving] -= 1
        self._inverse -= np.outer(direction / pivot, row)
        self._levels = np.maximum(self._levels - direction * (step / pivot), 0)
        self._basis[leaving] = entering
        return True
