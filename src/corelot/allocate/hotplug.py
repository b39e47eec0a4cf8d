"""Carry grants over to a machine that has changed."""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.allocate.admission import regrant
from corelot.allocate.allocatable import Capacity
from corelot.allocate.dedicated_cpus import choose_cpus, narrowed, takeable, tiers_of
from corelot.allocate.node_state import Grant, Ledger
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI
from corelot.model.workload import NumaPolicy, Qos


def refit(capacity: Capacity, grants: Mapping[str, Grant]) -> Ledger:
    """Keep every grant, since its processes are running, and replace the CPUs that are gone."""
    kept = {
        name: replace(grant, cpus=grant.cpus & capacity.seen_by(grant.request).eligible)
        for name, grant in grants.items()
    }
    return heal(Ledger.empty(capacity).with_grants(kept))


def refit_after_reboot(capacity: Capacity, grants: Mapping[str, Grant]) -> Ledger:
    """Keep the grants that still fit where they were. Nothing runs, so the rest can start anew."""
    ledger = Ledger.empty(capacity)
    for name, old in sorted(grants.items()):
        new = regrant(ledger, old, old.request)
        if isinstance(new, Grant) and (new.cpus, new.nodes) == (old.cpus, old.nodes):
            ledger = ledger.with_grant(name, new)
    return ledger


def heal(ledger: Ledger) -> Ledger:
    """Give dedicated work the CPUs that it is short of, each on the node of the one it lost."""
    for name, grant in sorted(ledger.grants.items()):
        if grant.request.numa is NumaPolicy.EXCLUSIVE:
            if (cpus := ledger.kept_for(grant)) != grant.cpus:
                ledger = ledger.with_grant(name, replace(grant, cpus=cpus))
        elif is_short(grant):
            for node in grant.millicores:
                ledger = _top_up(ledger, name, node)
    return ledger


def is_short(grant: Grant) -> bool:
    """Tell whether dedicated work has fewer CPUs than it is due."""
    request = grant.request
    whole_nodes = request.numa is NumaPolicy.EXCLUSIVE
    due = request.millicores if whole_nodes else sum(grant.millicores.values())
    return request.qos is Qos.DEDICATED and len(grant.cpus) * MILLI < due


def _top_up(ledger: Ledger, name: str, node: int) -> Ledger:
    request = ledger.grants[name].request
    capacity = ledger.capacity.seen_by(request)
    on_node = capacity.cpus_of(node)
    if named := request.named_cpus:  # No other will do, so it waits for its own to return.
        on_node &= named
    while True:
        grant = ledger.grants[name]
        held = grant.cpus & on_node
        if len(held) * MILLI >= grant.millicores[node]:
            return ledger
        # Siblings that are kept for it cost nobody anything, so they come first.
        idle = (ledger.kept_for(grant) & on_node) - held
        seen = ledger.among_isolated() if request.isolated else ledger
        free = idle or takeable(seen, request, keeping=named) & on_node
        if not free:
            return ledger
        tiers, count = tiers_of(ledger, ledger.kept_for(grant)), len(held) + 1
        best, _ = narrowed(capacity, request, tiers, free | held, count, held)
        nearest = choose_cpus(capacity, request, best, count, held=held) - held
        grown = ledger.with_grant(
            name, replace(grant, cpus=grant.cpus | CpuSet.of([nearest.first]))
        )
        if grown.open != ledger.open and len(grown.open) < grown.demand.floor:
            return ledger
        ledger = grown
