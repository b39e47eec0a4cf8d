"""Account for what runs on each node before the auction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from corelot.allocate.admission import admit, readmit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.scheduler_assignment import CPU, admit_assigned
from corelot.auction.node_filters import SingleNode, explain_rate, supports_tsc
from corelot.auction.types import NodeInfo, RunningInstance
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import InputError
from corelot.model.node import Node, NodeConfig
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY, NumaPolicy, Qos, Request, WorkloadType


class PinError(InputError):
    """A running instance is said to have CPUs or NUMA nodes that it cannot have."""

    def __init__(self, running: RunningInstance, key: str, cause: str) -> None:
        self.instance, self.key, self.cause = running.item.name, key, cause
        super().__init__(f"{self.instance} on {running.node}: {key}: {cause}")


def account_running(
    nodes: Sequence[Node], running: Iterable[RunningInstance]
) -> tuple[list[NodeInfo], dict[str, str]]:
    """Return the nodes, and what is wrong with each instance that runs where it does not fit."""
    on_node: defaultdict[str, list[RunningInstance]] = defaultdict(list)
    for each in running:
        on_node[each.node].append(each)
    empties: dict[tuple[int, NodeConfig], NodeState] = {}
    node_infos, misfits = [], {}
    for node in nodes:
        if (key := (id(node.topology), node.node_config)) not in empties:
            empties[key] = NodeState.empty(Allocatable.of(node.topology, node.node_config))
        state, here = empties[key], on_node.get(node.name, [])
        for each in sorted(here, key=_least_free_to_choose):
            place = _allocation if each.size_known else _all_that_is_left
            allocation, misfit = place(state, each)
            state = state.with_allocation(each.item.name, allocation)
            constraints = each.item.workload.constraints
            is_known = constraints.tsc_hz and node.attributes.tsc
            if is_known and not supports_tsc(SingleNode(node.name, node.attributes), constraints):
                misfit = explain_rate(node.attributes.tsc, constraints.tsc_hz)
            if misfit:
                misfits[each.item.name] = misfit
        workloads = [each.item.workload for each in here]
        services = Counter(w.name for w in workloads if w.type is not WorkloadType.TASK)
        tasks, starting = len(here) - services.total(), sum(each.starting for each in here)
        node_bound = frozenset(each.item.name for each in here if each.item.node_bound)
        pods = [each.item.pod for each in here if each.item.pod]
        node_infos.append(
            NodeInfo(node.name, node.attributes, state, services, tasks, starting, node_bound, pods)
        )
    return node_infos, misfits


def _least_free_to_choose(running: RunningInstance) -> tuple[int, ...]:
    request = running.item.workload.request
    unbound, in_a_pool = request.numa is NumaPolicy.ANY, request.qos is not Qos.DEDICATED
    return (
        not running.size_known,
        not running.cpus,
        not request.named_cpus,
        not (running.numa_nodes or running.numa_assignment or request.explicit),
        not (running.numa_assignment and request.whole_cores),
        unbound,
        in_a_pool,
        -request.millicores,
        -request.memory,
    )


def _allocation(state: NodeState, running: RunningInstance) -> tuple[Allocation, str]:
    if running.numa_assignment and not running.cpus <= state.unallocated:
        running = replace(running, cpus=EMPTY)  # An annotation says so, and anyone can edit that.
    request = _as_it_runs(running)
    allocatable = state.allocatable.seen_by(request)
    cpus, nodes = running.cpus, running.numa_nodes
    reserved = (cpus & state.topology.cpus) - state.allocatable.eligible - allocatable.isolated
    _check_pins(state, running, reserved)
    if cpus:  # It holds no more than its pins here, though a move would give it all that it asks.
        request = replace(request, millicores=min(request.millicores, len(cpus) * MILLI))
    if cpus and not nodes and request.numa is not NumaPolicy.ANY:
        nodes = allocatable.topology.nodes_of(cpus)
    if reserved:
        return _forced(state, request, running), f"CPU {reserved} is reserved"
    if by_node := allocatable.numa_amounts(request).keys() - request.numa_amounts.keys():
        # Each NUMA node's count of devices is of those that are free.
        others = tuple(each for each in request.resources if each[0] not in by_node)
        workload = replace(running.item.workload, request=replace(request, resources=others))
        bare = replace(running, item=replace(running.item, workload=workload))
        allocation, misfit = _allocation(state, bare)
        whole = replace(allocation.request, resources=request.resources)
        return replace(allocation, request=whole), misfit
    if running.numa_assignment:
        answer = admit_assigned(state, request, running.numa_assignment, cpus)
    elif cpus or nodes:
        answer = readmit(state, Allocation(request=request, cpus=cpus, numa_nodes=nodes), request)
    else:
        answer = admit(state, request)
    if not isinstance(answer, Allocation):
        return _forced(state, request, running), answer.message
    if cpus and answer.cpus != cpus:  # The pins are a fact, whatever was requested.
        answer = replace(answer, cpus=cpus, millicores=allocatable.millicores_by_node(cpus))
    return answer, ""


def _all_that_is_left(state: NodeState, _: RunningInstance) -> tuple[Allocation, str]:
    millicores, memory = max(state.free_millicores, 0), max(state.amounts[MEMORY], 0)
    request = Request(millicores=millicores, memory=memory)
    return Allocation(request=request), "its requests cannot be read, so it fills its node"


def _as_it_runs(running: RunningInstance) -> Request:
    """Where it is known to be counts for more than where its workload asks to be."""
    request = running.item.workload.request
    if not request.rounds_up and _has_more_than_requested(running):
        request = replace(request, rounds_up=True)
    if not (explicit := request.explicit):
        return request
    if running.cpus:
        explicit = replace(explicit, cpus=running.cpus)
    if running.numa_nodes:
        explicit = replace(explicit, numa_nodes=running.numa_nodes)
    if running.cpus and request.numa is not NumaPolicy.EXCLUSIVE:
        request = replace(request, millicores=len(running.cpus) * MILLI)
    elif running.cpus:
        explicit = replace(explicit, cpus=EMPTY)
    return replace(request, explicit=explicit)


def _has_more_than_requested(running: RunningInstance) -> bool:
    """A pod keeps what an earlier release rounded its request up to."""
    assigned = (running.numa_assignment or {}).values()
    return sum(each.get(CPU, 0) for each in assigned) > running.item.workload.request.millicores


def _forced(state: NodeState, request: Request, running: RunningInstance) -> Allocation:
    """Count work that runs although it does not fit, so that nothing else is given its room."""
    cpus, nodes = running.cpus, running.numa_nodes
    if request.numa is not NumaPolicy.ANY:
        nodes = nodes or NumaSet.of(state.numa_free.keys() & (running.numa_assignment or {}).keys())
        nodes = nodes or state.topology.nodes_of(cpus)
    request = replace(request, numa=NumaPolicy.BIND if nodes else NumaPolicy.ANY)
    if request.qos is Qos.DEDICATED and not cpus:
        pooled = 0 if request.isolated else request.millicores + request.shared_millicores
        request = replace(request, qos=Qos.SHARED, millicores=pooled, explicit=None)
        request = replace(request, shared_millicores=0, power_parts=())
        request = replace(request, whole_cores=False, lend=False, power="", pins_vcpus=False)
    parts = len(nodes)
    amounts = {n: {k: size // parts for k, size in request.numa_amounts.items()} for n in nodes}
    if cpus:
        due = state.allocatable.seen_by(request).millicores_by_node(cpus)
    else:
        due = {node: request.millicores // parts for node in nodes if request.qos is Qos.SHARED}
    return Allocation(request=request, cpus=cpus, numa_nodes=nodes, millicores=due, amounts=amounts)


def _check_pins(state: NodeState, running: RunningInstance, reserved: CpuSet) -> None:
    allocatable, cpus = state.allocatable, running.cpus - (reserved - state.held)
    if absent := [node for node in running.numa_nodes if node not in allocatable.numa]:
        raise PinError(running, "numa_nodes", f"the machine has no NUMA node {absent[0]}")
    isolated = running.item.workload.request.isolated
    free = allocatable.isolated - state.held_isolated if isolated else state.unallocated
    if cpus <= free:
        return
    if absent_cpus := cpus - allocatable.topology.cpus:
        cause = f"the machine has no CPU {absent_cpus}; choose from {allocatable.topology.cpus}"
    elif isolated and (plain := cpus - allocatable.isolated):
        cause = f"CPU {plain} is not isolated by the kernel; set `isolated: false`"
    elif not isolated and (apart := cpus & allocatable.isolated):
        cause = f"CPU {apart} is isolated by the kernel; add `isolated: true`"
    else:
        held = (
            (name, state.kept_for(each) | each.cpus) for name, each in state.allocations.items()
        )
        owner = next(name for name, theirs in held if theirs & cpus)
        cause = f"CPU {cpus - free} is {owner}'s; exclusive CPUs have one owner"
    raise PinError(running, "cpus", cause)
