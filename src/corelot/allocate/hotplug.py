"""Carry allocations over to a machine that has changed."""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.allocate.admission import readmit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.dedicated_cpus import choose_cpus, narrowed, takeable, tiers_of
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI
from corelot.model.workload import NumaPolicy, Qos


def refit(allocatable: Allocatable, allocations: Mapping[str, Allocation]) -> NodeState:
    """Keep every allocation, since its processes run, and replace the CPUs that are gone."""
    kept = {
        name: replace(
            allocation, cpus=allocation.cpus & allocatable.seen_by(allocation.request).eligible
        )
        for name, allocation in allocations.items()
    }
    return heal(NodeState.empty(allocatable).with_allocations(kept))


def refit_after_reboot(
    allocatable: Allocatable, allocations: Mapping[str, Allocation]
) -> NodeState:
    """Keep the allocations that still fit in place. Nothing runs, so the rest can start anew."""
    node_state = NodeState.empty(allocatable)
    for name, old in sorted(allocations.items()):
        new = readmit(node_state, old, old.request)
        if isinstance(new, Allocation) and (new.cpus, new.numa_nodes) == (old.cpus, old.numa_nodes):
            node_state = node_state.with_allocation(name, new)
    return node_state


def heal(node_state: NodeState) -> NodeState:
    """Give dedicated work the CPUs that it is short of, each on the node of the one it lost."""
    for name, allocation in sorted(node_state.allocations.items()):
        if allocation.request.numa is NumaPolicy.EXCLUSIVE:
            if (cpus := node_state.kept_for(allocation)) != allocation.cpus:
                node_state = node_state.with_allocation(name, replace(allocation, cpus=cpus))
        elif is_short(allocation):
            for node in allocation.millicores:
                node_state = _top_up(node_state, name, node)
    return node_state


def is_short(allocation: Allocation) -> bool:
    """Tell whether dedicated work has fewer CPUs than it is due."""
    request = allocation.request
    whole_nodes = request.numa is NumaPolicy.EXCLUSIVE
    due = request.millicores if whole_nodes else sum(allocation.millicores.values())
    return request.qos is Qos.DEDICATED and len(allocation.cpus) * MILLI < due


def _top_up(node_state: NodeState, name: str, node: int) -> NodeState:
    request = node_state.allocations[name].request
    allocatable = node_state.allocatable.seen_by(request)
    on_node = allocatable.cpus_of(node)
    if named := request.named_cpus:  # No other will do, so it waits for its own to return.
        on_node &= named
    while True:
        allocation = node_state.allocations[name]
        held = allocation.cpus & on_node
        if len(held) * MILLI >= allocation.millicores[node]:
            return node_state
        # Siblings that are kept for it cost nobody anything, so they come first.
        idle = (node_state.kept_for(allocation) & on_node) - held
        seen = node_state.among_isolated() if request.isolated else node_state
        free = idle or takeable(seen, request, keeping=named) & on_node
        if not free:
            return node_state
        tiers, count = tiers_of(node_state, node_state.kept_for(allocation)), len(held) + 1
        best, _ = narrowed(allocatable, request, tiers, free | held, count, held)
        nearest = choose_cpus(allocatable, request, best, count, held=held) - held
        grown = node_state.with_allocation(
            name, replace(allocation, cpus=allocation.cpus | CpuSet.of([nearest.first]))
        )
        if (
            grown.unallocated != node_state.unallocated
            and len(grown.unallocated) < grown.demand.floor
        ):
            return node_state
        node_state = grown
