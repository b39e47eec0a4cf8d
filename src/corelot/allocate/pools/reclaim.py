"""The CPUs of reclaimed work: what advice gives it, less what its hosts have taken back."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from corelot.allocate import cpu_selection
from corelot.allocate.node_state import Ledger
from corelot.allocate.pools.advice import Advice
from corelot.allocate.pools.sizes import Plot
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import RECLAIM, Qos

_LARGEST_FLOOR, _CPUS_PER_FLOOR_CPU = 4, 4


class Curbs(Struct, frozen=True, kw_only=True):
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


def advised_reclaim(ledger: Ledger, advice: Advice, plots: Sequence[Plot], had: CpuSet) -> CpuSet:
    """Choose the CPUs of `reclaim`'s blocks, once the shared pools have theirs."""
    usable, capacity = ledger.reclaimable, ledger.capacity
    free = ledger.open - CpuSet.union(plot.cpus for plot in plots)
    offers = [(plot.cpus, plot.lent) for plot in plots]
    for block in sorted(advice.blocks, key=lambda block: block.node is None):
        if block.pools == (RECLAIM,):
            grants = [ledger.grants[name] for name in block.holders if name in ledger.grants]
            source = CpuSet.union(grant.cpus for grant in grants) if block.holders else free
            on_node = capacity.eligible if block.node is None else capacity.cpus_of(block.node)
            offers.append((source & on_node, block.size))
    if not any(count for _, count in offers):
        floor = min(-(-len(ledger.open) // _CPUS_PER_FLOOR_CPU), _LARGEST_FLOOR)
        return free & usable or _choose(ledger, ledger.open & usable, floor, had)
    chosen = EMPTY
    bound = [r for r in dict.fromkeys(stranded(ledger, EMPTY).values()) if r != capacity.eligible]
    for candidates, count in offers:
        missing = count
        # Members that are bound need a core on their nodes, whether the advisor knows it or not.
        for reach in bound:
            if reach.isdisjoint(chosen):
                core = min(missing, capacity.topology.threads_per_core)
                chosen |= (taken := _choose(ledger, candidates & usable & reach, core, had))
                missing -= len(taken)
        chosen |= _choose(ledger, (candidates & usable) - chosen, missing, had)
    return chosen


def _choose(ledger: Ledger, candidates: CpuSet, count: int, had: CpuSet) -> CpuSet:
    """Keep what it had. Otherwise take the CPUs that are farthest from the rest of the machine."""
    units, others = ledger.capacity.units, ledger.capacity.eligible - candidates
    chosen = EMPTY
    for preferred in (candidates & had, candidates - had):
        surplus = max(len(preferred) - (count - len(chosen)), 0)
        chosen |= preferred - cpu_selection.beside(units, preferred, surplus, others)
    return chosen


def without_hosts(
    ledger: Ledger, pools: Mapping[str, CpuSet], cpus: CpuSet, hosts: Collection[str]
) -> CpuSet:
    """Return `cpus`, less every core of some shared pools and dedicated instances."""
    theirs = CpuSet.union(
        ledger.grants[host].cpus if host in ledger.grants else pools.get(host, EMPTY)
        for host in hosts
    )
    return cpus - ledger.capacity.topology.with_siblings(theirs)


def curbed(ledger: Ledger, pools: Mapping[str, CpuSet], lendable: CpuSet, curbs: Curbs) -> CpuSet:
    if curbs.pause_all:
        return EMPTY
    cpus = without_hosts(ledger, pools, lendable, curbs.withdrawn)
    if curbs.withdrawn and not curbs.pause:
        for reach in stranded(ledger, cpus).values():
            cpus |= lendable & reach
    for reach in stranded(ledger, cpus).values() if curbs.breather else ():
        cpus |= ledger.reclaimable & reach
    return cpus


def stranded(ledger: Ledger, cpus: CpuSet) -> dict[str, CpuSet]:
    """Return the reclaimed instances that can use none of `cpus`, with the CPUs that they could."""
    capacity = ledger.capacity
    reaches = {
        name: capacity.cpus_on(grant.nodes) if grant.nodes else capacity.eligible
        for name, grant in ledger.grants.items()
        if grant.request.qos is Qos.RECLAIMED
    }
    return {name: reach for name, reach in reaches.items() if reach.isdisjoint(cpus)}
