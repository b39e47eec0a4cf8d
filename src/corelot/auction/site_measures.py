"""What `ResourcePrefilter` measures of a node for work with a site. Admission may give less, and never more."""

from corelot.allocate.explicit_placement import check_cpus, named_nodes, nodes_for
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import millicores_for
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import ExplicitPlacement, Request


def passes(reason: Reason, request: Request, node_state: NodeState) -> bool:
    """Tell whether the machine has the site at all, as far as one reason goes."""
    found = nodes_for(node_state.allocatable, request, EMPTY)
    return not isinstance(found, Refusal) or found.reason is not reason


def has_named_cpus(request: Request, explicit: ExplicitPlacement, node_state: NodeState) -> bool:
    return check_cpus(node_state, request, explicit) is None


def isolated_millicores(profile: str, node_state: NodeState) -> float:
    """With a power profile, return how much that leaves."""
    if profile:
        return millicores_for(node_state.among_isolated(), profile)
    return len(node_state.open_isolated) * MILLI


def millicores_on_nodes(explicit: ExplicitPlacement, node_state: NodeState) -> float:
    if not (nodes := named_nodes(node_state.allocatable, explicit)):
        return float("inf")
    if explicit.isolated:
        return (
            len(node_state.open_isolated & node_state.allocatable.among_isolated.cpus_on(nodes))
            * MILLI
        )
    return sum(
        max(
            len(node_state.unallocated & node_state.allocatable.cpus_of(node)) * MILLI
            - room.demand.millicores,
            0,
        )
        for node, room in node_state.numa_free.items()
        if node in nodes
    )


def amount_on_nodes(explicit: ExplicitPlacement, name: str, node_state: NodeState) -> float:
    if not (nodes := named_nodes(node_state.allocatable, explicit)):
        return float("inf")
    rooms = (room for node, room in node_state.numa_free.items() if node in nodes)
    return sum(max(room.amounts.get(name, 0), 0) for room in rooms)
