"""What a scheduler fixes for a machine that it does not run on: amounts by NUMA node, no CPU ids.

Both ends turn a promise into a grant with the same code. It only steers admission, so one that is
forged or out of date can get no more than the request.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.allocate.admission import admit, regrant
from corelot.allocate.allocatable import NO_NODE
from corelot.allocate.dedicated_cpus import choose_cpus, narrowed, takeable, tiers_of
from corelot.allocate.node_state import Grant, Ledger
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import NumaPolicy, Qos, Request

CPU = "cpu"

Promise = Mapping[int, Mapping[str, int]]
"""By NUMA node: millicores under `cpu`, and bytes by kind of memory."""


def promise_of(grant: Grant) -> Promise:
    nodes = sorted({*grant.nodes, *grant.millicores} - {NO_NODE})
    return {n: {CPU: grant.millicores.get(n, 0), **grant.amounts.get(n, {})} for n in nodes}


def redeem(ledger: Ledger, request: Request, promise: Promise) -> Grant | Refusal:
    """Admit a request on the NUMA nodes that were promised, and on no others."""
    if absent := sorted(promise.keys() - ledger.cells.keys()):
        return _broken(f"was promised NUMA node {absent[0]}, which the machine does not have")
    nodes = EMPTY if request.numa is NumaPolicy.ANY else NodeSet.of(promise)
    if request.numa is NumaPolicy.EXCLUSIVE:
        least = admit(Ledger.empty(ledger.capacity), request)
        if isinstance(least, Grant) and len(nodes) > len(least.nodes):
            return _broken(
                f"was promised {len(nodes)} whole NUMA nodes, and needs {len(least.nodes)}"
            )
    picks = request.qos is Qos.DEDICATED and request.numa is not NumaPolicy.EXCLUSIVE
    cpus = _promised_cpus(ledger, request, promise) if picks else EMPTY
    if isinstance(cpus, Refusal):
        return cpus
    grant = regrant(ledger, Grant(request=request, cpus=cpus, nodes=nodes), request)
    if isinstance(grant, Refusal) or len(nodes) < 2 or request.numa is NumaPolicy.EXCLUSIVE:
        return grant
    return _split_as_promised(ledger, grant, promise)


def _promised_cpus(ledger: Ledger, request: Request, promise: Promise) -> CpuSet | Refusal:
    """After a resize the promise is for more or fewer, and admission makes up the difference."""
    cpus = EMPTY
    for node, amounts in promise.items():
        free = takeable(ledger, request, nodes=NodeSet.of([node]))
        count = min(amounts.get(CPU, 0) // MILLI, request.millicores // MILLI - len(cpus))
        if count > len(free):
            promised = f"was promised {counted(count, 'CPU')} on NUMA node {node}"
            return _broken(f"{promised}, which has {len(free)} free")
        if count > 0:
            free, first = narrowed(ledger.capacity, request, tiers_of(ledger), free, count, EMPTY)
            cpus |= choose_cpus(ledger.capacity, request, free, count, held=first)
    return cpus


def _split_as_promised(ledger: Ledger, grant: Grant, promise: Promise) -> Grant:
    """Admission's own split over several nodes depends on who came first."""
    wanted = grant.request.numa_amounts
    amounts = {node: {kind: own.get(kind, 0) for kind in wanted} for node, own in promise.items()}
    adds_up = all(sum(own[kind] for own in amounts.values()) == n for kind, n in wanted.items())
    fits = all(
        size <= ledger.cells[node].amounts.get(kind, 0)
        for node, own in amounts.items()
        for kind, size in own.items()
    )
    return replace(grant, amounts=amounts) if adds_up and fits else grant


def _broken(message: str) -> Refusal:
    return Refusal(Reason.NUMA, lambda: message)
