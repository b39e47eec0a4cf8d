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
from corelot.model.power import CStates, IdleStates, Period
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


def plan_power(
    state: NodeState, pools: Mapping[str, CpuSet], period: Period | None = None
) -> PowerPlan:
    """`period` is the one of its schedule that is in force."""
    if not state.profiled and not state.allocatable.node_config.sets_power:
        return NO_PLAN
    return plan_in_full(state, pools, period)


def plan_in_full(
    state: NodeState, pools: Mapping[str, CpuSet], period: Period | None = None
) -> PowerPlan:
    """Like `plan_power`, but list the pools even if none has a profile."""
    topology, config = state.topology, power_config_of(state.allocatable, period)
    requests = requests_on(state, pools, config)
    resolved = resolve_policies(requests, topology)
    parts = tuple(_part(request, cpus) for request, cpus in resolved if cpus)
    idle = tuple(_idle(requests, config.cstates, topology))
    going_without = list(_going_without(state))
    warnings = [
        *config.warnings,
        *(str(fault) for fault, is_fault in going_without if not is_fault),
        *_overruled(resolved),
        *_scheduled_in_vain(state),
        *_mixed_cores(parts, topology),
        *_held_at_minimum(parts),
    ]
    if idle and topology.controls.idle_states == ():
        warnings.append("the machine has no idle states to allow or forbid")
    faults = (*config.faults, *(fault for fault, is_fault in going_without if is_fault))
    return PowerPlan(parts, idle, config.uncore, tuple(dict.fromkeys(warnings)), faults)


def _part(request: ProfileRequest, cpus: CpuSet) -> ProfiledCpus:
    clocks = request.resolved.clocks if request.resolved else ()
    own = tuple((kind.cpus & cpus, kind, clock) for kind, clock in clocks if kind.cpus & cpus)
    return ProfiledCpus(request.pool, request.profile, cpus, own)


def _idle(
    requests: Sequence[ProfileRequest], cstates: CStates | None, topology: Topology
) -> Iterator[tuple[CpuSet, IdleStates]]:
    """A CPU's own entry replaces its pool's, and that replaces its profile's."""
    cstates, single = cstates or CStates(name=""), EMPTY
    for cpu, idle in cstates.by_cpu:
        if idle and cpu in topology.cpus:
            single |= CpuSet.of([cpu])
            yield CpuSet.of([cpu]), idle
    for request in requests:
        if request.resolved and (cpus := request.cpus - single):
            by_pool = {
                SHARE: cstates.shared,
                DEDICATED: dict(cstates.by_profile).get(request.profile),
            }
            if idle := by_pool.get(request.pool) or request.resolved.profile.idle:
                yield cpus, idle


def _going_without(state: NodeState) -> Iterator[tuple[PowerError, bool]]:
    """Yield the instances that lack their profile, and whether that profile is to blame."""
    for name, allocation in sorted(state.allocations.items()) if state.profiled else ():
        if profile := allocation.request.power:
            found = offered(state.allocatable, profile)
            if not allocation.cpus <= found.able:
                fault = PowerError(name, f"it runs without the profile {profile}: {found.obstacle}")
                yield fault, found.impossible and not found.profile.optional


def _scheduled_in_vain(state: NodeState) -> Iterator[str]:
    if not (schedule := state.allocatable.node_config.power.schedule):
        return
    dedicated = [name for name, each in state.allocations.items() if each.cpus]
    known = {*dedicated, *(name.rpartition(".")[0] for name in dedicated)}
    for name in sorted({name for each in schedule.periods for name, _ in each.workloads} - known):
        yield f"the schedule names {name}, which has no dedicated CPUs here"


def _overruled(resolved: Sequence[tuple[ProfileRequest, CpuSet]]) -> Iterator[str]:
    def words(request: ProfileRequest) -> str:
        return f"the profile {request.profile}" if request.profile else "no profile"

    for winner, won in resolved:
        for loser, _ in resolved:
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
        elif one.profile != other.profile and (domain := _clock_domain(one, other, topology)):
            yield (
                f"the profiles {one.profile} and {other.profile} meet on CPU {domain}, "
                "which share a clock, so the faster sets it"
            )


def _clock_domain(one: ProfiledCpus, other: ProfiledCpus, topology: Topology) -> CpuSet:
    domains = topology.controls.shared_clocks
    return CpuSet.union(each for each in domains if each & one.cpus and each & other.cpus)


def _held_at_minimum(parts: Sequence[ProfiledCpus]) -> Iterator[str]:
    for part in parts:
        for _, scaling, clock in part.clocks:
            generic = scaling.governors is not None and not scaling.active
            if generic and clock.governor == POWERSAVE and clock.min != clock.max:
                yield (
                    f"the profile {part.profile} stays at its min: with {scaling.driver}, "
                    "the governor powersave does not follow the load"
                )
