"""The CPUs of reclaimed work: what advice gives it, less what its hosts have taken back."""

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
    """Those that are paused for the memory that they hold on a NUMA node."""
    breather: bool = False
    """Between pauses, work that nobody lends a CPU runs on the shared ones."""


def advised_reclaim(
    node_state: NodeState, advice: Advice, pool_slices: Sequence[PoolSlice], had: CpuSet
) -> CpuSet:
    """Choose the CPUs of `reclaim`'s blocks, once the shared pools have theirs."""
    usable, allocatable = node_state.reclaimable, node_state.allocatable
    free = node_state.unallocated - CpuSet.union(pool_slice.cpus for pool_slice in pool_slices)
    node_configs = [(pool_slice.cpus, pool_slice.lent) for pool_slice in pool_slices]
    for block in sorted(advice.blocks, key=lambda block: block.numa_node is None):
        if block.pools == (RECLAIM,):
            allocations = [
                node_state.allocations[name]
                for name in block.holders
                if name in node_state.allocations
            ]
            source = (
                CpuSet.union(allocation.cpus for allocation in allocations)
                if block.holders
                else free
            )
            on_node = (
                allocatable.eligible
                if block.numa_node is None
                else allocatable.cpus_of(block.numa_node)
            )
            node_configs.append((source & on_node, block.size))
    if not any(count for _, count in node_configs):
        floor = min(-(-len(node_state.unallocated) // _CPUS_PER_FLOOR_CPU), _LARGEST_FLOOR)
        return free & usable or _choose(node_state, node_state.unallocated & usable, floor, had)
    chosen = EMPTY
    bound = [
        r for r in dict.fromkeys(stranded(node_state, EMPTY).values()) if r != allocatable.eligible
    ]
    for candidates, count in node_configs:
        missing = count
        # Members that are bound need a core on their nodes, whether the advisor knows it or not.
        for reach in bound:
            if reach.isdisjoint(chosen):
                core = min(missing, allocatable.topology.threads_per_core)
                chosen |= (taken := _choose(node_state, candidates & usable & reach, core, had))
                missing -= len(taken)
        chosen |= _choose(node_state, (candidates & usable) - chosen, missing, had)
    return chosen


def _choose(node_state: NodeState, candidates: CpuSet, count: int, had: CpuSet) -> CpuSet:
    """Keep what it had. Otherwise take the CPUs that are farthest from the rest of the machine."""
    units, others = node_state.allocatable.masks, node_state.allocatable.eligible - candidates
    chosen = EMPTY
    for preferred in (candidates & had, candidates - had):
        surplus = max(len(preferred) - (count - len(chosen)), 0)
        chosen |= preferred - cpu_selection.beside(units, preferred, surplus, others)
    return chosen


def without_lenders(
    node_state: NodeState, pools: Mapping[str, CpuSet], cpus: CpuSet, hosts: Collection[str]
) -> CpuSet:
    """Return `cpus`, less every core of some shared pools and dedicated instances."""
    theirs = CpuSet.union(
        node_state.allocations[host].cpus
        if host in node_state.allocations
        else pools.get(host, EMPTY)
        for host in hosts
    )
    return cpus - node_state.allocatable.topology.with_siblings(theirs)


def suppressed(
    node_state: NodeState,
    pools: Mapping[str, CpuSet],
    lendable: CpuSet,
    suppression: ReclaimSuppression,
) -> CpuSet:
    if suppression.pause_all:
        return EMPTY
    cpus = without_lenders(node_state, pools, lendable, suppression.withdrawn)
    if suppression.withdrawn and not suppression.pause:
        for reach in stranded(node_state, cpus).values():
            cpus |= lendable & reach
    for reach in stranded(node_state, cpus).values() if suppression.breather else ():
        cpus |= node_state.reclaimable & reach
    return cpus


def stranded(node_state: NodeState, cpus: CpuSet) -> dict[str, CpuSet]:
    """Return the reclaimed instances that can use none of `cpus`, with the CPUs that they could."""
    allocatable = node_state.allocatable
    reaches = {
        name: allocatable.cpus_on(allocation.numa_nodes)
        if allocation.numa_nodes
        else allocatable.eligible
        for name, allocation in node_state.allocations.items()
        if allocation.request.qos is Qos.RECLAIMED
    }
    return {name: reach for name, reach in reaches.items() if reach.isdisjoint(cpus)}
