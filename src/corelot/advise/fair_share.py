"""Cut sizes down to the CPUs that there are."""

import math
from collections.abc import Mapping

from corelot.advise.pool_load import PoolPart
from corelot.advise.pool_sizing import PoolLoad
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import ISOLATION


def fair_shares(
    state: NodeState, wanted: Mapping[PoolPart, int], loads: Mapping[PoolPart, PoolLoad]
) -> dict[PoolPart, int]:
    """Give each part what it wants of its request, and the rest in proportion to requests.

    Isolation pools are served last. Parts that cannot be kept apart are left out: those of a NUMA
    node that is too crowded, or all of them if the machine is.
    """
    left: dict[int | None, int] = {
        node: len(state.unallocated & state.allocatable.cpus_of(node)) for node in state.numa_free
    }
    left[None] = len(state.unallocated)
    due = {part: max(math.ceil(load.requested - 1e-6), 1) for part, load in loads.items()}
    sizes = dict.fromkeys(wanted, 0)

    def give(part: PoolPart, count: int) -> None:
        sizes[part] += count
        for key in {part.numa_node, None}:
            left[key] -= count

    def room(part: PoolPart) -> int:
        return min(wanted[part] - sizes[part], left[part.numa_node], left[None])

    for part in wanted:
        give(part, min(wanted[part], due[part]))
    for node in [node for node in state.numa_free if left[node] < 0]:
        left[None] -= left[node]  # They overlap, and take no more than the node has.
        sizes = {part: size for part, size in sizes.items() if part.numa_node != node}
    if left[None] < 0:
        return {}
    while wanting := [part for part in sizes if room(part)]:
        part = min(wanting, key=lambda p: (p.pool.startswith(ISOLATION), sizes[p] / due[p], p.pool))
        give(part, room(part) if len(wanting) == 1 else 1)
    return sizes
