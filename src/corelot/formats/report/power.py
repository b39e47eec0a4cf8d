"""A power plan as JSON: in short for `plan` and `status`, and in full for `corelot power`."""

from collections.abc import Iterable, Mapping
from typing import Any

from corelot.allocate.power.plan import PowerPlan, ProfiledCpus
from corelot.allocate.power.resolve_profile import PolicySettings
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import IdleStates
from corelot.model.topology import mhz

Json = dict[str, Any]
Limits = tuple[int | None, int | None]


def power_entry(plan: PowerPlan) -> Json:
    """Return what a node's entry says of power."""
    by_profile: dict[str, list[ProfiledCpus]] = {}
    for part in plan.parts:
        if part.profile:
            by_profile.setdefault(part.profile, []).append(part)
    entry: Json = {"power": {name: _profile(parts) for name, parts in sorted(by_profile.items())}}
    if warnings := warnings_of(plan):
        entry["power_warnings"] = warnings
    return entry


def warnings_of(plan: PowerPlan) -> list[str]:
    return [*map(str, plan.faults), *plan.warnings]


def wanted_pools(plan: PowerPlan) -> list[Json]:
    """Return an entry for each set of CPUs in which pool, profile and settings are the same."""
    entries = []
    for part in plan.parts:
        clocks: dict[PolicySettings | None, CpuSet] = {}
        for cpus, _, clock in part.clocks:
            clocks[clock] = clocks.get(clock, EMPTY) | cpus
        clocks[None] = part.cpus - CpuSet.union(clocks.values())
        idles = [
            *plan.idle,
            (part.cpus - CpuSet.union(cpus for cpus, _ in plan.idle), IdleStates()),
        ]
        entries += [
            {
                "pool": part.pool or None,
                "profile": part.profile or None,
                "cpus": str(clocked & idling),
                "wanted": _clock(clock) | _idle(idle),
            }
            for clock, clocked in clocks.items()
            for idling, idle in idles
            if clocked & idling
        ]
    return entries


def wanted_uncore(plan: PowerPlan) -> list[Json]:
    return [
        {"package": die.package, "die": die.die, "wanted": in_mhz((low, high))}
        for die, low, high in plan.uncore
    ]


def overall(clocks: Iterable[PolicySettings]) -> Limits:
    limits = [(clock.min, clock.max) for clock in clocks]
    lows, highs = ([each[end] for each in limits] for end in (0, 1))
    return min(filter(None, lows), default=None), max(filter(None, highs), default=None)


def in_mhz(limits: Limits) -> Json:
    low, high = limits
    return {"min_mhz": low and mhz(low), "max_mhz": high and mhz(high)}


def _profile(parts: list[ProfiledCpus]) -> Json:
    clocks = [(cpus, clock) for part in parts for cpus, _, clock in part.clocks]
    entry = {
        "cpus": str(CpuSet.union(part.cpus for part in parts)),
        **in_mhz(overall(clock for _, clock in clocks)),
    }
    ranges: dict[Limits, CpuSet] = {}
    for cpus, clock in clocks:
        ranges[clock.min, clock.max] = ranges.get((clock.min, clock.max), EMPTY) | cpus
    if len(ranges) > 1:
        ordered = sorted(ranges.items(), key=lambda pair: pair[1].first)
        entry["ranges"] = [{"cpus": str(cpus), **in_mhz(limits)} for limits, cpus in ordered]
    return entry


def _clock(clock: PolicySettings | None) -> Json:
    if clock is None:
        return {}
    return _stated({**in_mhz((clock.min, clock.max)), "governor": clock.governor, "epp": clock.epp})


def _idle(idle: IdleStates) -> Json:
    latency = {} if idle.max_latency is None else {"max_idle_latency_us": idle.max_latency}
    return latency | _stated({"idle_states": dict(idle.states)})


def _stated(settings: Mapping[str, Any]) -> Json:
    return {key: value for key, value in settings.items() if value}
