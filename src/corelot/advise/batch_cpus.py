"""Keep reclaimed work away from busy services, for as long as it has enough CPUs elsewhere.

It first gets those that share no last-level cache with one, then those that share no core.
"""

from collections.abc import Mapping

from corelot.advise.usage import Sample, Usage
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.reclaim import stranded
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Topology

_BUSY_CPUS = 0.05
_REMEMBERED_SECONDS = 30.0
_FITS = 1.05  # Threads that fill their CPUs measure a little more than those.


class BatchCpus:
    """Remembers the peaks of demand, so that batch work gains CPUs at once and loses them late."""

    def __init__(self) -> None:
        self._demands: dict[str, list[tuple[float, float]]] = {}
        """Each instance's recent demands that no later one has reached, with their times."""

    def unneeded(
        self, state: NodeState, sample: Sample, lendable: CpuSet, services: Mapping[str, CpuSet]
    ) -> CpuSet:
        """`services` has the CPUs of all other work. Return those that batch can do without."""
        reaches, now, before = stranded(state, EMPTY), sample.time, self._demands
        self._demands = {}
        for name in (*reaches, *services):
            # A new job sizes its thread pools by its CPUs, so it begins with all of them.
            earlier = before.get(name, [(float(len(lendable)) * (name in reaches), now)])
            demand = sample.instances.get(name, Usage(earlier[0][0])).demand
            higher = [(n, t) for n, t in earlier if n > demand and now - t <= _REMEMBERED_SECONDS]
            self._demands[name] = [*higher, (demand, now)]
        peaks = {name: each[0][0] for name, each in self._demands.items()}
        busy = CpuSet.union(cpus for name, cpus in services.items() if peaks[name] >= _BUSY_CPUS)
        near = with_caches(state.topology, busy), state.topology.with_siblings(busy)
        needed = EMPTY
        for reach in set(reaches.values()):
            demand = sum(peaks[n] for n, its in reaches.items() if its & reach)
            choices = ((lendable & reach) - each for each in near)
            needed |= next((c for c in choices if c and len(c) * _FITS >= demand), reach)
        return lendable - needed if reaches else EMPTY


def with_caches(topology: Topology, cpus: CpuSet) -> CpuSet:
    """Add all that share a core or a last-level cache with these."""
    caches = (cache for cache in topology.llcs if not cache.isdisjoint(cpus))
    return CpuSet.union((topology.with_siblings(cpus), *caches))


def apart_from(topology: Topology, cpus: CpuSet, service: CpuSet, *, caches: bool) -> CpuSet:
    """Return those of a job's `cpus` that are farthest from a service, or all if none is farther.

    Where the service may run on them all, the job leaves it half of the cores.
    """
    if caches and (outside := cpus - with_caches(topology, service)):
        return outside
    cores = [core & cpus for core in topology.cores if not core.isdisjoint(cpus)]
    half = CpuSet.union(cores[-(-len(cores) // 2) :])
    return cpus - topology.with_siblings(service) or half or cpus
