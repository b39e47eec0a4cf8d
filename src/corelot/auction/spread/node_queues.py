"""Find the node with the lowest score without scoring them all.

A request adds the same to all nodes of one size. So the nodes of each size and zone wait in a heap,
and only the first of each heap is scored.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from heapq import heapify, heappop, heappush, heapreplace

import numpy as np
from numpy.typing import NDArray

from corelot.auction.filter_masks import Column, Mask
from corelot.auction.prefilter import Floats
from corelot.auction.spread.score import RIVAL_WEIGHT, TIE

ALL_ZONES = -1

_ROUNDING = float(1 << 18)  # Adding it rounds a score to about half of `TIE`.
_MOST_PASSED_OVER, _CACHED_BARRIERS = 24, 256

_Entry = tuple[float, int]


def in_zones(zones: int, codes: NDArray[np.intp]) -> Mask:
    """Tell of each zone's position whether it is in a set of zones, which is a bit mask."""
    packed = zones.to_bytes(int(codes.max()) // 8 + 1, "little")
    return np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(np.bool_)[codes]


class NodeQueues:
    """`matrix` has a column for each node: its score now, and what each unit of a request adds."""

    def __init__(self, matrix: Floats, zones: NDArray[np.intp]) -> None:
        kinds = Column(zip(zones.tolist(), *matrix[1:].tolist(), strict=True))
        self._queue_of: list[int] = kinds.codes.tolist()
        self._scores: list[float] = matrix[0].tolist()
        self._entries = [(score + _ROUNDING, node) for node, score in enumerate(self._scores)]
        self._queues: list[list[_Entry]] = [[] for _ in kinds.distinct]
        for entry, queue in zip(self._entries, self._queue_of, strict=True):
            self._queues[queue].append(entry)
        for waiting in self._queues:
            heapify(waiting)
        firsts = [waiting[0][1] for waiting in self._queues]
        self._matrix = np.ascontiguousarray(matrix[:, firsts])
        self._firsts = self._matrix[0]
        self._barrier = lru_cache(_CACHED_BARRIERS)(
            lambda wanted: np.where(in_zones(wanted, zones[firsts]), 0.0, np.inf)
        )

    def update(self, node: int, score: float) -> None:
        """An entry that is out of date stays in its heap until it comes to the front."""
        queue, entries = self._queue_of[node], self._entries
        waiting, self._scores[node] = self._queues[queue], score
        entries[node] = entry = score + _ROUNDING, node
        if waiting[0][1] == node:
            heapreplace(waiting, entry)
        else:
            heappush(waiting, entry)
        while (first := waiting[0]) is not entries[first[1]]:
            heappop(waiting)
        self._firsts[queue] = self._scores[first[1]]

    def lowest(
        self, asked: Floats, zones: int, rivals: Mapping[int, int], allowed: Mask | None
    ) -> int | None:
        """Return the best allowed node without a rival, or None if that is not soon found."""
        scores = asked.dot(self._matrix)
        if zones != ALL_ZONES:
            scores += self._barrier(zones)
        passed_over: list[_Entry] = []
        found, ceiling = None, math.inf
        while len(passed_over) < _MOST_PASSED_OVER:
            queue = int(scores.argmin())
            if (score := scores.item(queue)) >= ceiling:
                break
            scores[queue] = math.inf
            if scores.item(scores.argmin()) <= score + TIE:
                scores[queue] = score
                tied = (scores <= score + TIE).nonzero()[0].tolist()
                queue = min(tied, key=self._first_of)
                score = scores.item(queue)
            waiting = self._queues[queue]
            node = waiting[0][1]
            if not rivals.get(node) and (allowed is None or allowed[node]):
                found = node
                break
            ceiling = min(ceiling, score + RIVAL_WEIGHT - 1)  # Above that a rival may be better.
            passed_over.append(heappop(waiting))
            scores[queue] = score - self._scores[node] + self._next_score(waiting)
        for entry in passed_over:
            heappush(self._queues[self._queue_of[entry[1]]], entry)
        return found

    def _first_of(self, queue: int) -> int:
        return self._queues[queue][0][1]

    def _next_score(self, waiting: list[_Entry]) -> float:
        while waiting and waiting[0] is not self._entries[waiting[0][1]]:
            heappop(waiting)
        return self._scores[waiting[0][1]] if waiting else math.inf
