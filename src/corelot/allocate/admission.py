"""Decide whether a machine takes a request, and on which exclusive CPUs and NUMA nodes.

The answer depends on what is allocatable, the exclusive CPUs and the requests, and not on where the
pools lie. So whoever has the same node state gets the same answer.
"""

from functools import partial

from msgspec.structs import replace

from corelot.allocate import explicit_placement, numa_selection
from corelot.allocate.dedicated_cpus import (
    NO_TIERS,
    Tiers,
    choose_cpus,
    narrowed,
    takeable,
    tiers_of,
)
from corelot.allocate.node_state import Allocation, NodeState, may_spill
from corelot.allocate.power.admission import check_profile
from corelot.allocate.power.clock_domains import choose_apart, unmixed_cpus
from corelot.allocate.refusal_text import (
    describe,
    explain_shared,
    join,
    too_few_cpus,
    too_little,
    unrequested_cpus,
    withheld_cpus,
)
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import (
    NUMA_ANY,
    NUMA_EXCLUSIVE,
    QOS_DEDICATED,
    QOS_SHARED,
    ExplicitPlacement,
    Request,
)


def admit(state: NodeState, request: Request) -> Allocation | Refusal:
    if request.explicit:
        return _allocation_at(state, request, request.explicit, EMPTY, EMPTY)
    return _allocation(state, request, EMPTY, EMPTY)


def resizable(old: Request, new: Request) -> bool:
    """Tell whether a running instance can go from one request to the other in place."""
    if old.pins_vcpus and old.millicores != new.millicores:
        return False
    # A process sets its own memory policy, and pins its threads to the CPUs that it was told.
    if (old.explicit, old.memory_policy) != (new.explicit, new.memory_policy):
        return False
    return (old.qos, old.numa, old.whole_cores) == (new.qos, new.numa, new.whole_cores)


def resize(state: NodeState, name: str, request: Request) -> Allocation | Refusal:
    """Change an allocation in place: it keeps its NUMA nodes and the CPUs that it still needs."""
    return readmit(state.without(name), state.allocations[name], request)


def readmit(state: NodeState, old: Allocation, request: Request) -> Allocation | Refusal:
    """Admit a request where an earlier allocation was, which the node state does not hold."""
    if request.explicit:
        return _allocation_at(state, request, request.explicit, old.cpus, old.numa_nodes)
    return _allocation(state, request, old.cpus, old.numa_nodes)


def _allocation_at(
    state: NodeState, request: Request, explicit: ExplicitPlacement, cpus: CpuSet, nodes: NumaSet
) -> Allocation | Refusal:
    exact = explicit_placement.nodes_for(state.allocatable, request, nodes)
    if isinstance(exact, Refusal):
        return exact
    if explicit.cpus and (refusal := explicit_placement.check_cpus(state, request, explicit)):
        return refusal
    seen, asked = state, request
    if explicit.isolated:
        if request.pins_vcpus and not state.unallocated:
            return Refusal(Reason.CPU, lambda: explain_shared(state, Request()))
        seen, asked = state.among_isolated(), replace(request, pins_vcpus=False)
    allocation = _allocation(seen, asked, explicit.cpus or cpus, exact or nodes, exact=bool(exact))
    if isinstance(allocation, Refusal):
        return allocation
    if explicit.cpus and allocation.cpus != explicit.cpus:
        return withheld_cpus(seen, request, explicit.cpus - allocation.cpus)
    return replace(allocation, request=request)


def _allocation(
    state: NodeState, request: Request, cpus: CpuSet, nodes: NumaSet, *, exact: bool = False
) -> Allocation | Refusal:
    """It keeps what it can of `cpus`, and all `nodes`, to which it adds none if `exact`."""
    if refusal := _check_machine(state, request):
        return refusal
    if request.qos is not QOS_DEDICATED:
        return _place(state, request, cpus, nodes, NO_TIERS, exact=exact)
    allocation = _place(state, request, cpus, nodes, tiers_of(state, request, cpus), exact=exact)
    rounds_up = request.whole_cores or request.numa is NUMA_EXCLUSIVE
    if rounds_up and isinstance(allocation, Refusal):  # The better core may be a larger one.
        return _place(state, request, cpus, nodes, NO_TIERS, exact=exact)
    return allocation


def _place(
    state: NodeState, request: Request, cpus: CpuSet, nodes: NumaSet, tiers: Tiers, *, exact: bool
) -> Allocation | Refusal:
    if exact:
        if isinstance(homes := numa_selection.memory_nodes_for(state, request, nodes), Refusal):
            return homes
        chosen, amounts = nodes, numa_selection.split_amounts(state, request, homes)
    elif request.numa is NUMA_ANY:
        if request.qos is not QOS_DEDICATED:
            return Allocation(request=request)
        chosen, amounts = EMPTY, {}
    elif isinstance(found := _choose_nodes(state, request, nodes, tiers), Refusal):
        return found
    else:
        chosen, amounts = found, numa_selection.split_amounts(state, request, found)
    if request.qos is QOS_DEDICATED:
        exclusive = _exclusive_cpus(state, request, chosen, cpus, tiers)
        if isinstance(exclusive, Refusal):
            return exclusive
        due = state.allocatable.millicores_by_node(exclusive)
    else:
        exclusive, shared = EMPTY, request.qos is QOS_SHARED
        due = numa_selection.split_millicores(state, request, chosen) if shared else {}
    return Allocation(
        request=request,
        cpus=exclusive,
        numa_nodes=chosen,
        millicores=due,
        amounts=amounts,
        spills=may_spill(request, chosen),
    )


def _choose_nodes(
    state: NodeState, request: Request, held: NumaSet, tiers: Tiers
) -> NumaSet | Refusal:
    """Prefer the nodes that have the room without mixing power profiles."""
    if (request.power or state.profiled.mask) and request.qos is QOS_DEDICATED and not held:
        for cpus in unmixed_cpus(state, request):
            unmixed = replace(state, unallocated=state.unallocated & cpus)
            found = numa_selection.choose_nodes(unmixed, request, tiers=tiers)
            if not isinstance(found, Refusal):
                return found
    return numa_selection.choose_nodes(state, request, held=held, tiers=tiers)


def _check_machine(state: NodeState, request: Request) -> Refusal | None:
    if request.qos is QOS_DEDICATED:
        if request.power and (refusal := check_profile(state, request)):
            return refusal
        if request.millicores > state.spare_for(request) * MILLI:
            return too_few_cpus(state, request, request.millicores // MILLI)
    elif state.shares(request) and (
        not state.unallocated.mask or request.millicores > max(state.free_millicores, 0)
    ):
        return Refusal(Reason.CPU, partial(explain_shared, state, request))
    for name, amount in request.amounts.items():
        if amount > state.amounts.get(name, 0):
            return too_little(state, name, amount)
    return None


def _exclusive_cpus(
    state: NodeState, request: Request, nodes: NumaSet, held: CpuSet, tiers: Tiers
) -> CpuSet | Refusal:
    count = request.millicores // MILLI
    if request.numa is NUMA_EXCLUSIVE:
        if request.rounds_up and (refusal := _check_whole_nodes(state, nodes)):
            return refusal
        cpus = state.allocatable.cpus_on(nodes)
    else:
        free = takeable(state, request, nodes=nodes, keeping=held)
        if free.mask.bit_count() < count:
            return too_few_cpus(state, request, count)
        free, held = narrowed(state.allocatable, request, tiers, free, count, held)
        if request.power or state.profiled.mask or state.allocatable.node_config.power.share:
            cpus = choose_apart(state, request, free, count, held)
        else:
            cpus = choose_cpus(state.allocatable, request, free, count, held=held)
    # Whole cores and whole nodes can be more than was asked for.
    if (size := cpus.mask.bit_count()) > count and not request.rounds_up:
        return unrequested_cpus(request, size)
    if size > count and size > state.spare_for(request):
        return too_few_cpus(state, request, size)
    return cpus


def _check_whole_nodes(state: NodeState, nodes: NumaSet) -> Refusal | None:
    """Unbound work counts against the machine as a whole, and must still fit the other nodes."""
    cells = [state.allocatable.numa[node] for node in nodes]
    short = {
        name: lacking
        for name, left in state.amounts.items()
        if (lacking := sum(cell.amounts.get(name, 0) for cell in cells) - max(left, 0)) > 0
    }

    def explain() -> str:
        lacking = join([describe(name, amount) for name, amount in short.items()])
        return f"needs NUMA node {nodes} whole; without it, unbound workloads would lack {lacking}"

    return Refusal(Reason.NUMA, explain) if short else None
