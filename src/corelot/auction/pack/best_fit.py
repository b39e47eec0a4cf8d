"""Best fit: the tightest place on a node in use, and only failing that an empty node."""

from collections.abc import Sequence
from operator import mul

import numpy as np

from corelot.allocate.node_state import Allocation
from corelot.auction.node_fit import fit
from corelot.auction.pack.vectors import ResourceVectors
from corelot.auction.pod_filters import FilterResult
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.spread.score import ranks
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.refusal import Refusal
from corelot.model.workload import NumaPolicy, Qos, Request

# Penalties, each beyond any score below it.
_ACROSS_CELLS = 1e5
_EMPTY = 1e6


def opening_order(node_infos: Sequence[NodeInfo], scale: ResourceVectors) -> list[int]:
    """Return the nodes in use, then the others, largest first. Equals take turns by zone."""
    in_use_first = sorted(
        range(len(node_infos)), key=lambda node: not node_infos[node].node_state.allocations
    )
    turns = dict(zip(in_use_first, ranks([node_infos[node] for node in in_use_first]), strict=True))
    bulks = scale.bulk([scale.room(each.node_state) for each in node_infos]).tolist()
    return sorted(
        turns, key=lambda n: (not node_infos[n].node_state.allocations, -bulks[n], turns[n])
    )


class BestFit:
    """The strategy that `pack` places each instance with."""

    def __init__(self, node_infos: Sequence[NodeInfo], scale: ResourceVectors) -> None:
        self.snapshot, self.scale = ClusterSnapshot(node_infos), scale
        self.node_states = self.snapshot.node_states
        self.opening_order = opening_order(node_infos, scale)
        self._turns: list[int] = np.argsort(self.opening_order).tolist()
        self._weights: list[float] = scale.weights.tolist()
        self._cell_weights = [self._weights[axis] for axis in scale.cell_axes]
        nodes = len(node_infos)
        cells = max(len(each.numa_free) for each in self.node_states)
        # Nodes last, so that each comparison runs over contiguous memory.
        self._rooms, self._slack = np.empty((len(self._weights), nodes)), np.empty(nodes)
        self._cell_rooms = np.empty((len(scale.cell_axes), cells, nodes))
        self._cell_slack = np.zeros((cells, nodes))
        self._stale = set(range(nodes))
        self._reserved: dict[str, tuple[int, Allocation]] = {}

    def reserve(self, item: PendingInstance, node: int) -> bool:
        """Have the very next `find` choose this node, and tell whether it takes the item."""
        allocation = fit(self.node_states[node], item.workload.request)
        if isinstance(allocation, Refusal):
            return False
        self._reserved[item.name] = node, allocation
        return True

    def find(
        self, item: PendingInstance, pod_results: Sequence[FilterResult] = ()
    ) -> tuple[int, Allocation] | Refusal:
        if reserved := self._reserved.pop(item.name, None):
            return reserved
        wanted = item.workload.constraints, item.workload.request
        found = self.snapshot.known_refusal(*wanted) or self.search(*wanted, pod_results)
        return found or self.snapshot.refuse(*wanted, pod_results)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self.snapshot.give(item, node, allocation)
        self._stale.add(node)

    def take_back(self, item: PendingInstance, node: int) -> None:
        self.snapshot.take_back(item, node)
        self._stale.add(node)

    def search(
        self,
        constraints: NodeConstraints,
        request: Request,
        pod_results: Sequence[FilterResult] = (),
    ) -> tuple[int, Allocation] | None:
        if constraints.unsupported:
            return None
        scores, refused = self._scores(constraints, request), False
        for result in pod_results:
            scores[~result.allowed] = np.inf
        while scores[node := int(scores.argmin())] < np.inf:
            allocation = fit(self.node_states[node], request)
            if not isinstance(allocation, Refusal):
                return node, allocation
            self.snapshot.rule_out(scores, node, request, again=refused)
            refused = True
        return None

    def _scores(self, constraints: NodeConstraints, request: Request) -> Floats:
        while self._stale:
            self._measure(self._stale.pop())
        size = self.scale.size(request)
        fits = self.snapshot.masks.allowed(constraints).copy()
        for rooms, amount in zip(self._rooms, size, strict=True):
            if amount:
                fits &= rooms >= amount
        scores = np.full(len(fits), np.inf)
        nodes = fits.nonzero()[0]
        scores[nodes] = self._slack[nodes]
        if request.numa is not NumaPolicy.ANY and (scores >= _EMPTY).all():
            scores += _EMPTY * self.snapshot.room.fewest_numa_nodes(request)
        elif request.qos is Qos.DEDICATED or request.numa is not NumaPolicy.ANY:
            # The tightest NUMA node of the cluster, so that whole ones are broken last.
            nodes = nodes[scores[nodes] < _EMPTY]
            slack = self._cell_slack.take(nodes, axis=1)
            for rooms, axis in zip(self._cell_rooms, self.scale.cell_axes, strict=True):
                np.putmask(slack, rooms.take(nodes, axis=1) < size[axis], np.inf)
            scores[nodes] = np.minimum(slack.min(axis=0), scores[nodes] + _ACROSS_CELLS)
        return scores

    def _measure(self, node: int) -> None:
        state = self.node_states[node]
        self._rooms[:, node] = room = self.scale.room(state)
        if not state.allocations:
            self._slack[node] = _EMPTY + self._turns[node]
            return
        self._slack[node] = sum(map(mul, room, self._weights))
        self._cell_rooms[:, :, node] = -1
        for cell, room in enumerate(self.scale.cell_rooms(state)):
            self._cell_rooms[:, cell, node] = room
            self._cell_slack[cell, node] = sum(map(mul, room, self._cell_weights))
