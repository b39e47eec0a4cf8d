"""The power plan: a function of one node, its allocation and the objects that select it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from msgspec import Struct

from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import offered
from corelot.allocate.power.node_config import Fault, rules_of
from corelot.allocate.power.precedence import Claim, claims_on, settle_policies
from corelot.allocate.power.resolve_profile import Clock
from corelot.allocate.power.uncore import DieLimits
from corelot.model.clocks import POWERSAVE, Scaling
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import Idle
from corelot.model.power_objects import CStates
from corelot.model.topology import Topology
from corelot.model.workload import DEDICATED, SHARE


class Part(Struct, frozen=True):
    """The CPUs of one pool that get one profile, or none."""

    pool: str
    profile: str
    cpus: CpuSet
    clocks: tuple[tuple[CpuSet, Scaling, Clock], ...] = ()


class PowerPlan(Struct, frozen=True):
    """What it does not mention stays, or goes back to, how it was found."""

    parts: tuple[Part, ...] = ()
    idle: tuple[tuple[CpuSet, Idle], ...] = ()
    uncore: DieLimits = ()
    warnings: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    """Impossible settings, which it leaves out. Input that has any is refused."""


NO_PLAN = PowerPlan()


def plan_power(ledger: Ledger, pools: Mapping[str, CpuSet]) -> PowerPlan:
    if not ledger.profiled and not ledger.capacity.offer.sets_power:
        return NO_PLAN
    return plan_in_full(ledger, pools)


def plan_in_full(ledger: Ledger, pools: Mapping[str, CpuSet]) -> PowerPlan:
    """Like `plan_power`, but list the pools even if none has a profile."""
    topology, rules = ledger.capacity.topology, rules_of(ledger.capacity)
    claims = claims_on(ledger, pools, rules)
    settled = settle_policies(claims, topology)
    parts = tuple(_part(claim, cpus) for claim, cpus in settled if cpus)
    idle = tuple(_idle(claims, rules.cstates, topology))
    going_without = list(_going_without(ledger))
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


def _part(claim: Claim, cpus: CpuSet) -> Part:
    clocks = claim.resolved.clocks if claim.resolved else ()
    own = tuple((kind.cpus & cpus, kind, clock) for kind, clock in clocks if kind.cpus & cpus)
    return Part(claim.pool, claim.profile, cpus, own)


def _idle(
    claims: Sequence[Claim], cstates: CStates | None, topology: Topology
) -> Iterator[tuple[CpuSet, Idle]]:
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


def _going_without(ledger: Ledger) -> Iterator[tuple[Fault, bool]]:
    """Yield the instances that lack their profile, and whether that profile is to blame."""
    for name, grant in sorted(ledger.grants.items()) if ledger.profiled else ():
        if profile := grant.request.power:
            found = offered(ledger.capacity, profile)
            if not grant.cpus <= found.able:
                fault = Fault(name, f"it runs without the profile {profile}: {found.obstacle}")
                yield fault, found.impossible and not found.profile.optional


def _overruled(settled: Sequence[tuple[Claim, CpuSet]]) -> Iterator[str]:
    def words(claim: Claim) -> str:
        return f"the profile {claim.profile}" if claim.profile else "no profile"

    for winner, won in settled:
        for loser, _ in settled:
            if winner.profile != loser.profile and (cpus := loser.cpus & won):
                yield (
                    f"CPU {cpus} should have {words(loser)}, but shares a cpufreq policy with "
                    f"{winner.pool} CPUs and gets {words(winner)}"
                )


def _mixed_cores(parts: Sequence[Part], topology: Topology) -> Iterator[str]:
    for one, other in combinations([part for part in parts if part.clocks], 2):
        cores = topology.with_siblings(one.cpus) & topology.with_siblings(other.cpus)
        if cores and one.profile != other.profile:
            advice = "; `whole_cores: true` avoids that" * (DEDICATED in (one.pool, other.pool))
            yield (
                f"the profiles {one.profile} and {other.profile} meet on the cores of CPU {cores}, "
                f"where the faster sets the clock{advice}"
            )


def _held_at_minimum(parts: Sequence[Part]) -> Iterator[str]:
    for part in parts:
        for _, scaling, clock in part.clocks:
            generic = scaling.governors is not None and not scaling.active
            if generic and clock.governor == POWERSAVE and clock.min != clock.max:
                yield (
                    f"the profile {part.profile} stays at its min: with {scaling.driver}, "
                    "the governor powersave does not follow the load"
                )
