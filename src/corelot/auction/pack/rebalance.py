"""Count replicas by zone and node, and give each workload a share of every zone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from corelot.auction.filter_masks import Column
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.workload import WorkloadType

_SAME_ZONE = 1 << 20  # Outweighs any number of replicas on the same node.


def is_replica(item: PendingInstance) -> bool:
    return item.workload.type is not WorkloadType.TASK


class ReplicaCounts:
    """How many replicas each workload has in each zone and on each node."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self.node_of: dict[str, int] = {}
        self._zones = Column(each.attributes.zone for each in node_infos).codes
        self._on_node: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._in_zone: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for node, info in enumerate(node_infos):
            for workload, count in info.instances.items():
                self._count(workload, node, count)

    def put(self, item: PendingInstance, node: int) -> None:
        if is_replica(item):
            if item.name in self.node_of:
                self._count(item.workload.name, self.node_of[item.name], -1)
            self._count(item.workload.name, node, 1)
        self.node_of[item.name] = node

    def rivals(self, item: PendingInstance, node: int) -> int:
        """Weigh the other replicas that the item would have beside it on a node."""
        if not is_replica(item):
            return 0
        name, now, zone = item.workload.name, self.node_of[item.name], self._zones.item(node)
        in_zone: int = self._in_zone[name][zone] - (zone == self._zones.item(now))
        return in_zone * _SAME_ZONE + self._on_node[name][node] - (node == now)

    def rivals_everywhere(self, item: PendingInstance) -> NDArray[np.int64]:
        name, now = item.workload.name, self.node_of[item.name]
        rivals = self._zone_counts(name)[self._zones] * _SAME_ZONE
        rivals[self._zones == self._zones[now]] -= _SAME_ZONE
        rivals[list(self._on_node[name])] += list(self._on_node[name].values())
        rivals[now] -= 1
        return rivals

    def without_replica(self, item: PendingInstance, nodes: NDArray[np.intp]) -> NDArray[np.intp]:
        taken = np.zeros(len(self._zones), dtype=np.bool_)
        taken[list(+self._on_node[item.workload.name])] = True
        return nodes[~taken[nodes]]

    def gains_of_moving(self, held: Sequence[PendingInstance], node: int) -> NDArray[np.int64]:
        """For each empty node: how many pairs of replicas part zones if all these move to it."""
        zone, gains = self._zones.item(node), np.zeros(len(self._zones), dtype=np.int64)
        for name, count in Counter(item.workload.name for item in held if is_replica(item)).items():
            gains += count * (self._in_zone[name][zone] - count - self._zone_counts(name))
        return gains[self._zones]

    def _zone_counts(self, workload: str) -> NDArray[np.int64]:
        counts = np.zeros(len(self._zones), dtype=np.int64)
        counts[list(self._in_zone[workload])] = list(self._in_zone[workload].values())
        return counts

    def _count(self, workload: str, node: int, change: int) -> None:
        self._on_node[workload][node] += change
        self._in_zone[workload][self._zones.item(node)] += change


def rebalance_zones(
    result: AuctionResult, items: Mapping[str, PendingInstance], node_infos: Sequence[NodeInfo]
) -> AuctionResult:
    zones = {each.name: each.attributes.zone for each in node_infos}
    equals: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in result.assignments:
        workload = items[name].workload
        equals[workload.constraints, workload.request, workload.priority].append(name)
    renamed: dict[str, str] = {}
    for names in equals.values():
        if 1 < len({items[name].workload.name for name in names}) < len(names):
            places = _interleaved(names, lambda name: result.assignments[name].node)
            places = _interleaved(places, lambda name: zones[result.assignments[name].node])
            by_workload = sorted(names, key=lambda name: items[name].workload.name)
            renamed.update(zip(places, by_workload, strict=True))
    if not renamed:
        return result
    states = {
        node: replace(each, allocations={renamed.get(n, n): g for n, g in each.allocations.items()})
        for node, each in result.node_states.items()
    }
    assignments = {renamed.get(name, name): each for name, each in result.assignments.items()}
    return AuctionResult(assignments, result.refusals, states)


def _interleaved(names: Sequence[str], group_of: Callable[[str], str]) -> list[str]:
    """Reorder so that each group keeps its own order, and is spaced evenly over the whole."""
    sizes, seen = Counter(map(group_of, names)), Counter[str]()
    positions = {}
    for name in names:
        group = group_of(name)
        positions[name] = (seen[group] + 0.5) / sizes[group], group
        seen[group] += 1
    return sorted(names, key=positions.__getitem__)
