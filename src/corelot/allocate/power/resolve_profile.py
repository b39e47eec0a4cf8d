"""What a profile comes to on one machine, and on which of its CPUs it can be had."""

from functools import lru_cache

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import PowerProfile, Speed
from corelot.model.topology import (
    KHZ_PER_MHZ,
    PERFORMANCE,
    POWERSAVE,
    Clocks,
    Scaling,
    Topology,
    format_range,
    mhz,
)

NO_CPUFREQ = "the machine has no cpufreq, so its clock speeds cannot be set"
READ_ONLY = "the agent may not write the machine's power settings; run it as root"

_LOADABLE_GOVERNORS = (POWERSAVE, "ondemand", "conservative", "userspace")


class PolicySettings(Struct, frozen=True):
    """What a policy is set to. A limit is None where the hardware's range is not known."""

    min: int | None
    max: int | None
    governor: str = ""
    epp: str = ""


class ResolvedProfile(Struct, frozen=True):
    """A profile in one machine's terms, with the CPUs that are `able` to have it."""

    profile: PowerProfile
    able: CpuSet
    clocks: tuple[tuple[Scaling, PolicySettings], ...] = ()
    obstacle: str = ""
    """Why the other CPUs cannot have it."""

    @property
    def impossible(self) -> bool:
        """Whether the fault is the profile's, and not that the machine has nothing to set."""
        return self.obstacle not in ("", NO_CPUFREQ, READ_ONLY)


def resolve(profile: PowerProfile, topology: Topology) -> ResolvedProfile:
    return _resolve(profile, topology.controls, topology.cpus)


@lru_cache(maxsize=4096)  # A cluster has many machines, and few models.
def _resolve(profile: PowerProfile, controls: Clocks, cpus: CpuSet) -> ResolvedProfile:
    if profile.sets_clock and not controls.scalings:
        return ResolvedProfile(profile, EMPTY, obstacle=NO_CPUFREQ)
    if not controls.writable:
        return ResolvedProfile(profile, EMPTY, obstacle=READ_ONLY)
    obstacle = unknown_idle_state(controls, [name for name, _ in profile.idle.states])
    if obstacle := obstacle or out_of_range(profile.min, profile.max, controls.khz):
        return ResolvedProfile(profile, EMPTY, obstacle=obstacle)
    if not profile.sets_clock:
        return ResolvedProfile(profile, cpus)
    answers = [(scaling, _clock(profile, scaling)) for scaling in controls.scalings]
    clocks = tuple(
        (scaling, clock) for scaling, clock in answers if isinstance(clock, PolicySettings)
    )
    able = CpuSet.union(scaling.cpus for scaling, _ in clocks) & cpus
    obstacles = [answer for _, answer in answers if isinstance(answer, str)]
    obstacles += [NO_CPUFREQ] * (able != cpus)
    return ResolvedProfile(profile, able, clocks, obstacles[0] if obstacles else "")


def out_of_range(low: Speed | None, high: Speed | None, hardware: tuple[int, int] | None) -> str:
    for key, speed in (("min", low), ("max", high)):
        # In MHz, since that is what people are shown and then type.
        if (
            speed
            and hardware
            and not mhz(hardware[0]) <= mhz(speed.on(hardware)) <= mhz(hardware[1])
        ):
            return f"its {key} of {speed} is outside the hardware's {format_range(*hardware)}"
    return ""


def unknown_idle_state(controls: Clocks, names: list[str]) -> str:
    known = [name for name, _ in controls.idle_states or ()]
    absent = [name for name in names if known and name not in known]
    return f"the machine has no idle state {absent[0]}, only {', '.join(known)}" if absent else ""


def _clock(profile: PowerProfile, scaling: Scaling) -> PolicySettings | str:
    # As in Intel's Power Manager, hardware without a preference just goes without.
    epp = "" if scaling.preferences == () else profile.epp
    governor = profile.governor
    if not governor and scaling.active and epp not in ("", PERFORMANCE):
        governor = POWERSAVE  # The only other one would refuse the preference.
    if governor and scaling.governors is not None and governor not in scaling.governors:
        loadable = governor in _LOADABLE_GOVERNORS and not scaling.active
        advice = f"; `modprobe cpufreq_{governor}` may add it" * loadable
        listed = ", ".join(scaling.governors)
        return f"the machine has no governor {governor}, only {listed}{advice}"
    if epp and scaling.preferences and not _takes(scaling, epp):
        return f"the machine has no preference {epp}, only {', '.join(scaling.preferences)}"
    if scaling.khz is None:
        low, high = (each.khz or None if each else None for each in (profile.min, profile.max))
        return PolicySettings(low, high, governor, epp)
    limits = _limits(profile, scaling.cpus, scaling.khz)
    if isinstance(limits, str):
        return limits
    low, high = limits
    if scaling.steps:  # Between two steps, the kernel could round the speed up past the cap.
        high = max((step for step in scaling.steps if step <= high), default=scaling.steps[0])
    return PolicySettings(
        min(low if profile.min else max(low, scaling.floor), high), high, governor, epp
    )


def _takes(scaling: Scaling, epp: str) -> bool:
    return epp in (scaling.preferences or ()) or (epp.isdigit() and "intel" in scaling.driver)


def _limits(profile: PowerProfile, cpus: CpuSet, own: tuple[int, int]) -> tuple[int, int] | str:
    """On a hybrid chip, each kind of core gets the part of the range that it has."""
    high = profile.max.on(own) if profile.max else own[1]
    low = profile.min.on(own) if profile.min else high - profile.span if profile.span else own[0]
    if low > own[1] or high + KHZ_PER_MHZ <= own[0]:
        key, speed = ("min", profile.min) if low > own[1] else ("max", profile.max)
        return f"its {key} of {speed} is outside the {format_range(*own)} of CPU {cpus}"
    low, high = max(low, own[0]), max(min(high, own[1]), own[0])
    if low > high:
        return f"on CPU {cpus} its min comes to {mhz(low)} MHz, above its max of {mhz(high)} MHz"
    return low, high
