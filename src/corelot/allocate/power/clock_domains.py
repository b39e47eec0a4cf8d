"""Keep work with different profiles off one core or policy. This never causes a refusal.

Siblings share a clock even where each has a policy, so a *domain* is both taken together.
"""

from dataclasses import replace
from functools import lru_cache

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.cpu_selection import TopologyMasks
from corelot.allocate.dedicated_cpus import choose_cpus
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import offered
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Topology, ordered_groups
from corelot.model.workload import Request, Selection


def unmixed_cpus(state: NodeState, request: Request) -> list[CpuSet]:
    """Return ever wider sets of CPUs, beginning with those that would suit a request best."""
    allocatable, topology = state.allocatable, state.topology
    able, others = topology.cpus, state.profiled
    if request.power:
        able = offered(allocatable, request.power).able
        held = (
            each.cpus for each in state.allocations.values() if each.request.power != request.power
        )
        others = CpuSet.union(held)
    if not able:
        return []
    unlike = request.power and request.power != allocatable.node_config.power.reserve
    domains = _domains(topology).topology
    return [
        able - domains.with_siblings(others | (allocatable.reserved if unlike else EMPTY)),
        able - domains.with_siblings(others),
        able - topology.with_siblings(others),
        able,
    ]


def choose_apart(
    state: NodeState, request: Request, free: CpuSet, count: int, held: CpuSet
) -> CpuSet:
    """Choose as `choose_cpus` does, but in few domains, and those where no other profile is."""
    allocatable = state.allocatable
    choices = (free & (cpus | held) for cpus in unmixed_cpus(state, request))
    free = next((cpus for cpus in choices if len(cpus) >= count), free)
    packs = request.selection in (Selection.PACKED, Selection.CACHE)
    controls = allocatable.topology.controls
    if held or not (packs and (controls.shared_policies or controls.shared_clocks)):
        return choose_cpus(allocatable, request, free, count, held=held)
    return _by_domain(allocatable, request, free, count)


def _by_domain(allocatable: Allocatable, request: Request, free: CpuSet, count: int) -> CpuSet:
    """Pack whole domains as if they were cores, and then real cores within the last."""
    masks = _domains(allocatable.topology)
    rough = choose_cpus(replace(allocatable, masks=masks), request, free, count)
    whole = masks.topology.whole_cores(rough)
    if len(whole) >= count:
        return whole
    rest = (masks.topology.with_siblings(rough) & free) - whole
    return whole | choose_cpus(allocatable, request, rest, count - len(whole))


@lru_cache(maxsize=64)
def _domains(topology: Topology) -> TopologyMasks:
    """Return the machine as if each domain were a core."""
    groups = list(topology.cores)
    for policy in (*topology.controls.shared_policies, *topology.controls.shared_clocks):
        joined = CpuSet.union(group for group in groups if group & policy)
        groups = [*(group for group in groups if not group & policy), joined]
    return TopologyMasks(replace(topology, cores=ordered_groups(groups)))
