"""Which parts of the shared pools have just filled up, between two samples."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from corelot.advise.pool_load import PoolPart, SizingInput, parts_of
from corelot.allocate.pools.advice import ISOLATION, Advice

# The kernel adds up CPU time at its ticks, so over a short time a full pool can show as this.
_FULL = 0.8


class NarrowPart(NamedTuple):
    """One that could have more CPUs."""

    size: int
    members: dict[str, float]
    """The share of each one's use that falls on it."""

    def is_full(self, used: Mapping[str, float]) -> bool:
        """`used` is in CPUs."""
        return sum(used.get(n, 0) * share for n, share in self.members.items()) >= _FULL * self.size


def narrow_parts(given: SizingInput, advice: Advice) -> dict[PoolPart, NarrowPart]:
    state, spare = given.node_state, len(given.node_state.unallocated)
    spare -= sum(block.size for block in advice.blocks)
    members: defaultdict[PoolPart, dict[str, float]] = defaultdict(dict)
    for name, allocation in state.allocations.items() if spare > 0 else ():
        # One that ramps up runs on all CPUs as it is.
        if state.shares(allocation.request) and name not in given.ramping:
            pool = advice.members.get(name, allocation.request.pool)
            for part, _, share in parts_of(state, allocation, pool):
                members[part][name] = share
    found = {}
    for part in (each for each in members if not each.pool.startswith(ISOLATION)):
        node = part.numa_node
        scope = state.unallocated
        if node is not None:
            scope &= state.allocatable.cpus_of(node)
        if 0 < (size := len(given.pools.get(part.pool, scope) & scope)) < len(scope):
            found[part] = NarrowPart(size, members[part])
    return found
