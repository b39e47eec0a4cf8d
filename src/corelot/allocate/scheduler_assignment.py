"""What a scheduler fixes for a machine that it does not run on: amounts by NUMA node, no CPU ids.

Both ends admit an assignment with the same code. It only steers admission, so one that is
forged or out of date can get no more than the request.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.allocate.admission import admit, readmit
from corelot.allocate.allocatable import NO_NODE
from corelot.allocate.dedicated_cpus import choose_cpus, narrowed, takeable, tiers_of
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import ExplicitPlacement, NumaPolicy, Qos, Request

CPU = "cpu"

NumaAssignment = Mapping[int, Mapping[str, int]]
"""By NUMA node: millicores under `cpu`, and bytes by kind of memory."""


def assignment_of(allocation: Allocation) -> NumaAssignment:
    nodes = sorted({*allocation.numa_nodes, *allocation.millicores} - {NO_NODE})
    return {
        n: {CPU: allocation.millicores.get(n, 0), **allocation.amounts.get(n, {})} for n in nodes
    }


def admit_assigned(
    state: NodeState, request: Request, assigned: NumaAssignment, held: CpuSet = EMPTY
) -> Allocation | Refusal:
    """Admit a request on the assigned NUMA nodes and no others. `held` are CPUs that it has."""
    if absent := sorted(assigned.keys() - state.numa_free.keys()):
        return _refusal(f"was assigned NUMA node {absent[0]}, which the machine does not have")
    nodes = EMPTY if request.numa is NumaPolicy.ANY else NumaSet.of(assigned)
    if request.numa is NumaPolicy.SINGLE and len(nodes) > 1:
        return _refusal(f"was assigned {len(nodes)} NUMA nodes, and may have only one")
    if request.numa is NumaPolicy.EXCLUSIVE:
        least = admit(NodeState.empty(state.allocatable), request)
        if isinstance(least, Allocation) and len(nodes) > len(least.numa_nodes):
            return _refusal(
                f"was assigned {len(nodes)} whole NUMA nodes, and needs {len(least.numa_nodes)}"
            )
    picks = request.qos is Qos.DEDICATED and request.numa is not NumaPolicy.EXCLUSIVE
    cpus = held or _assigned_cpus(state, request, assigned) if picks else EMPTY
    if isinstance(cpus, Refusal):
        return cpus
    allocation = readmit(state, Allocation(request=request, cpus=cpus, numa_nodes=nodes), request)
    if isinstance(allocation, Refusal) or len(nodes) < 2 or request.numa is NumaPolicy.EXCLUSIVE:
        return allocation
    return _split_as_assigned(state, allocation, assigned)


def admit_near(state: NodeState, request: Request, nodes: NumaSet) -> Allocation | Refusal:
    """Admit a request on the NUMA nodes of its devices: on all of them, or else on one."""
    bound = request
    if request.numa is NumaPolicy.ANY:  # Only its CPUs follow.
        bound = replace(request, numa=NumaPolicy.BIND, memory=0, hugepages=())
    for chosen in (nodes, *(NumaSet.of([node]) for node in nodes)):
        found = admit(state, replace(bound, explicit=ExplicitPlacement(numa_nodes=chosen)))
        if isinstance(found, Allocation):
            return admit_assigned(state, request, assignment_of(found))
    return found


def _assigned_cpus(
    state: NodeState, request: Request, assigned: NumaAssignment
) -> CpuSet | Refusal:
    """After a resize the assignment is for more or fewer, and admission makes up the difference."""
    cpus = EMPTY
    for node, amounts in assigned.items():
        free = takeable(state, request, nodes=NumaSet.of([node]))
        count = min(amounts.get(CPU, 0) // MILLI, request.millicores // MILLI - len(cpus))
        if count > len(free):
            wanted = f"was assigned {counted(count, 'CPU')} on NUMA node {node}"
            return _refusal(f"{wanted}, which has {len(free)} free")
        if count > 0:
            tiers = tiers_of(state, request)
            free, first = narrowed(state.allocatable, request, tiers, free, count, EMPTY)
            cpus |= choose_cpus(state.allocatable, request, free, count, held=first)
    return cpus


def _split_as_assigned(
    state: NodeState, allocation: Allocation, assigned: NumaAssignment
) -> Allocation:
    """Admission's own split over several nodes depends on who came first."""
    wanted = state.allocatable.numa_amounts(allocation.request)
    amounts = {
        node: {kind: size for kind, size in own.items() if kind in wanted}
        for node, own in assigned.items()
    }
    adds_up = all(
        sum(own.get(kind, 0) for own in amounts.values()) == n for kind, n in wanted.items()
    )
    fits = all(
        size <= state.numa_free[node].amounts.get(kind, 0)
        for node, own in amounts.items()
        for kind, size in own.items()
    )
    return replace(allocation, amounts=amounts) if adds_up and fits else allocation


def _refusal(message: str) -> Refusal:
    return Refusal(Reason.NUMA, lambda: message)
