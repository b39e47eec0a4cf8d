"""What `Room` measures of a node for work with a site. Admission may give less, and never more."""

from corelot.allocate.explicit_placement import check_cpus, named_nodes, nodes_for
from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import millicores_for
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Request, Site


def passes(reason: Reason, request: Request, ledger: Ledger) -> bool:
    """Tell whether the machine has the site at all, as far as one reason goes."""
    found = nodes_for(ledger.capacity, request, EMPTY)
    return not isinstance(found, Refusal) or found.reason is not reason


def has_named_cpus(request: Request, site: Site, ledger: Ledger) -> bool:
    return check_cpus(ledger, request, site) is None


def isolated_millicores(profile: str, ledger: Ledger) -> float:
    """With a power profile, return how much that leaves."""
    if profile:
        return millicores_for(ledger.among_isolated(), profile)
    return len(ledger.open_isolated) * MILLI


def millicores_on_nodes(site: Site, ledger: Ledger) -> float:
    if not (nodes := named_nodes(ledger.capacity, site)):
        return float("inf")
    if site.isolated:
        return len(ledger.open_isolated & ledger.capacity.among_isolated.cpus_on(nodes)) * MILLI
    return sum(
        max(len(ledger.open & ledger.capacity.cpus_of(node)) * MILLI - room.demand.millicores, 0)
        for node, room in ledger.cells.items()
        if node in nodes
    )


def amount_on_nodes(site: Site, name: str, ledger: Ledger) -> float:
    if not (nodes := named_nodes(ledger.capacity, site)):
        return float("inf")
    rooms = (room for node, room in ledger.cells.items() if node in nodes)
    return sum(max(room.amounts.get(name, 0), 0) for room in rooms)
