"""The power plan: a function of one node, its allocation and the objects that select it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from msgspec import Struct

from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import offered
from corelot.allocate.power.node_config import PowerError, power_config_of
from corelot.allocate.power.precedence import ProfileRequest, requests_on, resolve_policies
from corelot.allocate.power.resolve_profile import PolicySettings
from corelot.allocate.power.uncore import DieLimits
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import CStates, IdleStates
from corelot.model.topology import POWERSAVE, Scaling, Topology
from corelot.model.workload import DEDICATED, SHARE


class ProfiledCpus(Struct, frozen=True):
    """The CPUs of one pool that get one profile, or none."""

    pool: str
    profile: str
    cpus: CpuSet
    clocks: tuple[tuple[CpuSet, Scaling, PolicySettings], ...] = ()


class PowerPlan(Struct, frozen=True):
    """What it does not mention stays, or goes back to, how it was found."""

    parts: tuple[ProfiledCpus, ...] = ()
    idle: tuple[tuple[CpuSet, IdleStates], ...] = ()
    uncore: DieLimits = ()
    warnings: tuple[str, ...] = ()
    faults: tuple[PowerError, ...] = ()
    """Impossible settings, which it leaves out. Input that has any is refused."""


NO_PLAN = PowerPlan()


def plan_power(node_state: NodeState, pools: Mapping[str, CpuSet]) -> PowerPlan:
    if not node_state.profiled and not node_state.allocatable.node_config.sets_power:
        return NO_PLAN
    return plan_in_full(node_state, pools)


def plan_in_full(node_state: NodeState, pools: Mapping[str, CpuSet]) -> PowerPlan:
    """Like `plan_power`, but list the pools even if none has a profile."""
    topology, rules = node_state.allocatable.topology, power_config_of(node_state.allocatable)
    claims = requests_on(node_state, pools, rules)
    settled = resolve_policies(claims, topology)
    parts = tuple(_part(claim, cpus) for claim, cpus in settled if cpus)
    idle = tuple(_idle(claims, rules.cstates, topology))
    going_without = list(_going_without(node_state))
    warnings = [
        *rules.warnings,
        *(str(fault) for fault, is_fault in going_without if not is_fault),
        *_overruled(settled),
        *_mixed_cores(parts, topology),
        *_held_at_minimum(parts),
    ]
    if idle and topology.controls.idle_states == ():
        warnings.append("the machine has no idle states to allow or forbid")
    faults = (*rules.faults, *(fault for fault, is_fault in going_without if is_fault))
    return PowerPlan(parts, idle, rules.uncore, tuple(dict.fromkeys(warnings)), faults)


def _part(claim: ProfileRequest, cpus: CpuSet) -> ProfiledCpus:
    clocks = claim.resolved.clocks if claim.resolved else ()
    own = tuple((kind.cpus & cpus, kind, clock) for kind, clock in clocks if kind.cpus & cpus)
    return ProfiledCpus(claim.pool, claim.profile, cpus, own)


def _idle(
    claims: Sequence[ProfileRequest], cstates: CStates | None, topology: Topology
) -> Iterator[tuple[CpuSet, IdleStates]]:
    """A CPU's own entry replaces its pool's, and that replaces its profile's."""
    cstates, single = cstates or CStates(name=""), EMPTY
    for cpu, idle in cstates.by_cpu:
        if idle and cpu in topology.cpus:
            single |= CpuSet.of([cpu])
            yield CpuSet.of([cpu]), idle
    for claim in claims:
        if claim.resolved and (cpus := claim.cpus - single):
            by_pool = {
                SHARE: cstates.shared,
                DEDICATED: dict(cstates.by_profile).get(claim.profile),
            }
            if idle := by_pool.get(claim.pool) or claim.resolved.profile.idle:
                yield cpus, idle


def _going_without(node_state: NodeState) -> Iterator[tuple[PowerError, bool]]:
    """Yield the instances that lack their profile, and whether that profile is to blame."""
    for name, allocation in sorted(node_state.allocations.items()) if node_state.profiled else ():
        if profile := allocation.request.power:
            found = offered(node_state.allocatable, profile)
            if not allocation.cpus <= found.able:
                fault = PowerError(name, f"it runs without the profile {profile}: {found.obstacle}")
                yield fault, found.impossible and not found.profile.optional


def _overruled(settled: Sequence[tuple[ProfileRequest, CpuSet]]) -> Iterator[str]:
    def words(claim: ProfileRequest) -> str:
        return f"the profile {claim.profile}" if claim.profile else "no profile"

    for winner, won in settled:
        for loser, _ in settled:
            if winner.profile != loser.profile and (cpus := loser.cpus & won):
                yield (
                    f"CPU {cpus} should have {words(loser)}, but shares a cpufreq policy with "
                    f"{winner.pool} CPUs and gets {words(winner)}"
                )


def _mixed_cores(parts: Sequence[ProfiledCpus], topology: Topology) -> Iterator[str]:
    for one, other in combinations([part for part in parts if part.clocks], 2):
        cores = topology.with_siblings(one.cpus) & topology.with_siblings(other.cpus)
        if cores and one.profile != other.profile:
            advice = "; `whole_cores: true` avoids that" * (DEDICATED in (one.pool, other.pool))
            yield (
                f"the profiles {one.profile} and {other.profile} meet on the cores of CPU {cores}, "
                f"where the faster sets the clock{advice}"
            )


def _held_at_minimum(parts: Sequence[ProfiledCpus]) -> Iterator[str]:
    for part in parts:
        for _, scaling, clock in part.clocks:
            generic = scaling.governors is not None and not scaling.active
            if generic and clock.governor == POWERSAVE and clock.min != clock.max:
                yield (
                    f"the profile {part.profile} stays at its min: with {scaling.driver}, "
                    "the governor powersave does not follow the load"
                )
