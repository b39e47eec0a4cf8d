"""Choose the CPUs of dedicated work."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise, product
from operator import or_

from corelot.allocate import cpu_selection
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.cpu_selection import TopologyMasks
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import allowed_cpus
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.workload import Request, Selection

_SELECTORS: dict[Selection, Callable[[TopologyMasks, CpuSet, int], CpuSet]] = {
    Selection.PACKED: cpu_selection.packed,
    Selection.CACHE: partial(cpu_selection.packed, by_cache=True),
    Selection.SPREAD: cpu_selection.spread,
}

Tiers = Sequence[int]
"""Ever wider masks of CPUs. Dedicated work uses one up before it takes from the next."""

NO_TIERS: Tiers = ()
_CPU_ZERO, _SPREAD = 1, Selection.SPREAD


def tiers_of(state: NodeState, request: Request, own: CpuSet = EMPTY) -> Tiers:
    """Rank the CPUs: free cores, then the core of CPU 0, then siblings of other dedicated work.

    Siblings share execution units, and the kernel keeps timers and interrupts on CPU 0 that it
    cannot move. CPUs without local memory come after all of those. `own` has the workload's CPUs.
    """
    allocatable = state.allocatable
    others = (state.held.mask & ~own.mask) | allocatable.node_config.neighbour_cpus.mask
    apart = ~allocatable.topology.cores_touched(others) if others else -1
    tiers: Tiers = ~allocatable.masks.core_zero, ~_CPU_ZERO
    if request.selection is _SPREAD:
        tiers = _nested(_threads_in_turn(state, own), tiers)
        tiers = _nested([apart], tiers)
    else:
        tiers = apart & tiers[0], apart & tiers[1], apart, apart | tiers[1]
    return _nested([~allocatable.memoryless.mask], tiers) if allocatable.memoryless.mask else tiers


def _nested(outer: Tiers, inner: Tiers) -> Tiers:
    """Rank by the outer tiers, and within each by the inner ones."""
    steps = pairwise((0, *outer, -1))
    return [before | (tier & part) for before, tier in steps for part in (*inner, -1)]


def _threads_in_turn(state: NodeState, own: CpuSet) -> Tiers:
    """Return one thread of each core, then two, and so on. Those that it has come first."""
    usable, tiers = state.unallocated | own, [0] * state.topology.threads_per_core
    for core in state.topology.cores:
        threads = sorted(core & usable, key=lambda cpu: (cpu not in own, cpu == 0))
        for turn, cpu in enumerate(threads):
            tiers[turn] |= 1 << cpu
    return list(accumulate(tiers[:-1], or_))


def narrowed(
    allocatable: Allocatable, request: Request, tiers: Tiers, free: CpuSet, count: int, held: CpuSet
) -> tuple[CpuSet, CpuSet]:
    """Return the best of the free CPUs that suffice, and those of them to begin with.

    Work that grows keeps all that it holds, and work that shrinks gives up its worst.
    """
    kept = held.mask & free.mask
    shrinks = kept.bit_count() >= count
    choice, sure = (kept, 0) if shrinks else (free.mask, kept)
    for tier in tiers:
        wider = sure | (choice & tier)
        if wider.bit_count() >= count:
            choice = wider
            break
        sure = wider
    best = free if choice == free.mask else CpuSet(choice)
    if request.whole_cores:
        best = allocatable.topology.with_siblings(best) & free
    return best, CpuSet(sure or choice) if sure or shrinks else EMPTY


def takeable(
    state: NodeState, request: Request, *, nodes: NumaSet = EMPTY, keeping: CpuSet = EMPTY
) -> CpuSet:
    """Return the free CPUs, of `nodes` if given, less enough on each for its bound shared work.

    Shared work is left the last tier's CPUs, of those the slowest, and those in `keeping` only if
    there are no others.
    """
    allocatable = state.allocatable
    usable = state.unallocated & allocatable.cpus_on(nodes) if nodes.mask else state.unallocated
    if request.power:
        usable &= allowed_cpus(allocatable, request.power)
    if request.whole_cores:
        usable = allocatable.topology.whole_cores(usable)
    if not state.demand.members:
        return usable
    return _less_floors(state, request, usable, nodes, keeping)


def _less_floors(
    state: NodeState, request: Request, usable: CpuSet, nodes: NumaSet, keeping: CpuSet
) -> CpuSet:
    allocatable, topology = state.allocatable, state.topology
    order: list[int] = []
    rest = usable.mask
    for node in nodes or state.numa_free:
        if not (demand := state.numa_free[node].demand).members:
            continue
        order = order or _worst_first(state, request, keeping)
        on_node = state.unallocated.mask & allocatable.numa[node].cpus.mask
        short = demand.floor - (on_node & ~rest).bit_count()
        for part in order:
            if short <= 0:
                break
            if free := on_node & rest & part:
                if free.bit_count() > short:
                    free = cpu_selection.least_useful(allocatable.masks, CpuSet(free), short).mask
                if request.whole_cores:
                    free = topology.with_siblings(CpuSet(free)).mask
                rest, short = rest & ~free, short - free.bit_count()
    return CpuSet(rest)


def _worst_first(state: NodeState, request: Request, keeping: CpuSet) -> list[int]:
    topology = state.topology
    kept = topology.with_siblings(keeping) if request.whole_cores else keeping
    outside = [*(~tier for tier in reversed(tiers_of(state, request, keeping))), -1]
    kinds = [*(kind.mask for kind in reversed(topology.core_types)), -1]
    return [*(part & kind & ~kept.mask for part in outside for kind in kinds), -1]


def choose_cpus(
    allocatable: Allocatable, request: Request, free: CpuSet, count: int, *, held: CpuSet = EMPTY
) -> CpuSet:
    """Return `count` of the free CPUs: those `held` already, then the nearest and fastest."""
    topology = allocatable.topology
    way = allocatable.masks, request.selection, request.whole_cores
    if held.mask or topology.core_types:
        chosen = EMPTY
        rings = _rings(allocatable, request, held) if held else ()
        for ring, kind in product((*rings, free), (*topology.core_types, free)):
            candidates = (free & ring & kind) - chosen
            if wanted := min(count - len(chosen), len(candidates)):
                chosen |= aligned(*way, candidates.mask, wanted)
    else:
        chosen = aligned(*way, free.mask, count)
    return topology.with_siblings(chosen) & free if request.whole_cores else chosen


def _rings(allocatable: Allocatable, request: Request, held: CpuSet) -> list[CpuSet]:
    """Return ever wider surroundings of the CPUs that a workload holds."""
    topology = allocatable.topology
    cores = topology.with_siblings(held)
    caches = CpuSet.union(cache for cache in topology.llcs if cache & held)
    nodes = allocatable.cpus_on(topology.nodes_of(held))
    if request.selection is Selection.SPREAD:
        return [held, nodes - cores, nodes]
    if request.selection is Selection.DISTRIBUTED:
        return [held, cores, nodes]
    return [held, cores, caches & nodes, nodes]


@lru_cache(maxsize=4096)  # In a large auction, the nodes of one model pass through the same states.
def aligned(
    masks: TopologyMasks, way: Selection, whole_cores: bool, free: int, count: int
) -> CpuSet:
    """Select, and if that straddles more NUMA nodes than it must, select again within fewer."""
    if way is Selection.DISTRIBUTED:
        group = masks.topology.threads_per_core if whole_cores else 1
        return cpu_selection.distributed(masks, CpuSet(free), count, group=group)
    select = _SELECTORS[way]
    chosen = select(masks, CpuSet(free), count)
    nodes = [node & free for node in masks.nodes if node & free]
    spanned = sum(1 for node in nodes if node & chosen.mask)
    if spanned == 1:
        return chosen
    nodes.sort(key=int.bit_count)
    fewer: list[int] = []
    missing = count
    while missing > 0:
        roomiest = max(nodes, key=int.bit_count)
        fewer.append(next((node for node in nodes if node.bit_count() >= missing), roomiest))
        nodes.remove(fewer[-1])
        missing -= fewer[-1].bit_count()
    return select(masks, CpuSet(sum(fewer)), count) if len(fewer) < spanned else chosen
