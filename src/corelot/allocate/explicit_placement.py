"""What a request's site comes to on one machine, and why it cannot be had there."""

from corelot.allocate.allocatable import Capacity
from corelot.allocate.node_state import Ledger
from corelot.allocate.wording import join
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.errors import suggest
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.topology import Topology
from corelot.model.workload import NumaPolicy, Request, Site

_MOST_NAMED = 4


def nodes_for(capacity: Capacity, request: Request, held: NodeSet) -> NodeSet | Refusal:
    """Return the very NUMA nodes that it must have, or none if its site leaves them open."""
    site, topology = request.site or Site(), capacity.topology
    nodes = named_nodes(capacity, site)
    # A card loses its name when its user hands it to vfio-pci, and is still where it was.
    if site.near and not held and _lacks(topology, site.near):
        return Refusal(Reason.DEVICE, lambda: _explain_device(topology, site.near))
    if absent := NodeSet.of(node for node in nodes if node not in capacity.cells):
        has = NodeSet.of(capacity.cells)
        return Refusal(Reason.NUMA, lambda: f"needs NUMA node {absent}; the machine has {has}")
    if site.near and _lacks(topology, site.near):
        nodes = held
    if not site.cpus:
        return nodes
    own = NodeSet.of(n for n, cell in capacity.cells.items() if cell.node.cpus & site.cpus)
    if not nodes and request.numa is NumaPolicy.ANY:
        return EMPTY
    nodes = nodes or own
    within = CpuSet.union(capacity.cells[node].node.cpus for node in nodes)
    if outside := (site.cpus & topology.cpus) - within:
        where = where_is(request, nodes) if nodes else "a NUMA node"
        return Refusal(
            Reason.NUMA, lambda: f"needs CPU {site.cpus} on {where}; CPU {outside} is not on it"
        )
    return nodes


def named_nodes(capacity: Capacity, site: Site) -> NodeSet:
    return site.numa_nodes or _device_nodes(capacity, site.near)


def where_is(request: Request, nodes: NodeSet) -> str:
    near = request.site.near if request.site else ""
    return f"NUMA node {nodes}" + f", near {near}" * bool(near)


def check_cpus(ledger: Ledger, request: Request, site: Site) -> Refusal | None:
    """Say why the CPUs that a site names are not free, if they are not."""
    capacity, cpus = ledger.capacity, site.cpus
    topology = capacity.topology
    free = ledger.among_isolated().open if site.isolated else ledger.open
    split = topology.with_siblings(cpus) - cpus if request.whole_cores else EMPTY
    if cpus <= free and not split:
        return None

    def cause() -> str:
        if absent := cpus - topology.cpus:
            return f"CPU {absent} is not among the machine's usable ones, {topology.cpus}"
        if theirs := cpus & capacity.offer.elsewhere:
            return f"another agent has dedicated CPU {theirs}"
        if reserved := cpus - capacity.eligible - capacity.isolated:
            return f"CPU {reserved} is reserved; change reserved_cpus"
        if site.isolated and (plain := cpus - capacity.isolated):
            return f"CPU {plain} is not isolated; the kernel isolates {topology.isolated or 'none'}"
        if not site.isolated and (isolated := cpus & capacity.isolated):
            return f"CPU {isolated} is isolated by the kernel; add `isolated: true`"
        if split:
            return f"whole cores would take CPU {split} too"
        return _owners(ledger, cpus - free)

    return Refusal(Reason.CPU, lambda: f"needs CPU {cpus}; {cause()}")


def doubt_about(capacity: Capacity, device: str, bound_to: NodeSet) -> str:
    """Return why placed work may not be near its device, if it may not be."""
    topology = capacity.topology
    if topology.devices is None:
        cause = "the machine's description lists no devices"
    elif _lacks(topology, device):
        return f"the machine no longer has a device called {device}; the work stays where it was"
    elif not (nodes := _device_nodes(capacity, device)):
        cause = "the machine does not report one"
    elif nodes != bound_to:
        return f"{device} is on NUMA node {nodes} now; stop the work and apply it again to follow"
    else:
        return ""
    return f"`near` has no effect, since the NUMA node of {device} is not known: {cause}"


def _device_nodes(capacity: Capacity, name: str) -> NodeSet:
    """A bond can have cards on several nodes. If one's is not known, neither is the bond's."""
    nodes = [device.node for device in capacity.topology.devices_by_name.get(name, ())]
    known = [node for node in nodes if node is not None and node in capacity.cells]
    return NodeSet.of(known) if len(known) == len(nodes) else EMPTY


def _lacks(topology: Topology, name: str) -> bool:
    return topology.devices is not None and name not in topology.devices_by_name


def _explain_device(topology: Topology, name: str) -> str:
    listed = topology.listed_devices
    known = [known for each in listed for known in each.names or (each.address,)]
    has = f"none of the machine's {counted(len(listed), 'device')} is called that"
    advice = f"; {suggest(name, known)}" if known else ""
    return f"needs to be near {name}; {has}{advice}"


def _owners(ledger: Ledger, taken: CpuSet) -> str:
    capacity, parts = ledger.capacity, []
    for name, grant in sorted(ledger.grants.items()):
        theirs = ledger.kept_for(grant)
        if grant.request.numa is NumaPolicy.EXCLUSIVE:
            theirs |= capacity.among_isolated.cpus_on(grant.nodes)
        if theirs & taken:
            parts.append(f"CPU {theirs & taken} is {name}'s")
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED:] = [f"{len(parts) - _MOST_NAMED} others hold more of them"]
    return join(parts) or f"CPU {taken} is taken"
