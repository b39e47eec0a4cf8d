"""Who has a say over each CPU's profile, and who prevails where CPUs share a policy."""

from collections.abc import Iterator, Mapping
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import offered, profile_parts
from corelot.allocate.power.node_config import NodePowerConfig
from corelot.allocate.power.resolve_profile import ResolvedProfile
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Topology
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, SHARE


class Rank(IntEnum):
    """Work with no profile has a rank too: lesser work must not slow it down."""

    DEDICATED = 0
    PLAIN_DEDICATED = 1
    SHARED = 2
    RESERVED = 3
    RECLAIMED = 4
    UNCLAIMED = 5


class ProfileRequest(Struct, frozen=True):
    """Some CPUs, and the profile that their pool wants for them."""

    pool: str
    """`dedicated`, `share` for every shared pool, `reclaim`, `reserve`, or empty."""
    cpus: CpuSet
    resolved: ResolvedProfile | None
    rank: Rank

    @property
    def profile(self) -> str:
        return self.resolved.profile.name if self.resolved else ""


def requests_on(
    state: NodeState, pools: Mapping[str, CpuSet], config: NodePowerConfig
) -> list[ProfileRequest]:
    """Return requests that cover each CPU once."""
    found: dict[tuple[str, str], ProfileRequest] = {}
    left = _reach(state.topology)
    for request in _in_order(state, pools, config):
        if cpus := request.cpus & left:
            earlier = found.get(key := (request.pool, request.profile))
            found[key] = replace(
                earlier or request, cpus=cpus | (earlier.cpus if earlier else EMPTY)
            )
            left -= cpus
    return list(found.values())


def _in_order(
    state: NodeState, pools: Mapping[str, CpuSet], config: NodePowerConfig
) -> Iterator[ProfileRequest]:
    allocatable = state.allocatable
    for name, allocation in sorted(state.allocations.items()) if config.dedicated else ():
        if allocation.cpus and (found := config.scheduled_for(name)):
            cpus = state.kept_for(allocation) & found.able
            yield ProfileRequest(DEDICATED, cpus, found, Rank.DEDICATED)
    for _, allocation in sorted(state.allocations.items()) if state.profiled else ():
        for profile, cpus in profile_parts(state, allocation) if allocation.cpus else ():
            found = offered(allocatable, profile)
            yield ProfileRequest(DEDICATED, cpus & found.able, found, Rank.DEDICATED)
    for cpus, pinned in config.pinned:
        yield ProfileRequest(DEDICATED, cpus, pinned, Rank.DEDICATED)
    if own := config.pools.get(RESERVE):
        yield ProfileRequest(RESERVE, allocatable.reserved, own, Rank.RESERVED)
    for cpus, own in config.reserved:
        yield ProfileRequest(RESERVE, cpus, own, Rank.RESERVED if own else Rank.UNCLAIMED)
    shared = CpuSet.union(cpus for pool, cpus in pools.items() if pool not in (RESERVE, RECLAIM))
    # A sibling that is in no pool still has a say in its core's clock.
    shared |= (allocatable.topology.with_siblings(shared) & state.unallocated) - pools[RECLAIM]
    if own := config.pools.get(RECLAIM):
        alone = (pools[RECLAIM] & state.unallocated) - shared
        yield ProfileRequest(RECLAIM, alone, own, Rank.RECLAIMED)
    if config.everywhere:
        yield ProfileRequest(SHARE, allocatable.topology.cpus, config.everywhere, Rank.SHARED)
    dedicated = (allocatable.eligible - state.unallocated) | state.held_isolated
    yield ProfileRequest(DEDICATED, dedicated, None, Rank.PLAIN_DEDICATED)
    yield ProfileRequest(SHARE, shared, config.pools.get(SHARE), Rank.SHARED)
    yield ProfileRequest(RECLAIM, pools[RECLAIM], None, Rank.UNCLAIMED)
    yield ProfileRequest(RESERVE, allocatable.reserved, None, Rank.UNCLAIMED)
    yield ProfileRequest("", _reach(allocatable.topology), None, Rank.UNCLAIMED)


def _reach(topology: Topology) -> CpuSet:
    """A policy can have CPUs outside our cpuset, and what is set holds for those too."""
    policies = (each for each in topology.controls.shared_policies if each & topology.cpus)
    return topology.cpus | CpuSet.union(policies)


def resolve_policies(
    requests: list[ProfileRequest], topology: Topology
) -> list[tuple[ProfileRequest, CpuSet]]:
    """Return each request with the CPUs whose clock it sets. The strongest gets all of a policy."""
    won = [request.cpus for request in requests]
    for policy in topology.controls.shared_policies:
        competing = [n for n, request in enumerate(requests) if request.cpus & policy]
        if competing:
            winner = min(competing, key=lambda n: _strength(requests[n], policy))
            for n in competing:
                won[n] = won[n] | policy if n == winner else won[n] - policy
    return list(zip(requests, won, strict=True))


def _strength(request: ProfileRequest, policy: CpuSet) -> tuple[int, int, int, str]:
    """The lowest wins: by rank, and then the faster."""
    clocks = request.resolved.clocks if request.resolved else ()
    clock = next((clock for scaling, clock in clocks if scaling.cpus & policy), None)
    high, low = (clock.max or 0, clock.min or 0) if clock else (0, 0)
    return request.rank, -high, -low, request.profile
