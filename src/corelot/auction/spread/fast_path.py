"""Simple requests are summed by node, and enter its state only when that is needed.

A plain request is shared and unbound, and takes only CPU, memory, disk and a slot. Most of a large
batch is such, and this spares making a new node state for each.
"""

from collections import defaultdict
from operator import attrgetter

from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_fit import fit
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.types import PendingInstance
from corelot.model.refusal import Refusal
from corelot.model.workload import DISK, MEMORY, SLOTS, Request

Left = tuple[int, int, int, int]
"""Millicores, memory, disk and slots."""

# Any other field, a new one too, sends a request through admission unless it has its default.
_SUMMED = "millicores", "memory", "disk", "pool"
_other_fields = attrgetter(*(each for each in Request.__struct_fields__ if each not in _SUMMED))
_PLAIN = _other_fields(Request())


class FastPath:
    """Admits plain requests by their sums, and passes all others on to admission."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._deferred: defaultdict[int, dict[str, Allocation]] = defaultdict(dict)
        self._summed: Allocation | None = None
        self.left = [_left_in(each) for each in snapshot.node_states]
        """On each node, with the deferred allocations counted."""

    def fit(self, node: int, request: Request) -> Allocation | Refusal:
        """Say yes where there is plainly room. Anything else is for the node's own admission."""
        if _other_fields(request) == _PLAIN:
            cpu, memory, disk, slots = self.left[node]
            if (
                request.millicores < cpu
                and request.memory <= memory
                and request.disk <= disk
                and slots > 0
            ):
                self._summed = Allocation(request=request)
                return self._summed
        return fit(self.node_state(node), request)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        if allocation is self._summed:
            request = allocation.request
            cpu, memory, disk, slots = self.left[node]
            self.left[node] = (
                cpu - request.millicores,
                memory - request.memory,
                disk - request.disk,
                slots - 1,
            )
            self._deferred[node][item.name] = allocation
            self._snapshot.changes.append(node)
        else:
            self.node_state(node)
            self._snapshot.give(item, node, allocation)
            self.left[node] = _left_in(self._snapshot.node_states[node])

    def take_back(self, item: PendingInstance, node: int) -> None:
        self.node_state(node)
        self._snapshot.take_back(item, node)
        self.left[node] = _left_in(self._snapshot.node_states[node])

    def node_state(self, node: int) -> NodeState:
        states = self._snapshot.node_states
        if node in self._deferred:
            states[node] = states[node].with_allocations(self._deferred.pop(node))
        return states[node]

    def flushed(self) -> ClusterSnapshot:
        """Return the snapshot, with every deferred allocation in its node state."""
        for node in list(self._deferred):
            self.node_state(node)
        return self._snapshot


def _left_in(state: NodeState) -> Left:
    amounts = state.amounts
    return state.free_millicores, amounts[MEMORY], amounts[DISK], amounts[SLOTS]
