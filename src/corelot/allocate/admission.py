"""Decide whether a machine takes a request, and on which exclusive CPUs and NUMA nodes.

The answer depends on the capacity, the exclusive holdings and the requests, and not on where the
pools lie. So whoever has the same ledger gets the same answer.
"""

from msgspec.structs import replace

from corelot.allocate import explicit_placement, numa_fit
from corelot.allocate.dedicated_cpus import (
    NO_TIERS,
    Tiers,
    choose_cpus,
    narrowed,
    takeable,
    tiers_of,
)
from corelot.allocate.node_state import Grant, Ledger, may_spill
from corelot.allocate.power.admission import check_profile
from corelot.allocate.power.clock_domains import choose_apart, undisturbed
from corelot.allocate.refusal_text import explain_shared, too_few_cpus, too_little, withheld_cpus
from corelot.allocate.wording import describe, join
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import NumaPolicy, Qos, Request, Site


def admit(ledger: Ledger, request: Request) -> Grant | Refusal:
    if request.site:
        return _grant_at(ledger, request, request.site, EMPTY, EMPTY)
    return _grant(ledger, request, EMPTY, EMPTY)


def resizable(old: Request, new: Request) -> bool:
    """Tell whether a running instance can go from one request to the other in place."""
    if old.emulator and old.millicores != new.millicores:
        return False
    # A process sets its own memory policy, and pins its threads to the CPUs that it was told.
    if (old.site, old.memory_policy) != (new.site, new.memory_policy):
        return False
    return (old.qos, old.numa, old.whole_cores) == (new.qos, new.numa, new.whole_cores)


def resize(ledger: Ledger, name: str, request: Request) -> Grant | Refusal:
    """Change a grant in place: it keeps its NUMA nodes, and all the CPUs that it still needs."""
    return regrant(ledger.without(name), ledger.grants[name], request)


def regrant(ledger: Ledger, old: Grant, request: Request) -> Grant | Refusal:
    """Admit a request where an earlier grant was, which the ledger does not hold."""
    if request.site:
        return _grant_at(ledger, request, request.site, old.cpus, old.nodes)
    return _grant(ledger, request, old.cpus, old.nodes)


def _grant_at(
    ledger: Ledger, request: Request, site: Site, cpus: CpuSet, nodes: NodeSet
) -> Grant | Refusal:
    exact = explicit_placement.nodes_for(ledger.capacity, request, nodes)
    if isinstance(exact, Refusal):
        return exact
    if site.cpus and (refusal := explicit_placement.check_cpus(ledger, request, site)):
        return refusal
    seen, asked = ledger, request
    if site.isolated:
        if request.emulator and not ledger.open:
            return Refusal(Reason.CPU, lambda: explain_shared(ledger, Request()))
        seen, asked = ledger.among_isolated(), replace(request, emulator=False)
    grant = _grant(seen, asked, site.cpus or cpus, exact or nodes, exact=bool(exact))
    if isinstance(grant, Refusal):
        return grant
    if site.cpus and grant.cpus != site.cpus:
        return withheld_cpus(seen, request, site.cpus - grant.cpus)
    return replace(grant, request=request)


def _grant(
    ledger: Ledger, request: Request, cpus: CpuSet, nodes: NodeSet, *, exact: bool = False
) -> Grant | Refusal:
    """It keeps what it can of `cpus`, and all `nodes`, to which it adds none if `exact`."""
    if refusal := _check_machine(ledger, request):
        return refusal
    if request.qos is not Qos.DEDICATED:
        return _place(ledger, request, cpus, nodes, NO_TIERS, exact=exact)
    grant = _place(ledger, request, cpus, nodes, tiers_of(ledger), exact=exact)
    rounds_up = request.whole_cores or request.numa is NumaPolicy.EXCLUSIVE
    if isinstance(grant, Refusal) and rounds_up:  # The better core or node may be a larger one.
        return _place(ledger, request, cpus, nodes, NO_TIERS, exact=exact)
    return grant


def _place(
    ledger: Ledger, request: Request, cpus: CpuSet, nodes: NodeSet, tiers: Tiers, *, exact: bool
) -> Grant | Refusal:
    if exact:
        if refusal := numa_fit.check_nodes(ledger, request, nodes):
            return refusal
        chosen, amounts = nodes, numa_fit.split_amounts(ledger, request, nodes)
    elif request.numa is NumaPolicy.ANY:
        if request.qos is not Qos.DEDICATED:
            return Grant(request=request)
        chosen, amounts = EMPTY, {}
    elif isinstance(found := _choose_nodes(ledger, request, nodes, tiers), Refusal):
        return found
    else:
        chosen, amounts = found, numa_fit.split_amounts(ledger, request, found)
    if request.qos is Qos.DEDICATED:
        exclusive = _exclusive_cpus(ledger, request, chosen, cpus, tiers)
        if isinstance(exclusive, Refusal):
            return exclusive
        due = ledger.capacity.millicores_by_node(exclusive)
    else:
        exclusive, shared = EMPTY, request.qos is Qos.SHARED
        due = numa_fit.split_millicores(ledger, request, chosen) if shared else {}
    return Grant(
        request=request,
        cpus=exclusive,
        nodes=chosen,
        millicores=due,
        amounts=amounts,
        spills=may_spill(request, chosen),
    )


def _choose_nodes(
    ledger: Ledger, request: Request, held: NodeSet, tiers: Tiers
) -> NodeSet | Refusal:
    """Prefer the nodes that have the room without mixing power profiles."""
    if (request.power or ledger.profiled.mask) and request.qos is Qos.DEDICATED and not held:
        for cpus in undisturbed(ledger, request):
            unmixed = replace(ledger, open=ledger.open & cpus)
            found = numa_fit.choose_nodes(unmixed, request, tiers=tiers)
            if not isinstance(found, Refusal):
                return found
    return numa_fit.choose_nodes(ledger, request, held=held, tiers=tiers)


def _check_machine(ledger: Ledger, request: Request) -> Refusal | None:
    if request.qos is Qos.DEDICATED:
        if request.power and (refusal := check_profile(ledger, request)):
            return refusal
        if request.millicores > ledger.spare_for(request) * MILLI:
            return too_few_cpus(ledger, request, request.millicores // MILLI)
    elif ledger.shares(request) and (
        not ledger.open.mask or request.millicores > max(ledger.free_millicores, 0)
    ):
        return Refusal(Reason.CPU, lambda: explain_shared(ledger, request))
    for name, amount in request.amounts.items():
        if amount > ledger.amounts.get(name, 0):
            return too_little(ledger, name, amount)
    return None


def _exclusive_cpus(
    ledger: Ledger, request: Request, nodes: NodeSet, held: CpuSet, tiers: Tiers
) -> CpuSet | Refusal:
    count = request.millicores // MILLI
    if request.numa is NumaPolicy.EXCLUSIVE:
        if refusal := _check_whole_nodes(ledger, nodes):
            return refusal
        cpus = ledger.capacity.cpus_on(nodes)
    else:
        free = takeable(ledger, request, nodes=nodes, keeping=held)
        if len(free) < count:
            return too_few_cpus(ledger, request, count)
        free, held = narrowed(ledger.capacity, request, tiers, free, count, held)
        if request.power or ledger.profiled.mask or ledger.capacity.offer.power.share:
            cpus = choose_apart(ledger, request, free, count, held)
        else:
            cpus = choose_cpus(ledger.capacity, request, free, count, held=held)
    # Whole cores and whole nodes can be more than was asked for.
    if (size := len(cpus)) > count and size > ledger.spare_for(request):
        return too_few_cpus(ledger, request, size)
    return cpus


def _check_whole_nodes(ledger: Ledger, nodes: NodeSet) -> Refusal | None:
    """Unbound work counts against the machine as a whole, and must still fit the other nodes."""
    cells = [ledger.capacity.cells[node] for node in nodes]
    short = {
        name: lacking
        for name, left in ledger.amounts.items()
        if (lacking := sum(cell.amounts.get(name, 0) for cell in cells) - max(left, 0)) > 0
    }

    def explain() -> str:
        lacking = join([describe(name, amount) for name, amount in short.items()])
        return f"needs NUMA node {nodes} whole; without it, unbound workloads would lack {lacking}"

    return Refusal(Reason.NUMA, explain) if short else None
