"""Where the instances of one workload are, as `spread` needs to know it."""

from collections.abc import Iterator

import numpy as np

from corelot.auction.prefilter import Floats
from corelot.auction.spread.score import RIVAL_WEIGHT

_DENSE_FROM = 16  # Replicas on one node in so many keep their array of penalties.


class Replicas:
    """Nodes and zones are known by position. A set of zones is a bit mask."""

    __slots__ = ("_in_zone", "_penalties", "_zones_with", "on_node")

    def __init__(self, zone_count: int) -> None:
        self.on_node: dict[int, int] = {}
        self._in_zone: dict[int, int] = {}
        self._zones_with = {0: (1 << zone_count) - 1}
        self._penalties: Floats | None = None

    def add(self, node: int, zone: int, change: int) -> None:
        count = self.on_node[node] = self.on_node.get(node, 0) + change
        if self._penalties is not None:
            self._penalties[node] = count * RIVAL_WEIGHT
        before, zones_with = self._in_zone.get(zone, 0), self._zones_with
        self._in_zone[zone] = after = before + change
        if others := zones_with.pop(before) ^ 1 << zone:
            zones_with[before] = others
        zones_with[after] = zones_with.get(after, 0) | 1 << zone

    def neediest_zones(self) -> int:
        return self._zones_with[min(self._zones_with)]

    def zones_by_need(self) -> Iterator[int]:
        """Return sets of zones, those with the fewest replicas first."""
        return map(self._zones_with.__getitem__, sorted(self._zones_with))

    def penalise(self, scores: Floats) -> None:
        penalties = self._penalties
        if penalties is None:
            penalties = np.zeros(len(scores))
            penalties[list(self.on_node)] = [n * RIVAL_WEIGHT for n in self.on_node.values()]
            if len(self.on_node) * _DENSE_FROM >= len(scores):
                self._penalties = penalties
        scores += penalties
