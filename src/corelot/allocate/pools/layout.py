"""Lay the pools out on the CPUs that admission left open. This cannot refuse.

A pool is the union of its plots: one on each NUMA node that members are bound to, and one that
may lie anywhere. Plots keep the CPUs that their pool had, and only the difference moves.
"""

from collections.abc import Mapping
from itertools import product

from corelot.allocate import cpu_selection
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import NO_ADVICE, Advice
from corelot.allocate.pools.reclaim import advised_reclaim
from corelot.allocate.pools.sizes import PoolSlice, slices_of
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.workload import RECLAIM, RESERVE, SHARE, Qos

Pools = Mapping[str, CpuSet]


def lay_out(
    node_state: NodeState, previous: Pools, advice: Advice = NO_ADVICE
) -> dict[str, CpuSet]:
    """Return the CPUs of `reserve`, `share`, `reclaim` and each named pool.

    The advice has been vetted, though perhaps against an earlier node state.
    """
    reserve, reclaim = node_state.allocatable.reserved, node_state.reclaimable
    if advice == NO_ADVICE and all(
        g.request.pool == SHARE for g in node_state.allocations.values()
    ):
        return {RESERVE: reserve, SHARE: node_state.unallocated, RECLAIM: reclaim}
    layout = _Layout(node_state, previous, slices_of(node_state, advice))
    shared = layout.pools()
    if not advice.partial:
        had = previous.get(RECLAIM, EMPTY)
        reclaim = advised_reclaim(node_state, advice, layout.pool_slices, had)
    return {RESERVE: reserve, **shared, RECLAIM: reclaim}


def shared_pools(pools: Pools) -> dict[str, CpuSet]:
    return {name: cpus for name, cpus in pools.items() if name not in (RESERVE, RECLAIM)}


class _Layout:
    def __init__(
        self, node_state: NodeState, previous: Pools, pool_slices: list[PoolSlice]
    ) -> None:
        self._node_state, self._previous, self.pool_slices = node_state, previous, pool_slices
        self._free = node_state.unallocated
        self._has_batch = any(
            g.request.qos is Qos.RECLAIMED for g in node_state.allocations.values()
        )

    def pools(self) -> dict[str, CpuSet]:
        bound = [pool_slice for pool_slice in self.pool_slices if pool_slice.numa_node is not None]
        loose = [pool_slice for pool_slice in self.pool_slices if pool_slice.numa_node is None]
        share_is_sized = self._has_batch and any(
            p.advised and SHARE in p.pools for p in self.pool_slices
        )
        shims = [
            pool_slice
            for pool_slice in self.pool_slices
            if share_is_sized or pool_slice.pools != (SHARE,)
        ]
        # All keep before any grows, so that growth displaces nobody.
        for pool_slice in (*bound, *loose):
            if pool_slice in shims:
                self._fill(pool_slice, self._free & self._had(pool_slice))
        for pool_slice in bound:
            self._grow(pool_slice)
            # Loose plots make way: they can find a CPU on another node, and this one cannot.
            for within, other in product(
                (self._had(pool_slice), self._node_state.unallocated), loose
            ):
                other.cpus -= self._fill(pool_slice, other.cpus & within)
        for pool_slice in loose:
            self._grow(pool_slice)
        for pool_slice in (*bound, *loose):
            self._overlap(pool_slice)
        pools = {SHARE: EMPTY if share_is_sized else self._free}
        for pool_slice in self.pool_slices:
            for pool in pool_slice.pools:
                pools[pool] = pools.get(pool, EMPTY) | pool_slice.cpus
        return pools

    def _had(self, pool_slice: PoolSlice) -> CpuSet:
        had = self._node_state.unallocated
        for pool in pool_slice.pools:
            had &= self._previous.get(pool, EMPTY)
        return had

    def _scope(self, pool_slice: PoolSlice) -> CpuSet:
        open_cpus = self._node_state.unallocated
        return (
            open_cpus
            if pool_slice.numa_node is None
            else open_cpus & self._node_state.allocatable.cpus_of(pool_slice.numa_node)
        )

    def _pod_selector(self, pool_slice: PoolSlice) -> CpuSet:
        """Return the CPUs that a plot's pools have so far."""
        return CpuSet.union(
            p.cpus for p in self.pool_slices if any(n in pool_slice.pools for n in p.pools)
        )

    def _grow(self, pool_slice: PoolSlice) -> None:
        if not pool_slice.missing:
            return
        self._fill(pool_slice, self._free & self._had(pool_slice))
        self._fill(
            pool_slice,
            self._free
            & self._node_state.allocatable.topology.with_siblings(self._pod_selector(pool_slice)),
        )
        self._fill(pool_slice, self._free)

    def _fill(self, pool_slice: PoolSlice, candidates: CpuSet) -> CpuSet:
        candidates &= self._scope(pool_slice)
        if len(candidates) > pool_slice.missing:
            candidates = self._select(pool_slice, candidates)
        pool_slice.cpus |= candidates
        self._free -= candidates
        return candidates

    def _select(self, pool_slice: PoolSlice, candidates: CpuSet) -> CpuSet:
        allocatable = self._node_state.allocatable
        if self._has_batch:  # Services close ranks, and leave whole caches and nodes to it.
            services = allocatable.eligible - self._free
            return cpu_selection.beside(allocatable.masks, candidates, pool_slice.missing, services)
        if pool_slice.numa_node is None:
            return cpu_selection.numa_balanced(allocatable.masks, candidates, pool_slice.missing)
        return cpu_selection.for_bound_block(
            allocatable.masks, candidates, pool_slice.missing, by_cache=True
        )

    def _overlap(self, pool_slice: PoolSlice) -> None:
        """Share the least loaded CPUs of other pools.

        Admission rounds the sum of all requests up once, and pools round up one by one, so on a
        full machine there can be too few CPUs to keep them apart.
        """
        if not pool_slice.missing:
            return
        had = self._had(pool_slice)

        def cost(cpu: int) -> tuple[bool, float, int]:
            return cpu not in had, sum(p.load for p in self.pool_slices if cpu in p.cpus), cpu

        candidates = sorted(self._scope(pool_slice) - self._pod_selector(pool_slice), key=cost)
        pool_slice.cpus |= CpuSet.of(candidates[: pool_slice.missing])
