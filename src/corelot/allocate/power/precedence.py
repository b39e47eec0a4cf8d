"""Who has a say over each CPU's profile, and who prevails where CPUs share a policy."""

from collections.abc import Iterator, Mapping
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import offered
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
    pool: str
    """`dedicated`, `share` for every shared pool, `reclaim`, `reserve`, or empty."""
    cpus: CpuSet
    resolved: ResolvedProfile | None
    rank: Rank

    @property
    def profile(self) -> str:
        return self.resolved.profile.name if self.resolved else ""


def requests_on(
    node_state: NodeState, pools: Mapping[str, CpuSet], rules: NodePowerConfig
) -> list[ProfileRequest]:
    """Return claims that cover each CPU once."""
    found: dict[tuple[str, str], ProfileRequest] = {}
    left = _reach(node_state.allocatable.topology)
    for claim in _in_order(node_state, pools, rules):
        if cpus := claim.cpus & left:
            earlier = found.get(key := (claim.pool, claim.profile))
            found[key] = replace(earlier or claim, cpus=cpus | (earlier.cpus if earlier else EMPTY))
            left -= cpus
    return list(found.values())


def _in_order(
    node_state: NodeState, pools: Mapping[str, CpuSet], rules: NodePowerConfig
) -> Iterator[ProfileRequest]:
    allocatable = node_state.allocatable
    for _, allocation in sorted(node_state.allocations.items()) if node_state.profiled else ():
        if allocation.request.power and allocation.cpus:
            found = offered(allocatable, allocation.request.power)
            yield ProfileRequest(
                DEDICATED, node_state.kept_for(allocation) & found.able, found, Rank.DEDICATED
            )
    for cpus, pinned in rules.pinned:
        yield ProfileRequest(DEDICATED, cpus, pinned, Rank.DEDICATED)
    if own := rules.pools.get(RESERVE):
        yield ProfileRequest(RESERVE, allocatable.reserved, own, Rank.RESERVED)
    for cpus, own in rules.reserved:
        yield ProfileRequest(RESERVE, cpus, own, Rank.RESERVED if own else Rank.UNCLAIMED)
    shared = CpuSet.union(cpus for pool, cpus in pools.items() if pool not in (RESERVE, RECLAIM))
    # A sibling that is in no pool still has a say in its core's clock.
    shared |= (allocatable.topology.with_siblings(shared) & node_state.unallocated) - pools[RECLAIM]
    if own := rules.pools.get(RECLAIM):
        alone = (pools[RECLAIM] & node_state.unallocated) - shared
        yield ProfileRequest(RECLAIM, alone, own, Rank.RECLAIMED)
    if rules.everywhere:
        yield ProfileRequest(SHARE, allocatable.topology.cpus, rules.everywhere, Rank.SHARED)
    dedicated = (allocatable.eligible - node_state.unallocated) | node_state.held_isolated
    yield ProfileRequest(DEDICATED, dedicated, None, Rank.PLAIN_DEDICATED)
    yield ProfileRequest(SHARE, shared, rules.pools.get(SHARE), Rank.SHARED)
    yield ProfileRequest(RECLAIM, pools[RECLAIM], None, Rank.UNCLAIMED)
    yield ProfileRequest(RESERVE, allocatable.reserved, None, Rank.UNCLAIMED)
    yield ProfileRequest("", _reach(allocatable.topology), None, Rank.UNCLAIMED)


def _reach(topology: Topology) -> CpuSet:
    """A policy can have CPUs outside our cpuset, and what is set holds for those too."""
    policies = (each for each in topology.controls.shared_policies if each & topology.cpus)
    return topology.cpus | CpuSet.union(policies)


def resolve_policies(
    claims: list[ProfileRequest], topology: Topology
) -> list[tuple[ProfileRequest, CpuSet]]:
    """Return each claim with the CPUs whose clock it sets: a policy goes whole to its strongest."""
    won = [claim.cpus for claim in claims]
    for policy in topology.controls.shared_policies:
        rivals = [n for n, claim in enumerate(claims) if claim.cpus & policy]
        if rivals:
            winner = min(rivals, key=lambda n: _strength(claims[n], policy))
            for n in rivals:
                won[n] = won[n] | policy if n == winner else won[n] - policy
    return list(zip(claims, won, strict=True))


def _strength(claim: ProfileRequest, policy: CpuSet) -> tuple[int, int, int, str]:
    """The lowest wins: by rank, and then the faster."""
    clocks = claim.resolved.clocks if claim.resolved else ()
    clock = next((clock for scaling, clock in clocks if scaling.cpus & policy), None)
    high, low = (clock.max or 0, clock.min or 0) if clock else (0, 0)
    return claim.rank, -high, -low, claim.profile
