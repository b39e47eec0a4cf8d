"""Carry allocations over to a machine that has changed."""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.allocate.admission import readmit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.dedicated_cpus import choose_cpus, narrowed, takeable, tiers_of
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI
from corelot.model.workload import NUMA_EXCLUSIVE, QOS_DEDICATED


def refit(allocatable: Allocatable, allocations: Mapping[str, Allocation]) -> NodeState:
    """Keep every allocation, since its processes run, and replace the CPUs that are gone."""
    kept = {
        name: replace(each, cpus=each.cpus & allocatable.seen_by(each.request).eligible)
        for name, each in allocations.items()
    }
    return heal(NodeState.empty(allocatable).with_allocations(kept))


def refit_after_reboot(
    allocatable: Allocatable, allocations: Mapping[str, Allocation]
) -> NodeState:
    """Keep the allocations that still fit in place. Nothing runs, so the rest can start anew."""
    state = NodeState.empty(allocatable)
    for name, old in sorted(allocations.items()):
        new = readmit(state, old, old.request)
        if isinstance(new, Allocation) and (new.cpus, new.numa_nodes) == (old.cpus, old.numa_nodes):
            state = state.with_allocation(name, new)
    return state


def heal(state: NodeState) -> NodeState:
    """Give dedicated work the CPUs that it is short of, each on the node of the one it lost."""
    for name, allocation in sorted(state.allocations.items()):
        if allocation.request.numa is NUMA_EXCLUSIVE:
            if (cpus := state.kept_for(allocation)) != allocation.cpus:
                state = state.with_allocation(name, replace(allocation, cpus=cpus))
        elif is_short(allocation):
            for node in allocation.millicores:
                state = _top_up(state, name, node)
    return state


def is_short(allocation: Allocation) -> bool:
    """Tell whether dedicated work has fewer CPUs than it is due."""
    request = allocation.request
    whole_nodes = request.numa is NUMA_EXCLUSIVE
    due = request.millicores if whole_nodes else sum(allocation.millicores.values())
    return request.qos is QOS_DEDICATED and allocation.cpus.mask.bit_count() * MILLI < due


def _top_up(state: NodeState, name: str, node: int) -> NodeState:
    request = state.allocations[name].request
    allocatable = state.allocatable.seen_by(request)
    on_node = allocatable.cpus_of(node)
    if named := request.named_cpus:  # No other will do, so it waits for its own to return.
        on_node &= named
    while True:
        allocation = state.allocations[name]
        held = allocation.cpus & on_node
        if len(held) * MILLI >= allocation.millicores[node]:
            return state
        # Siblings that are kept for it cost nobody anything, so they come first.
        idle = (state.kept_for(allocation) & on_node) - held
        seen = state.among_isolated() if request.isolated else state
        free = idle or takeable(seen, request, keeping=named) & on_node
        if not free:
            return state
        tiers, count = tiers_of(state, request, state.kept_for(allocation)), len(held) + 1
        best, _ = narrowed(allocatable, request, tiers, free | held, count, held)
        nearest = choose_cpus(allocatable, request, best, count, held=held) - held
        grown = state.with_allocation(
            name, replace(allocation, cpus=allocation.cpus | CpuSet.of([nearest.first]))
        )
        took_shared = grown.unallocated != state.unallocated
        if took_shared and len(grown.unallocated) < grown.demand.floor:
            return state
        state = grown
