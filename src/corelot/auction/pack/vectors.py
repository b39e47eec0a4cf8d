"""Requests and free room as vectors, with a place for each resource that the batch asks for.

The vectors guide the search and promise nothing: only a node's own admission does.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from corelot.allocate.node_state import NodeState
from corelot.auction.node_fit import headroom
from corelot.auction.prefilter import Floats
from corelot.model.quantity import MILLI
from corelot.model.workload import Qos, Request

CPU, _HEADROOM = 0, 1


class ResourceVectors:
    """Measures one batch against one cluster."""

    def __init__(self, requests: Iterable[Request], states: Sequence[NodeState]) -> None:
        counts = Counter(requests)
        self._names = sorted({name for request in counts for name in request.amounts})
        self._in_cells = {name for request in counts for name in request.numa_amounts}
        self._reclaims = any(request.qos is Qos.RECLAIMED for request in counts)
        self.cell_axes = [CPU] + [
            axis for axis, name in enumerate(self._names, _HEADROOM + 1) if name in self._in_cells
        ]
        """The resources that each NUMA node counts for itself."""
        sizes = np.array([self.size(request) for request in counts], dtype=np.float64)
        demand = (sizes.T * list(counts.values())).sum(axis=1)
        self._rooms = np.array([self.room(each) for each in states], dtype=np.float64)
        self._in_use = np.array([bool(each.allocations) for each in states])
        supply = self._rooms.sum(axis=0)
        # A unit counts as its share of the supply, times how much of the supply is wanted.
        per_unit = np.divide(1, supply, out=np.zeros_like(demand), where=supply > 0)
        weights = np.minimum(demand * per_unit, 1) * per_unit
        mean_node = (weights * supply).sum() / len(states)
        self.weights: Floats = weights / (mean_node or 1)

    def size(self, request: Request) -> list[int]:
        pooled = request.qos in (Qos.DEDICATED, Qos.SHARED)
        cpu = request.millicores if pooled and not (request.explicit and request.isolated) else 0
        reclaimed = request.millicores if request.qos is Qos.RECLAIMED else 0
        return [cpu, reclaimed, *[request.amounts.get(name, 0) for name in self._names]]

    def room(self, state: NodeState) -> list[int]:
        reclaimable = headroom(state) - state.reclaimed if self._reclaims else 0
        amounts = [state.amounts.get(name, 0) for name in self._names]
        return [max(left, 0) for left in (state.free_millicores, reclaimable, *amounts)]

    def cell_rooms(self, state: NodeState) -> list[list[int]]:
        """Return what each NUMA node that takes bound work has left, along `cell_axes`."""
        allocatable, rooms = state.allocatable, []
        for node, room in state.numa_free.items():
            cpus = (allocatable.numa[node].cpus.mask & state.unallocated.mask).bit_count()
            if cpus and not room.closed and node in allocatable.memory_nodes:
                memory = [
                    room.amounts.get(name, 0) for name in self._names if name in self._in_cells
                ]
                rooms.append([cpus * MILLI - room.demand.millicores, *memory])
        return rooms

    def bulk(self, vectors: Floats | Sequence[Sequence[int]]) -> Floats:
        """Return one number for each vector, on a scale where the mean node's room is 1."""
        bulks: Floats = (np.asarray(vectors, dtype=np.float64) * self.weights).sum(axis=-1)
        return bulks

    def fewest_nodes(self, requests: Iterable[Request]) -> int:
        """Return a lower bound from totals alone. It exceeds the cluster if they cannot all fit."""
        sizes = np.array([self.size(request) for request in requests], dtype=np.float64)
        lacking = sizes.sum(axis=0) - self._rooms[self._in_use].sum(axis=0)
        gained = np.sort(self._rooms[~self._in_use], axis=0)[::-1].cumsum(axis=0)
        opened = (gained < lacking).sum(axis=0) + (lacking > 0)
        return int(self._in_use.sum() + opened.max())
