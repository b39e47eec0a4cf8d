"""Lay the pools out on the CPUs that admission left open. This cannot refuse.

A pool is the union of its plots: one on each NUMA node that members are bound to, and one that
may lie anywhere. Plots keep the CPUs that their pool had, and only the difference moves.
"""

from collections.abc import Mapping
from itertools import product

from corelot.allocate import cpu_selection
from corelot.allocate.node_state import Ledger
from corelot.allocate.pools.advice import NO_ADVICE, Advice
from corelot.allocate.pools.reclaim import advised_reclaim
from corelot.allocate.pools.sizes import Plot, plots_of
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import RECLAIM, RESERVE, SHARE, Qos

Pools = Mapping[str, CpuSet]


def lay_out(ledger: Ledger, previous: Pools, advice: Advice = NO_ADVICE) -> dict[str, CpuSet]:
    """Return the CPUs of `reserve`, `share`, `reclaim` and each named pool.

    The advice has been vetted, though perhaps against an earlier ledger.
    """
    reserve, reclaim = ledger.capacity.reserved, ledger.reclaimable
    if advice == NO_ADVICE and all(g.request.pool == SHARE for g in ledger.grants.values()):
        return {RESERVE: reserve, SHARE: ledger.open, RECLAIM: reclaim}
    layout = _Layout(ledger, previous, plots_of(ledger, advice))
    shared = layout.pools()
    if not advice.partial:
        had = previous.get(RECLAIM, EMPTY)
        reclaim = advised_reclaim(ledger, advice, layout.plots, had)
    return {RESERVE: reserve, **shared, RECLAIM: reclaim}


def shared_pools(pools: Pools) -> dict[str, CpuSet]:
    return {name: cpus for name, cpus in pools.items() if name not in (RESERVE, RECLAIM)}


class _Layout:
    def __init__(self, ledger: Ledger, previous: Pools, plots: list[Plot]) -> None:
        self._ledger, self._previous, self.plots = ledger, previous, plots
        self._free = ledger.open
        self._has_batch = any(g.request.qos is Qos.RECLAIMED for g in ledger.grants.values())

    def pools(self) -> dict[str, CpuSet]:
        bound = [plot for plot in self.plots if plot.node is not None]
        loose = [plot for plot in self.plots if plot.node is None]
        share_is_sized = self._has_batch and any(p.advised and SHARE in p.pools for p in self.plots)
        keepers = [plot for plot in self.plots if share_is_sized or plot.pools != (SHARE,)]
        # All keep before any grows, so that growth displaces nobody.
        for plot in (*bound, *loose):
            if plot in keepers:
                self._fill(plot, self._free & self._had(plot))
        for plot in bound:
            self._grow(plot)
            # Loose plots make way: they can find a CPU on another node, and this one cannot.
            for within, other in product((self._had(plot), self._ledger.open), loose):
                other.cpus -= self._fill(plot, other.cpus & within)
        for plot in loose:
            self._grow(plot)
        for plot in (*bound, *loose):
            self._overlap(plot)
        pools = {SHARE: EMPTY if share_is_sized else self._free}
        for plot in self.plots:
            for pool in plot.pools:
                pools[pool] = pools.get(pool, EMPTY) | plot.cpus
        return pools

    def _had(self, plot: Plot) -> CpuSet:
        had = self._ledger.open
        for pool in plot.pools:
            had &= self._previous.get(pool, EMPTY)
        return had

    def _scope(self, plot: Plot) -> CpuSet:
        open_cpus = self._ledger.open
        return (
            open_cpus if plot.node is None else open_cpus & self._ledger.capacity.cpus_of(plot.node)
        )

    def _kin(self, plot: Plot) -> CpuSet:
        """Return the CPUs that a plot's pools have so far."""
        return CpuSet.union(p.cpus for p in self.plots if any(n in plot.pools for n in p.pools))

    def _grow(self, plot: Plot) -> None:
        if not plot.missing:
            return
        self._fill(plot, self._free & self._had(plot))
        self._fill(plot, self._free & self._ledger.capacity.topology.with_siblings(self._kin(plot)))
        self._fill(plot, self._free)

    def _fill(self, plot: Plot, candidates: CpuSet) -> CpuSet:
        candidates &= self._scope(plot)
        if len(candidates) > plot.missing:
            candidates = self._select(plot, candidates)
        plot.cpus |= candidates
        self._free -= candidates
        return candidates

    def _select(self, plot: Plot, candidates: CpuSet) -> CpuSet:
        capacity = self._ledger.capacity
        if self._has_batch:  # Services close ranks, and leave whole caches and nodes to it.
            services = capacity.eligible - self._free
            return cpu_selection.beside(capacity.units, candidates, plot.missing, services)
        if plot.node is None:
            return cpu_selection.numa_balanced(capacity.units, candidates, plot.missing)
        return cpu_selection.for_bound_block(
            capacity.units, candidates, plot.missing, by_cache=True
        )

    def _overlap(self, plot: Plot) -> None:
        """Share the least loaded CPUs of other pools.

        Admission rounds the sum of all requests up once, and pools round up one by one, so on a
        full machine there can be too few CPUs to keep them apart.
        """
        if not plot.missing:
            return
        had = self._had(plot)

        def cost(cpu: int) -> tuple[bool, float, int]:
            return cpu not in had, sum(p.load for p in self.plots if cpu in p.cpus), cpu

        candidates = sorted(self._scope(plot) - self._kin(plot), key=cost)
        plot.cpus |= CpuSet.of(candidates[: plot.missing])
