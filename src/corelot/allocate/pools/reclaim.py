"""The CPUs of reclaimed work: what advice gives it, less what its lenders have taken back."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from corelot.allocate import cpu_selection
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import Advice
from corelot.allocate.pools.sizes import PoolSlice
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import RECLAIM, Qos

_LARGEST_FLOOR, _CPUS_PER_FLOOR_CPU = 4, 4


class ReclaimSuppression(Struct, frozen=True, kw_only=True):
    """What holds reclaimed work back for now, whoever advises."""

    withdrawn: Mapping[str, str] = {}
    """Why each of these shared pools and dedicated instances has stopped lending."""
    pause: str = ""
    """Why work that they leave no CPU is paused. Between pauses it runs as if they lent."""
    pause_all: bool = False
    paused: frozenset[str] = frozenset()
    """Those that are paused for harming a service, or for their memory on a NUMA node."""
    between_pauses: bool = False
    """Between pauses, work that nobody lends a CPU runs on the shared ones."""
    unneeded: CpuSet = EMPTY
    """CPUs near busy services, which these `measured` instances can do without."""
    measured: frozenset[str] = frozenset()


def advised_reclaim(
    state: NodeState, advice: Advice, slices: Sequence[PoolSlice], had: CpuSet
) -> CpuSet:
    """Choose the CPUs of `reclaim`'s blocks, once the shared pools have theirs."""
    usable, allocatable = state.reclaimable, state.allocatable
    free = state.unallocated - CpuSet.union(each.cpus for each in slices)
    sources = [(each.cpus, each.lent) for each in slices]
    for block in sorted(advice.blocks, key=lambda block: block.numa_node is None):
        if block.pools == (RECLAIM,):
            holders = (state.allocations.get(name) for name in block.holders)
            source = CpuSet.union(each.cpus for each in holders if each) if block.holders else free
            node = block.numa_node
            on_node = allocatable.eligible if node is None else allocatable.cpus_of(node)
            sources.append((source & on_node, block.size))
    if not any(count for _, count in sources):
        floor = min(-(-len(state.unallocated) // _CPUS_PER_FLOOR_CPU), _LARGEST_FLOOR)
        return free & usable or _choose(state, state.unallocated & usable, floor, had)
    chosen = EMPTY
    bound = [r for r in dict.fromkeys(stranded(state, EMPTY).values()) if r != allocatable.eligible]
    for candidates, count in sources:
        missing = count
        # Members that are bound need a core on their nodes, whether the advisor knows it or not.
        for reach in bound:
            if reach.isdisjoint(chosen):
                core = min(missing, allocatable.topology.threads_per_core)
                chosen |= (taken := _choose(state, candidates & usable & reach, core, had))
                missing -= len(taken)
        chosen |= _choose(state, (candidates & usable) - chosen, missing, had)
    return chosen


def _choose(state: NodeState, candidates: CpuSet, count: int, had: CpuSet) -> CpuSet:
    """Keep what it had. Otherwise take the CPUs that are farthest from the rest of the machine."""
    masks, others = state.allocatable.masks, state.allocatable.eligible - candidates
    chosen = EMPTY
    for preferred in (candidates & had, candidates - had):
        surplus = max(len(preferred) - (count - len(chosen)), 0)
        chosen |= preferred - cpu_selection.next_to(masks, preferred, surplus, others)
    return chosen


def without_lenders(
    state: NodeState, pools: Mapping[str, CpuSet], cpus: CpuSet, lenders: Collection[str]
) -> CpuSet:
    """Return `cpus`, less every core of some shared pools and dedicated instances."""
    held = state.allocations
    theirs = CpuSet.union(held[n].cpus if n in held else pools.get(n, EMPTY) for n in lenders)
    return cpus - state.topology.with_siblings(theirs)


def suppressed(
    state: NodeState, pools: Mapping[str, CpuSet], lendable: CpuSet, suppression: ReclaimSuppression
) -> CpuSet:
    if suppression.pause_all:
        return EMPTY
    cpus = without_lenders(state, pools, lendable, suppression.withdrawn)
    if suppression.withdrawn and not suppression.pause:
        for reach in stranded(state, cpus).values():
            cpus |= lendable & reach
    for reach in stranded(state, cpus).values() if suppression.between_pauses else ():
        cpus |= state.reclaimable & reach
    if suppression.unneeded and stranded(state, EMPTY).keys() == suppression.measured:
        enough = cpus - suppression.unneeded
        return cpus if stranded(state, enough) else enough
    return cpus


def stranded(state: NodeState, cpus: CpuSet) -> dict[str, CpuSet]:
    """Return the reclaimed instances that can use none of `cpus`, with the CPUs that they could."""
    allocatable = state.allocatable
    reaches = {
        name: allocatable.cpus_on(each.numa_nodes) if each.numa_nodes else allocatable.eligible
        for name, each in state.allocations.items()
        if each.request.qos is Qos.RECLAIMED
    }
    return {name: reach for name, reach in reaches.items() if reach.isdisjoint(cpus)}
