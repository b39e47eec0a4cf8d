"""Keep work with different profiles off one core or policy. This never causes a refusal.

Siblings share a clock even where each has a policy, so a *domain* is both taken together.
"""

from dataclasses import replace
from functools import lru_cache

from corelot.allocate.allocatable import Capacity
from corelot.allocate.cpu_selection import Units
from corelot.allocate.dedicated_cpus import choose_cpus
from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import offered
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Topology, ordered_groups
from corelot.model.workload import Request, Selection


def undisturbed(ledger: Ledger, request: Request) -> list[CpuSet]:
    """Return ever wider sets of CPUs, beginning with those that would suit a request best."""
    capacity, topology = ledger.capacity, ledger.capacity.topology
    able, others = topology.cpus, ledger.profiled
    if request.power:
        able = offered(capacity, request.power).able
        held = (g.cpus for g in ledger.grants.values() if g.request.power != request.power)
        others = CpuSet.union(held)
    if not able:
        return []
    unlike = request.power and request.power != capacity.offer.power.reserve
    domains = _domains(topology).topology
    return [
        able - domains.with_siblings(others | (capacity.reserved if unlike else EMPTY)),
        able - domains.with_siblings(others),
        able - topology.with_siblings(others),
        able,
    ]


def choose_apart(
    ledger: Ledger, request: Request, free: CpuSet, count: int, held: CpuSet
) -> CpuSet:
    """Choose as `choose_cpus` does, but in few domains, and those where no other profile is."""
    capacity = ledger.capacity
    choices = (free & (cpus | held) for cpus in undisturbed(ledger, request))
    free = next((cpus for cpus in choices if len(cpus) >= count), free)
    packs = request.selection in (Selection.PACKED, Selection.CACHE)
    if held or not (packs and capacity.topology.controls.shared_policies):
        return choose_cpus(capacity, request, free, count, held=held)
    return _by_domain(capacity, request, free, count)


def _by_domain(capacity: Capacity, request: Request, free: CpuSet, count: int) -> CpuSet:
    """Pack whole domains as if they were cores, and then real cores within the last."""
    units = _domains(capacity.topology)
    rough = choose_cpus(replace(capacity, units=units), request, free, count)
    whole = units.topology.whole_cores(rough)
    if len(whole) >= count:
        return whole
    rest = (units.topology.with_siblings(rough) & free) - whole
    return whole | choose_cpus(capacity, request, rest, count - len(whole))


@lru_cache(maxsize=64)
def _domains(topology: Topology) -> Units:
    """Return the machine as if each domain were a core."""
    groups = list(topology.cores)
    for policy in topology.controls.shared_policies:
        joined = CpuSet.union(group for group in groups if group & policy)
        groups = [*(group for group in groups if not group & policy), joined]
    return Units(replace(topology, cores=ordered_groups(groups)))
