"""Choose patterns for a batch of few shapes, as a cutting-stock problem.

A linear programme covers the demand with fractions of the patterns known so far. Its duals price
the shapes, and a pattern worth more than the node that it costs is added. When none is found, the
whole parts of the solution are kept, and what remains is solved again.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from corelot.auction.pack.knapsack import Counts
from corelot.auction.pack.patterns import Pattern, Shapes, Space, first_choice, good_patterns
from corelot.auction.pack.simplex import TOLERANCE, LinearProgramme
from corelot.auction.prefilter import Floats

MOST_SHAPES, MOST_KINDS = 200, 48  # Each is a row of a dense programme.

_UNPLACED = 100.0  # What leaving an instance out costs, in nodes.
_WIDTH, _VARIANTS = 32, 12
_FIRST_EFFORT, _LATER_EFFORT = 16_000, 1_000  # In pieces put into patterns, which is search depth.
_LEAST_BATCH, _LARGE_BATCH = 800, 8000
_SEARCH = 20  # What a search costs besides, in the same unit.
_WORTHWHILE = 1e-4
_ROUNDED_UP = 4  # When no pattern is wanted whole, one in so many of the nodes left is settled.

Cut = tuple[int, Pattern]
"""A pattern, after the position of the kind of node that it is for."""


def cuts(kinds: Sequence[Space], supply: Counts, shapes: Shapes, stock: Counts) -> Iterator[Cut]:
    """Yield a cut for each node to open."""
    supply, stock = supply.copy(), stock.copy()
    known = list(_greedy(kinds, supply, shapes, stock))
    # A small batch has few nodes to win, and should be planned quickly.
    share = min(max(stock.sum(), _LEAST_BATCH) / _LARGE_BATCH, 1)
    effort = int(_FIRST_EFFORT * share)
    while stock.any() and supply.any():
        known = [(kind, _trimmed(pattern, stock)) for kind, pattern in known if supply[kind]]
        levels = _solve(kinds, supply, shapes, stock, known, effort)
        effort, before = int(_LATER_EFFORT * share), stock.sum()
        for position in _rounded(levels):
            kind, pattern = known[position]
            if supply[kind] and (pattern := _trimmed(pattern, stock)).any():
                supply[kind] -= 1
                stock -= pattern.sum(axis=0)
                yield kind, pattern
        if stock.sum() == before:
            return
        known = [known[position] for position in np.flatnonzero(levels > TOLERANCE)]


def _greedy(kinds: Sequence[Space], supply: Counts, shapes: Shapes, stock: Counts) -> Iterator[Cut]:
    """Yield the cuts of a first solution, which the programme can only improve on."""
    for kind, nodes in enumerate(supply.tolist()):
        while nodes and (pattern := first_choice(kinds[kind], shapes, stock)).any():
            yield kind, pattern
            taken = pattern.sum(axis=0)
            times = min(nodes, (stock[taken > 0] // taken[taken > 0]).min())
            nodes, stock = nodes - times, stock - times * taken


def _solve(
    kinds: Sequence[Space],
    supply: Counts,
    shapes: Shapes,
    stock: Counts,
    known: list[Cut],
    effort: int,
) -> Floats:
    """Add to the known cuts, and return how often each is wanted."""
    targets = np.concatenate([stock, supply]).astype(np.float64)
    programme = LinearProgramme(targets, np.repeat([_UNPLACED, 0], [len(stock), len(supply)]))
    surplus = -np.eye(len(stock), len(targets))
    programme.add(surplus, np.zeros(len(stock)))
    first, units = len(programme.costs), np.eye(len(supply))

    def add_columns(new: Sequence[Cut]) -> None:
        if new:
            columns = [np.concatenate([pattern.sum(axis=0), units[kind]]) for kind, pattern in new]
            programme.add(np.array(columns), np.ones(len(new)))
            programme.solve()

    add_columns(known)
    while effort > 0:
        prices, rents = np.split(programme.duals, [len(stock)])
        priced = shapes._replace(prices=prices)
        better: dict[tuple[int, bytes], Cut] = {}
        for kind in np.flatnonzero(supply).tolist():
            found = list(
                good_patterns(kinds[kind], priced, stock, width=_WIDTH, variants=_VARIANTS)
            )
            effort -= sum(_SEARCH + int(pattern.sum()) for pattern in found[::_VARIANTS])
            for pattern in found:
                if (pattern * prices).sum() + rents[kind] > 1 + _WORTHWHILE:
                    better[kind, pattern.tobytes()] = kind, pattern
        if not better:
            break
        known += better.values()
        add_columns(list(better.values()))
    return programme.solution[first:]


def _rounded(levels: Floats) -> list[int]:
    """Return the position of a pattern for each node that is settled now."""
    whole = np.floor(levels + TOLERANCE).astype(np.int64)
    if whole.any():
        return list(np.repeat(np.arange(len(levels)), whole))
    return list((-levels).argsort(kind="stable")[: 1 + int(levels.sum()) // _ROUNDED_UP])


def _trimmed(pattern: Pattern, stock: Counts) -> Pattern:
    """Return the pattern without what is out of stock."""
    trimmed: Pattern = np.diff(np.minimum(pattern.cumsum(axis=0), stock), axis=0, prepend=0)
    return trimmed
