"""Patterns: how many instances of each shape one node takes, and on which NUMA node."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corelot.auction.filter_masks import Mask
from corelot.auction.pack.knapsack import Counts, best_loads
from corelot.auction.prefilter import Floats

_QUICK_WIDTH = 6

Pattern = Counts
"""A row for each NUMA node, tightest first, and a last for the machine; a column for each shape."""
Turns = list[tuple[int, Mask]]
"""An order in which to fill a pattern's rows, with the shapes that each may take."""


class Shapes(NamedTuple):
    """Instances with equal constraints and requests are one shape. Arrays have a row for each."""

    sizes: Floats
    bound: Mask
    constraints: NDArray[np.intp]
    """Positions in `Space.allowed`."""
    prices: Floats
    """How urgent it is to place one."""

    def only(self, chosen: NDArray[np.intp]) -> "Shapes":
        return Shapes(
            self.sizes[chosen], self.bound[chosen], self.constraints[chosen], self.prices[chosen]
        )


class Space(NamedTuple):
    """What one node has left."""

    room: Floats
    cells: Floats
    """The room of each NUMA node, tightest first."""
    allowed: Mask


def takes(space: Space, shapes: Shapes) -> Mask:
    """Tell of each shape whether one instance fits."""
    in_a_cell = (shapes.sizes <= space.cells[:, np.newaxis]).all(axis=2).any(axis=0)
    fits: Mask = (shapes.sizes <= space.room).all(axis=1) & (in_a_cell | ~shapes.bound)
    return fits & space.allowed[shapes.constraints]


def first_choice(space: Space, shapes: Shapes, stock: Counts) -> Pattern:
    """Return the dearest pattern that a quick search finds."""
    found = list(good_patterns(space, shapes, stock, width=_QUICK_WIDTH, variants=1))
    return found[int(np.argmax([(pattern * shapes.prices).sum() for pattern in found]))]


def good_patterns(
    space: Space, shapes: Shapes, stock: Counts, *, width: int, variants: int
) -> Iterator[Pattern]:
    """Yield dear patterns: the best found for each order of filling, and some runners-up."""
    stock = stock * takes(space, shapes)
    for turns in _turns(space, shapes, stock):
        yield from _variants(space, shapes, stock, turns, width, variants)


def _variants(
    space: Space, shapes: Shapes, stock: Counts, turns: Turns, width: int, count: int
) -> Iterator[Pattern]:
    """Search once for each row. Later variants begin further down the same lists of loads."""
    searched: dict[int, Counts] = {}
    for variant in range(count):
        pattern = np.zeros((len(space.cells) + 1, len(stock)), dtype=np.int64)
        room, left = space.room, stock
        for row, eligible in turns:
            if not variant:
                limit = np.minimum(room, space.cells[row]) if row < len(space.cells) else room
                searched[row] = best_loads(
                    limit, shapes.sizes, shapes.prices, left * eligible, width
                )
            loads = np.roll(searched[row], -variant, axis=0)
            taken = np.einsum("ls,sr->lr", loads, shapes.sizes)
            if (possible := (loads <= left).all(axis=1) & (taken <= room).all(axis=1)).any():
                pattern[row] = loads[first := possible.argmax()]
                room, left = room - taken[first], left - pattern[row]
        yield pattern


def _turns(space: Space, shapes: Shapes, stock: Counts) -> list[Turns]:
    bound, cells = shapes.bound, range(len(space.cells))
    machine = len(cells), ~bound
    if not stock[bound].any():
        return [[machine]]
    if not stock[~bound].any():
        return [[(cell, bound) for cell in cells]]
    # Small unbound work competes with bound work for each NUMA node; large has to go first.
    return [
        [*((cell, np.ones_like(bound)) for cell in cells), machine],
        [machine, *((cell, bound) for cell in cells)],
    ]
