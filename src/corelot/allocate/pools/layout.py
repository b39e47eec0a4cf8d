"""Lay the pools out on the CPUs that admission left open. This cannot refuse.

A pool is the union of its slices: one on each NUMA node that members are bound to, and one that
may lie anywhere. Slices keep the CPUs that their pool had, and only the difference moves.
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


def lay_out(state: NodeState, previous: Pools, advice: Advice = NO_ADVICE) -> dict[str, CpuSet]:
    """Return the CPUs of `reserve`, `share`, `reclaim` and each named pool.

    The advice has been validated, though perhaps against an earlier node state.
    """
    reserve, reclaim = state.allocatable.reserved, state.reclaimable
    if advice == NO_ADVICE and all(
        each.request.pool == SHARE for each in state.allocations.values()
    ):
        return {RESERVE: reserve, SHARE: state.unallocated, RECLAIM: reclaim}
    layout = _Layout(state, previous, slices_of(state, advice))
    shared = layout.pools()
    if not advice.partial:
        had = previous.get(RECLAIM, EMPTY)
        reclaim = advised_reclaim(state, advice, layout.slices, had)
    return {RESERVE: reserve, **shared, RECLAIM: reclaim}


def shared_pools(pools: Pools) -> dict[str, CpuSet]:
    return {name: cpus for name, cpus in pools.items() if name not in (RESERVE, RECLAIM)}


class _Layout:
    def __init__(self, state: NodeState, previous: Pools, slices: list[PoolSlice]) -> None:
        self._state, self._previous, self.slices = state, previous, slices
        self._free = state.unallocated
        dedicated = state.allocatable.eligible - state.unallocated | state.held_isolated
        self._beside_dedicated = state.topology.with_siblings(dedicated)
        self._has_batch = any(
            each.request.qos is Qos.RECLAIMED for each in state.allocations.values()
        )

    def pools(self) -> dict[str, CpuSet]:
        bound = [each for each in self.slices if each.numa_node is not None]
        unbound = [each for each in self.slices if each.numa_node is None]
        share_is_sized = self._has_batch and any(
            p.advised and SHARE in p.pools for p in self.slices
        )
        sized = [each for each in self.slices if share_is_sized or each.pools != (SHARE,)]
        # All keep before any grows, so that growth displaces nobody.
        for part in (*bound, *unbound):
            if part in sized:
                self._fill(part, (self._free & self._had(part)) - self._beside_dedicated)
        for part in bound:
            self._grow(part)
            # Unbound slices make way: they can find a CPU on another node, and this one cannot.
            for within, other in product((self._had(part), self._state.unallocated), unbound):
                other.cpus -= self._fill(part, other.cpus & within)
        for part in unbound:
            self._grow(part)
        for part in (*bound, *unbound):
            self._overlap(part)
        pools = {SHARE: EMPTY if share_is_sized else self._free}
        for part in self.slices:
            for pool in part.pools:
                pools[pool] = pools.get(pool, EMPTY) | part.cpus
        return pools

    def _had(self, part: PoolSlice) -> CpuSet:
        had = self._state.unallocated
        for pool in part.pools:
            had &= self._previous.get(pool, EMPTY)
        return had

    def _scope(self, part: PoolSlice) -> CpuSet:
        state, node = self._state, part.numa_node
        return (
            state.unallocated
            if node is None
            else state.unallocated & state.allocatable.cpus_of(node)
        )

    def _cpus_of_pools(self, part: PoolSlice) -> CpuSet:
        """Return the CPUs that a slice's pools have so far."""
        return CpuSet.union(p.cpus for p in self.slices if any(n in part.pools for n in p.pools))

    def _grow(self, part: PoolSlice) -> None:
        if not part.missing:
            return
        for last in (self._beside_dedicated, EMPTY):
            self._fill(part, (self._free & self._had(part)) - last)
            siblings = self._state.topology.with_siblings(self._cpus_of_pools(part))
            self._fill(part, (self._free & siblings) - last)
            self._fill(part, self._free - last)

    def _fill(self, part: PoolSlice, candidates: CpuSet) -> CpuSet:
        candidates &= self._scope(part)
        if len(candidates) > part.missing:
            candidates = self._select(part, candidates)
        part.cpus |= candidates
        self._free -= candidates
        return candidates

    def _select(self, part: PoolSlice, candidates: CpuSet) -> CpuSet:
        allocatable = self._state.allocatable
        if self._has_batch:  # Services are packed, which leaves whole caches and nodes to it.
            services = allocatable.eligible - self._free
            return cpu_selection.next_to(allocatable.masks, candidates, part.missing, services)
        if part.numa_node is None:
            return cpu_selection.numa_balanced(allocatable.masks, candidates, part.missing)
        return cpu_selection.for_bound_block(
            allocatable.masks, candidates, part.missing, by_cache=True
        )

    def _overlap(self, part: PoolSlice) -> None:
        """Share the least loaded CPUs of other pools.

        Admission rounds the sum of all requests up once, and pools round up one by one, so on a
        full machine there can be too few CPUs to keep them apart.
        """
        if not part.missing:
            return
        had = self._had(part)

        def cost(cpu: int) -> tuple[bool, float, int]:
            return cpu not in had, sum(p.load for p in self.slices if cpu in p.cpus), cpu

        candidates = sorted(self._scope(part) - self._cpus_of_pools(part), key=cost)
        part.cpus |= CpuSet.of(candidates[: part.missing])
