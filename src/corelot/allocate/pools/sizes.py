"""How many CPUs the shared pools get, and on which NUMA nodes: from advice, else from requests."""

from collections import defaultdict
from dataclasses import dataclass

from corelot.allocate.node_state import NodeState, SharedDemand
from corelot.allocate.pools.advice import FALLBACK, Advice
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, SHARE


@dataclass(eq=False)
class PoolSlice:
    """All the blocks that the same shared pools own under one NUMA key."""

    pools: tuple[str, ...]
    numa_node: int | None
    size: int = 0
    lent: int = 0
    """How many of its CPUs the advice gives to `reclaim` too."""
    advised: bool = False
    load: float = MILLI
    """The millicores that its pool requests for each of its CPUs."""
    cpus: CpuSet = EMPTY

    @property
    def missing(self) -> int:
        return self.size - len(self.cpus)


def slices_of(state: NodeState, advice: Advice) -> list[PoolSlice]:
    """Their order depends on their owners alone."""
    overall, bound = _requests(state, advice)
    slices = _advised(state, advice)
    if advice.partial:  # A pool of such advice ends with its last member.
        slices = [each for each in slices if any(pool in overall for pool in each.pools)]
    for pool, demand in overall.items():
        own = [each for each in slices if pool in each.pools]
        anywhere = next((p for p in own if p.numa_node is None and p.pools == (pool,)), None)
        # Bound members need CPUs on their nodes, whether the advisor knows of them or not.
        unserved = sorted(bound[pool].keys() - {each.numa_node for each in own})
        added = [PoolSlice((pool,), node, bound[pool][node].floor) for node in unserved]
        on_nodes = sum(each.size for each in added)
        if anywhere:
            anywhere.size = max(anywhere.size - on_nodes, 0)
        elif not own:
            added.append(PoolSlice((pool,), None, max(demand.floor - on_nodes, 0)))
        load = demand.millicores / sum(each.size for each in (*own, *added))
        for part in (*own, *added):
            part.load = load
        slices += added
    return sorted(slices, key=_order)


def _order(part: PoolSlice) -> tuple[int, bool, tuple[str, ...], bool, int | None]:
    # `share` comes last because it is the one that can take whatever is left.
    return (
        -len(part.pools),
        part.pools == (SHARE,),
        part.pools,
        part.numa_node is None,
        part.numa_node,
    )


def _requests(
    state: NodeState, advice: Advice
) -> tuple[dict[str, SharedDemand], defaultdict[str, dict[int, SharedDemand]]]:
    overall: defaultdict[str, SharedDemand] = defaultdict(SharedDemand)
    bound: defaultdict[str, dict[int, SharedDemand]] = defaultdict(dict)
    for name, allocation in state.allocations.items():
        pool = advice.members.get(name, allocation.request.pool)
        if state.shares(allocation.request) and pool != FALLBACK:
            overall[pool] = overall[pool].plus(allocation.request.millicores)
            for node, millicores in allocation.millicores.items():
                if node in state.numa_free:
                    bound[pool][node] = bound[pool].get(node, SharedDemand()).plus(millicores)
        elif allocation.request.also_shares:
            overall[SHARE] = overall[SHARE].plus(allocation.request.shared_millicores)
    return overall, bound


def _advised(state: NodeState, advice: Advice) -> list[PoolSlice]:
    slices: dict[tuple[tuple[str, ...], int | None], PoolSlice] = {}
    for block in advice.blocks:
        pools = tuple(sorted(set(block.pools) - {RECLAIM}))
        if pools and (block.numa_node is None or block.numa_node in state.numa_free):
            part = slices.setdefault(
                (pools, block.numa_node), PoolSlice(pools, block.numa_node, advised=True)
            )
            part.size += block.size
            part.lent += block.size * (RECLAIM in block.pools)
    return list(slices.values())
