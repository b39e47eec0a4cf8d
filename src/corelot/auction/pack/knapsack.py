"""The most valuable ways to fill one space, by beam search."""

import numpy as np
from numpy.typing import NDArray

from corelot.auction.prefilter import Floats

Counts = NDArray[np.int64]

_TWINS = 3  # Room among the candidates for loads that differ only in their order.
_SAME_RANK = 1e-12


def best_loads(room: Floats, sizes: Floats, prices: Floats, stock: Counts, width: int) -> Counts:
    """Return rows of how many to take of each size, the dearest row first.

    Loads grow by one piece a step. The `width` that go on are those that have earned most beyond
    the going rate for the largest share that they use of any resource.
    """
    usable = np.flatnonzero((sizes <= room).all(axis=1) & (stock > 0) & (prices > 0))
    if not len(usable):
        return np.zeros((1, len(sizes)), dtype=np.int64)
    found = _search(room, sizes[usable], prices[usable], stock[usable], width)
    loads = np.zeros((len(found), len(sizes)), dtype=np.int64)
    loads[:, usable] = found
    return loads


def _search(room: Floats, sizes: Floats, prices: Floats, stock: Counts, width: int) -> Counts:
    demand = (sizes.T * stock).sum(axis=1)
    scarce = demand > room
    if not scarce.any():
        return stock[np.newaxis]
    rate = (prices * stock).sum() / (demand[scarce] / room[scarce]).max()
    # Resources first, so that the reductions below run over whole planes.
    pieces, limits = np.ascontiguousarray(sizes.T[scarce]), room[scarce, np.newaxis, np.newaxis]
    loads = np.zeros((1, len(prices)), dtype=np.int64)
    used, values = np.zeros((len(pieces), 1)), np.zeros(1)
    finished, finished_values = [], []
    # A load beyond this cannot grow, and must not take the place of one that can.
    nearly_full = limits - pieces.min(axis=1)[:, np.newaxis, np.newaxis]
    while len(loads):
        totals = used[:, :, np.newaxis] + pieces[:, np.newaxis]
        shares = (totals / limits).max(axis=0)
        grown = np.where((shares <= 1) & (loads < stock), values[:, np.newaxis] + prices, -np.inf)
        # Any load may stop here, with the dearest piece that still fits as its last.
        finished.append(loads.copy())
        finished[-1][np.arange(len(loads)), grown.argmax(axis=1)] += 1
        finished_values.append(grown.max(axis=1))
        ranks = np.where((totals <= nearly_full).all(axis=0), grown - rate * shares, -np.inf)
        chosen = _highest(ranks.ravel(), width)
        parents, added = np.divmod(chosen, len(prices))
        loads, values = loads[parents], grown[parents, added]
        used = totals[:, parents, added]
        loads[np.arange(len(added)), added] += 1
    best: Counts = np.concatenate(finished)[_highest(np.concatenate(finished_values), width)]
    return best


def _highest(ranks: Floats, count: int) -> NDArray[np.intp]:
    """Return where the highest finite ranks are, each rank once, in descending order."""
    cut = max(len(ranks) - _TWINS * count, 0)
    lowest = max(np.partition(ranks, cut)[cut], np.finfo(np.float64).min)
    found = (ranks >= lowest).nonzero()[0]
    found = found[(-ranks[found]).argsort(kind="stable")]
    ordered, distinct = ranks[found], np.ones(len(found), dtype=np.bool_)
    distinct[1:] = ordered[:-1] - ordered[1:] > _SAME_RANK
    return found[distinct][:count]
