"""Plan a set of instances as a whole: which node takes which, and in what order."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from corelot.auction.pack.best_fit import BestFit
from corelot.auction.pack.column_generation import MOST_KINDS, MOST_SHAPES, cuts
from corelot.auction.pack.item_classes import classify, near_equals
from corelot.auction.pack.patterns import Pattern, Space, first_choice, takes
from corelot.auction.types import PendingInstance

Positions = NDArray[np.intp]

# One node's search sees about _WINDOW shapes that fit, drawn from a sample of those in stock.
_SAMPLE, _WINDOW, _DEAREST = 512, 96, 16


class Planner:
    """Chooses a pattern for each node, and hands out the instances that fill it."""

    def __init__(self, items: Sequence[PendingInstance], strategy: BestFit) -> None:
        self._strategy, self._scale = strategy, strategy.scale
        self._shapes, self._queues, self._allowed = classify(items, strategy)
        self._stock = np.array([len(queue) for queue in self._queues], dtype=np.int64)

    @property
    def left_over(self) -> list[PendingInstance]:
        return [item for queue in self._queues for item in queue]

    def placements(self) -> Iterator[tuple[PendingInstance, int]]:
        """Yield items with their nodes, in the order in which to admit them."""
        states, order = self._strategy.node_states, self._strategy.opening_order
        empty = [node for node in order if not states[node].allocations]
        yield from self._one_by_one([node for node in order if states[node].allocations])
        yield from self._all_at_once(empty)
        yield from self._one_by_one([node for node in empty if not states[node].allocations])

    def _all_at_once(self, nodes: Sequence[int]) -> Iterator[tuple[PendingInstance, int]]:
        wanted = np.flatnonzero(self._stock)
        if not 0 < len(wanted) <= MOST_SHAPES:
            return
        spaces = [self._space(node) for node in nodes]
        rooms = [np.vstack([space.room, space.cells]) for space in spaces]
        groups = near_equals(rooms, [space.allowed.tobytes() for space in spaces], MOST_KINDS)
        if not groups:
            return
        least = [np.min([rooms[n] for n in group], axis=0) for group in groups]
        kinds = [
            Space(room[0], room[1:], spaces[group[0]].allowed)
            for room, group in zip(least, groups, strict=True)
        ]
        supply = np.array([len(group) for group in groups], dtype=np.int64)
        unopened = [iter(group) for group in groups]
        for kind, pattern in cuts(kinds, supply, self._shapes.only(wanted), self._stock[wanted]):
            yield from self._hand_out(pattern, wanted, nodes[next(unopened[kind])])

    def _one_by_one(self, nodes: Sequence[int]) -> Iterator[tuple[PendingInstance, int]]:
        for node in nodes:
            if not self._stock.any():
                return
            space = self._space(node)
            if not len(window := self._window(space, node)):
                continue
            pattern = first_choice(space, self._shapes.only(window), self._stock[window])
            yield from self._hand_out(pattern, window, node)

    def _window(self, space: Space, node: int) -> Positions:
        """Return few enough shapes to search among."""
        sample = _thinned(np.flatnonzero(self._stock > 0), _SAMPLE, node)
        return _thinned(sample[takes(space, self._shapes.only(sample))], _WINDOW, node)

    def _hand_out(
        self, pattern: Pattern, shapes: Positions, node: int
    ) -> Iterator[tuple[PendingInstance, int]]:
        """Yield bound work NUMA node by NUMA node, tightest first, and then the rest.

        Admission picks the tightest NUMA node that fits. In this order that is the planned one, or
        one that is complete already, so no instance takes room that is meant for another.
        """
        self._stock[shapes] -= pattern.sum(axis=0)
        rows, columns = pattern.nonzero()
        chosen = np.repeat(shapes[columns], pattern[rows, columns])
        for shape in chosen[(~self._shapes.bound[chosen]).argsort(kind="stable")].tolist():
            yield self._queues[shape].pop(), node

    def _space(self, node: int) -> Space:
        scale, state = self._scale, self._strategy.node_states[node]
        room = np.array(scale.room(state), dtype=np.float64)
        tightest_first = sorted(scale.cell_rooms(state))
        cells = np.full((len(tightest_first), len(room)), np.inf)
        if tightest_first:
            cells[:, scale.cell_axes] = np.maximum(np.array(tightest_first, dtype=np.float64), 0)
        return Space(room, cells, self._allowed[:, node])


def _thinned(shapes: Positions, most: int, phase: int) -> Positions:
    """Return the first shapes, and an even sample of the rest that shifts with the phase."""
    if len(shapes) <= most:
        return shapes
    stride = -(-len(shapes) // most)
    return np.concatenate([shapes[:_DEAREST], shapes[_DEAREST + phase % stride :: stride]])
