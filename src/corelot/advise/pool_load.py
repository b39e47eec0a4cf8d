"""A machine as an advisor sees it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from corelot.advise.pool_sizing import PoolLoad
from corelot.advise.usage import Sample, Usage, total
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.pools.layout import Pools
from corelot.model.quantity import MILLI
from corelot.model.workload import SHARE


class SizingInput(Struct, frozen=True, kw_only=True):
    """The node and its pools, as the advisor needs them."""

    node_state: NodeState
    pools: Pools = {}
    ramping: frozenset[str] = frozenset()
    overlap: bool = True
    """Whether reclaimed work may run on the shared pools."""
    unmanaged: frozenset[str] = frozenset()
    """Instances that are never demoted or isolated."""
    can_demote: bool = False
    """Where priorities cannot be lowered and raised again, a runaway gets an isolation pool."""


class PoolPart(NamedTuple):
    """The members of a pool that are bound to one NUMA node, or those that are bound to none."""

    pool: str
    numa_node: int | None = None


def loads(given: SizingInput, sample: Sample, moved: Mapping[str, str]) -> dict[PoolPart, PoolLoad]:
    """Sum the shared work by part. `moved` has the instances that are outside their own pools."""
    state = given.node_state
    members: defaultdict[PoolPart, list[tuple[float, Usage | None, bool]]] = defaultdict(list)
    for name, allocation in state.allocations.items():
        if allocation.request.pins_vcpus:
            members[PoolPart(SHARE)].append((0.0, sample.emulators.get(name), False))
        elif cpus := allocation.request.shared_millicores / MILLI:  # Only whole pods are measured.
            members[PoolPart(SHARE)].append((cpus, Usage(cpus), False))
        if not state.shares(allocation.request):
            continue
        usage, pool = sample.instances.get(name), moved.get(name, allocation.request.pool)
        for part, millicores, fraction in parts_of(state, allocation, pool):
            used = usage if fraction == 1 else usage and usage * fraction
            members[part].append((millicores / MILLI, used, name in given.ramping))
    # Other processes run wherever there is room, so `share` keeps that room for them.
    if any(usage for _, usage, _ in members.get(PoolPart(SHARE), ())):
        members[PoolPart(SHARE)].append((0.0, Usage(sample.unmanaged), False))
    return {part: _load(each) for part, each in members.items()}


def parts_of(
    state: NodeState, allocation: Allocation, pool: str
) -> list[tuple[PoolPart, int, float]]:
    """Return where a member of this pool counts: with how many millicores, and how much use."""
    due = allocation.millicores
    whole = sum(due.values())
    bound = [
        (PoolPart(pool, node), due[node], due[node] / whole if whole else 1 / len(due))
        for node in due
        if node in state.numa_free
    ]
    return bound or [(PoolPart(pool), allocation.request.millicores, 1.0)]


def _load(members: list[tuple[float, Usage | None, bool]]) -> PoolLoad:
    measured = [usage for _, usage, _ in members if usage]
    return PoolLoad(
        requested=sum(request for request, _, _ in members),
        usage=total(measured) if measured else None,
        unmeasured=sum(request for request, usage, _ in members if not usage),
        expected=sum(max(request - use.cpu, 0) for request, use, new in members if use and new),
    )
