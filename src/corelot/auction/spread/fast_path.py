"""Simple requests are summed by node, and enter its state only when that is needed.

A plain request is shared and unbound, and takes only CPU, memory, disk and a slot. Most of a large
batch is such, and this spares making a new node state for each.
"""

from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.filters import fit
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.types import PendingInstance
from corelot.model.refusal import Refusal
from corelot.model.workload import DISK, MEMORY, SLOTS, NumaPolicy, Qos, Request

Left = tuple[int, int, int, int]
"""Millicores, memory, disk and slots."""

_PLAIN = Qos.SHARED, NumaPolicy.ANY, (), (), None


class FastPath:
    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._open: dict[int, dict[str, Allocation]] = {}
        self.left = [_left_in(node_state) for node_state in snapshot.node_states]
        """On each node, with its tab counted."""

    def fit(self, node: int, request: Request) -> Allocation | Refusal:
        """Say yes where there is plainly room. Anything else is for the node's own admission."""
        if _is_plain(request):
            cpu, memory, disk, slots = self.left[node]
            if (
                request.millicores < cpu
                and request.memory <= memory
                and request.disk <= disk
                and slots > 0
            ):
                return Allocation(request=request)
        return fit(self.node_state(node), request)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        request = allocation.request
        if _is_plain(request):
            cpu, memory, disk, slots = self.left[node]
            self.left[node] = (
                cpu - request.millicores,
                memory - request.memory,
                disk - request.disk,
                slots - 1,
            )
            self._open.setdefault(node, {})[item.name] = allocation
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
        node_states = self._snapshot.node_states
        if node in self._open:
            node_states[node] = node_states[node].with_allocations(self._open.pop(node))
        return node_states[node]

    def settled(self) -> ClusterSnapshot:
        """Return the fleet, with every tab in its node state."""
        for node in list(self._open):
            self.node_state(node)
        return self._snapshot


def _is_plain(request: Request) -> bool:
    return (
        request.qos,
        request.numa,
        request.hugepages,
        request.resources,
        request.explicit,
    ) == _PLAIN


def _left_in(node_state: NodeState) -> Left:
    amounts = node_state.amounts
    return node_state.free_millicores, amounts[MEMORY], amounts[DISK], amounts[SLOTS]
