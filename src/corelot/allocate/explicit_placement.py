"""What a request's explicit placement comes to on one machine, and why it cannot be had there."""

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import NodeState
from corelot.allocate.refusal_text import join
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import suggest
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.topology import Topology
from corelot.model.workload import ExplicitPlacement, NumaPolicy, Request

_MOST_NAMED = 4


def nodes_for(allocatable: Allocatable, request: Request, held: NumaSet) -> NumaSet | Refusal:
    """Return the very NUMA nodes that it must have, or none if its placement leaves them open."""
    explicit, topology = request.explicit or ExplicitPlacement(), allocatable.topology
    nodes = named_nodes(allocatable, explicit)
    # A card loses its name when its user hands it to vfio-pci, and is still where it was.
    if explicit.near and not held and _lacks(topology, explicit.near):
        return Refusal(Reason.DEVICE, lambda: _explain_device(topology, explicit.near))
    if absent := NumaSet.of(node for node in nodes if node not in allocatable.numa):
        has = NumaSet.of(allocatable.numa)
        return Refusal(Reason.NUMA, lambda: f"needs NUMA node {absent}; the machine has {has}")
    if explicit.near and _lacks(topology, explicit.near):
        nodes = held
    if not explicit.cpus:
        return nodes
    own = NumaSet.of(
        n for n, cell in allocatable.numa.items() if cell.numa_node.cpus & explicit.cpus
    )
    if not nodes and request.numa is NumaPolicy.ANY:
        return EMPTY
    nodes = nodes or own
    within = CpuSet.union(allocatable.numa[node].numa_node.cpus for node in nodes)
    if outside := (explicit.cpus & topology.cpus) - within:
        where = where_is(request, nodes) if nodes else "a NUMA node"
        return Refusal(
            Reason.NUMA, lambda: f"needs CPU {explicit.cpus} on {where}; CPU {outside} is not on it"
        )
    return nodes


def named_nodes(allocatable: Allocatable, explicit: ExplicitPlacement) -> NumaSet:
    return explicit.numa_nodes or _device_nodes(allocatable, explicit.near)


def where_is(request: Request, nodes: NumaSet) -> str:
    near = request.explicit.near if request.explicit else ""
    return f"NUMA node {nodes}" + f", near {near}" * bool(near)


def check_cpus(state: NodeState, request: Request, explicit: ExplicitPlacement) -> Refusal | None:
    """Say why the CPUs that a workload names are not free, if they are not."""
    allocatable, cpus = state.allocatable, explicit.cpus
    topology = allocatable.topology
    free = state.among_isolated().unallocated if explicit.isolated else state.unallocated
    split = topology.with_siblings(cpus) - cpus if request.whole_cores else EMPTY
    if cpus <= free and not split:
        return None

    def cause() -> str:
        if absent := cpus - topology.cpus:
            return f"CPU {absent} is not among the machine's usable ones, {topology.cpus}"
        if theirs := cpus & allocatable.node_config.neighbour_cpus:
            return f"another agent has dedicated CPU {theirs}"
        if reserved := cpus - allocatable.eligible - allocatable.isolated:
            return f"CPU {reserved} is reserved; change reserved_cpus"
        if explicit.isolated and (plain := cpus - allocatable.isolated):
            return f"CPU {plain} is not isolated; the kernel isolates {topology.isolated or 'none'}"
        if not explicit.isolated and (isolated := cpus & allocatable.isolated):
            return f"CPU {isolated} is isolated by the kernel; add `isolated: true`"
        if split:
            return f"whole cores would take CPU {split} too"
        return _owners(state, cpus - free)

    return Refusal(Reason.CPU, lambda: f"needs CPU {cpus}; {cause()}")


def device_warning(allocatable: Allocatable, device: str, bound_to: NumaSet) -> str:
    """Return why placed work may not be near its device, if it may not be."""
    topology = allocatable.topology
    if topology.devices is None:
        cause = "the machine's description lists no devices"
    elif _lacks(topology, device):
        return f"the machine no longer has a device called {device}; the work stays where it was"
    elif not (nodes := _device_nodes(allocatable, device)):
        cause = "the machine does not report one"
    elif nodes != bound_to:
        return f"{device} is on NUMA node {nodes} now; stop the work and apply it again to follow"
    else:
        return ""
    return f"`near` has no effect, since the NUMA node of {device} is not known: {cause}"


def _device_nodes(allocatable: Allocatable, name: str) -> NumaSet:
    """A bond can have cards on several nodes. If one's is not known, neither is the bond's."""
    nodes = [device.numa_node for device in allocatable.topology.devices_by_name.get(name, ())]
    known = [node for node in nodes if node is not None and node in allocatable.numa]
    return NumaSet.of(known) if len(known) == len(nodes) else EMPTY


def _lacks(topology: Topology, name: str) -> bool:
    return topology.devices is not None and name not in topology.devices_by_name


def _explain_device(topology: Topology, name: str) -> str:
    listed = topology.listed_devices
    known = [known for each in listed for known in each.names or (each.address,)]
    has = f"none of the machine's {counted(len(listed), 'device')} is called that"
    advice = f"; {suggest(name, known)}" if known else ""
    return f"needs to be near {name}; {has}{advice}"


def _owners(state: NodeState, taken: CpuSet) -> str:
    allocatable, parts = state.allocatable, []
    for name, allocation in sorted(state.allocations.items()):
        theirs = state.kept_for(allocation)
        if allocation.request.numa is NumaPolicy.EXCLUSIVE:
            theirs |= allocatable.among_isolated.cpus_on(allocation.numa_nodes)
        if theirs & taken:
            parts.append(f"CPU {theirs & taken} is {name}'s")
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED:] = [f"{len(parts) - _MOST_NAMED} others hold more of them"]
    return join(parts) or f"CPU {taken} is taken"
