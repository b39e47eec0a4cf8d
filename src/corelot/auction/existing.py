"""Turn nodes, and what runs on them already, into bidders."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from corelot.allocate.admission import admit, regrant
from corelot.allocate.allocatable import Capacity
from corelot.allocate.node_state import Grant, Ledger
from corelot.allocate.numa_assignment import redeem
from corelot.auction.filters import explain_rate, keeps_time
from corelot.auction.types import Bidder, Running
from corelot.model.cpuset import EMPTY, NodeSet
from corelot.model.errors import InputError
from corelot.model.node import Node, Offer
from corelot.model.quantity import MILLI
from corelot.model.workload import NumaPolicy, Qos, Request, WorkloadType


class PinError(InputError):
    def __init__(self, running: Running, key: str, cause: str) -> None:
        self.instance, self.key, self.cause = running.item.name, key, cause
        super().__init__(f"{self.instance} on {running.node}: {key}: {cause}")


def seat(nodes: Sequence[Node], running: Iterable[Running]) -> tuple[list[Bidder], dict[str, str]]:
    """Return the bidders, and what is wrong with each instance that runs where it does not fit."""
    on_node: defaultdict[str, list[Running]] = defaultdict(list)
    for each in running:
        on_node[each.node].append(each)
    empties: dict[tuple[int, Offer], Ledger] = {}
    bidders, misfits = [], {}
    for node in nodes:
        if (key := (id(node.topology), node.offer)) not in empties:
            empties[key] = Ledger.empty(Capacity.of(node.topology, node.offer))
        ledger, here = empties[key], on_node.get(node.name, [])
        for each in sorted(here, key=_least_free_to_choose):
            grant, misfit = _grant(ledger, each)
            ledger = ledger.with_grant(each.item.name, grant)
            needs = each.item.workload.needs
            if needs.tsc_hz and node.traits.tsc and not keeps_time(node.traits.tsc, needs):
                misfit = explain_rate(node.traits.tsc, needs.tsc_hz)
            if misfit:
                misfits[each.item.name] = misfit
        workloads = [each.item.workload for each in here]
        services = Counter(w.name for w in workloads if w.type is not WorkloadType.TASK)
        tasks, starting = len(here) - services.total(), sum(each.starting for each in here)
        fixtures = frozenset(each.item.name for each in here if each.item.fixture)
        pods = [each.item.pod for each in here if each.item.pod]
        bidders.append(
            Bidder(node.name, node.traits, ledger, services, tasks, starting, fixtures, pods)
        )
    return bidders, misfits


def _least_free_to_choose(running: Running) -> tuple[bool, bool, bool, bool, bool, int, int]:
    request = running.item.workload.request
    unbound, in_a_pool = request.numa is NumaPolicy.ANY, request.qos is not Qos.DEDICATED
    return (
        not running.cpus,
        not request.named_cpus,
        not (running.nodes or running.promise or request.site),
        unbound,
        in_a_pool,
        -request.millicores,
        -request.memory,
    )


def _grant(ledger: Ledger, running: Running) -> tuple[Grant, str]:
    request = _as_it_runs(running)
    capacity = ledger.capacity.seen_by(request)
    cpus, nodes = running.cpus, running.nodes
    _check_pins(ledger, running)
    if cpus:  # It holds no more than its pins here, though a move would give it all that it asks.
        request = replace(request, millicores=min(request.millicores, len(cpus) * MILLI))
    if cpus and not nodes and request.numa is not NumaPolicy.ANY:
        nodes = capacity.topology.nodes_of(cpus)
    if running.promise:
        answer = redeem(ledger, request, running.promise)
    elif cpus or nodes:
        answer = regrant(ledger, Grant(request=request, cpus=cpus, nodes=nodes), request)
    else:
        answer = admit(ledger, request)
    if not isinstance(answer, Grant):
        return _forced(ledger, request, running), answer.message
    if cpus and answer.cpus != cpus:  # The pins are a fact, whatever was requested.
        answer = replace(answer, cpus=cpus, millicores=capacity.millicores_by_node(cpus))
    return answer, ""


def _as_it_runs(running: Running) -> Request:
    """Where it is known to be counts for more than where its workload asks to be."""
    request = running.item.workload.request
    if not (site := request.site):
        return request
    if running.cpus:
        site = replace(site, cpus=running.cpus)
    if running.nodes:
        site = replace(site, numa_nodes=running.nodes)
    if running.cpus and request.numa is not NumaPolicy.EXCLUSIVE:
        request = replace(request, millicores=len(running.cpus) * MILLI)
    elif running.cpus:
        site = replace(site, cpus=EMPTY)
    return replace(request, site=site)


def _forced(ledger: Ledger, request: Request, running: Running) -> Grant:
    """Count work that runs although it does not fit, so that nothing else is promised its room."""
    cpus, nodes = running.cpus, running.nodes
    if request.numa is not NumaPolicy.ANY:
        nodes = nodes or NodeSet.of(ledger.cells.keys() & (running.promise or {}).keys())
        nodes = nodes or ledger.capacity.topology.nodes_of(cpus)
    request = replace(request, numa=NumaPolicy.BIND if nodes else NumaPolicy.ANY)
    if request.qos is Qos.DEDICATED and not cpus:
        pooled = 0 if request.isolated else request.millicores
        request = replace(request, qos=Qos.SHARED, millicores=pooled, site=None)
        request = replace(request, whole_cores=False, lend=False, power="", emulator=False)
    parts = len(nodes)
    amounts = {n: {k: size // parts for k, size in request.numa_amounts.items()} for n in nodes}
    if cpus:
        due = ledger.capacity.seen_by(request).millicores_by_node(cpus)
    else:
        due = {node: request.millicores // parts for node in nodes if request.qos is Qos.SHARED}
    return Grant(request=request, cpus=cpus, nodes=nodes, millicores=due, amounts=amounts)


def _check_pins(ledger: Ledger, running: Running) -> None:
    capacity, cpus = ledger.capacity, running.cpus
    if absent := [node for node in running.nodes if node not in capacity.cells]:
        raise PinError(running, "numa_nodes", f"the machine has no NUMA node {absent[0]}")
    isolated = running.item.workload.request.isolated
    free = capacity.isolated - ledger.held_isolated if isolated else ledger.open
    if cpus <= free:
        return
    if absent_cpus := cpus - capacity.topology.cpus:
        cause = f"the machine has no CPU {absent_cpus}; choose from {capacity.topology.cpus}"
    elif reserved := cpus - capacity.eligible - capacity.isolated:
        cause = f'CPU {reserved} is reserved; give the node its real reserved_cpus, or ""'
    elif isolated and (plain := cpus - capacity.isolated):
        cause = f"CPU {plain} is not isolated by the kernel; set `isolated: false`"
    elif not isolated and (apart := cpus & capacity.isolated):
        cause = f"CPU {apart} is isolated by the kernel; add `isolated: true`"
    else:
        owner = next(name for name, g in ledger.grants.items() if ledger.kept_for(g) & cpus)
        cause = f"CPU {cpus - free} is {owner}'s; exclusive CPUs have one owner"
    raise PinError(running, "cpus", cause)
