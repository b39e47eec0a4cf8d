"""Where in sysfs a power plan goes, and in what order it must be written."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from corelot.allocate.power.plan import PowerPlan
from corelot.allocate.power.resolve_profile import PolicySettings
from corelot.formats.topology.sysfs.clocks import CLUSTER
from corelot.host.linux import pseudofs
from corelot.model.cpuset import CpuSet
from corelot.model.power import IdleStates
from corelot.model.topology import PERFORMANCE, Die, Scaling

CPUS = "/sys/devices/system/cpu"
GOVERNOR, EPP = "scaling_governor", "energy_performance_preference"
MIN, MAX = "scaling_min_freq", "scaling_max_freq"
UNCORE_MIN, UNCORE_MAX = "min_freq_khz", "max_freq_khz"
PSTATE, MIN_PERCENT = "intel_pstate", "min_perf_pct"
HARDWARE_LIMITS = {MAX: "cpuinfo_max_freq", MIN: "cpuinfo_min_freq"}
UNCORE = "intel_uncore_frequency"

Settings = dict[str, str]
"""By file, within one folder."""

_STATE, _CPU = re.compile(r"state[0-9]+"), re.compile(r"cpu[0-9]+")
_STEP_KHZ = 100_000  # The lowest percentage is rounded, and can come to a little over the minimum.


class DesiredSettings(NamedTuple):
    """What the files of one sysfs folder should hold."""

    subject: str
    """Whose it is, for messages."""
    files: tuple[str, ...]
    """All that must be stored before any is written."""
    settings: Settings
    active: bool = False


class IdleState(NamedTuple):
    """One cpuidle state of one CPU."""

    file: str
    name: str
    latency: int | None


class PowerFiles:
    """Folders are relative to `root`. Those of a CPU are looked up once."""

    def __init__(self, root: str = CPUS) -> None:
        self.root = os.path.realpath(root)
        self._policies: dict[int, str] = {}
        self._states: dict[int, list[IdleState]] = {}

    def desired(
        self, plan: PowerPlan, originals: Mapping[str, Settings]
    ) -> dict[str, DesiredSettings]:
        found: dict[str, DesiredSettings] = {}
        for part in plan.parts:
            for cpus, scaling, clock in part.clocks:
                desired = _clock_settings(f"the profile {part.profile}", scaling, clock)
                found |= {self.policy_of(cpu): desired for cpu in cpus}
        found |= self._without_global_floor(found, originals)
        for cpus, idle in plan.idle:
            found |= dict(self._idle_settings(cpus, idle))
        for die, low, high in plan.uncore:
            found |= {each: self._uncore_settings(each, low, high) for each in self.uncores_of(die)}
        return found

    def uncores_of(self, die: Die) -> list[str]:
        """A write to a package's folder would reach all its clusters, and lose their own values."""
        whole = f"{UNCORE}/package_{die.package:02}_die_{die.die:02}"
        names = os.listdir(f"{self.root}/{UNCORE}") if self.exists(UNCORE) else []
        clusters = [
            folder
            for folder in (f"{UNCORE}/{name}" for name in sorted(filter(CLUSTER.fullmatch, names)))
            if self.number(folder, "package_id") == die.package
            and (self.exists(whole) or self.number(folder, "domain_id") == die.die)
        ]
        return clusters or [whole]

    def policy_of(self, cpu: int) -> str:
        """CPUs that share a policy have links to one folder."""
        if cpu not in self._policies:
            real = os.path.realpath(f"{self.root}/cpu{cpu}/cpufreq")
            self._policies[cpu] = os.path.relpath(real, self.root)
        return self._policies[cpu]

    def idle_states(self, cpu: int) -> list[IdleState]:
        if cpu not in self._states:
            folder = idle_of(cpu)
            names = os.listdir(path) if os.path.isdir(path := f"{self.root}/{folder}") else []
            self._states[cpu] = [
                IdleState(
                    f"{state}/disable",
                    self.read(folder, f"{state}/name") or state,
                    self.number(folder, f"{state}/latency"),
                )
                for state in sorted(filter(_STATE.fullmatch, names), key=lambda s: (len(s), s))
                if self.exists(f"{folder}/{state}/disable")
            ]
        return self._states[cpu]

    def exists(self, path: str) -> bool:
        return os.path.exists(f"{self.root}/{path}")

    def read(self, folder: str, file: str) -> str | None:
        """Return None for what cannot be read, such as a policy whose CPUs are all offline."""
        return pseudofs.read_or_empty(f"{self.root}/{folder}/{file}").strip("\0\n") or None

    def number(self, folder: str, file: str) -> int | None:
        text = self.read(folder, file) or ""
        return int(text) if text.isdecimal() else None

    def write(self, folder: str, file: str, value: str) -> None:
        """Never create a file. sysfs ignores O_TRUNC, which a copy of it needs."""
        descriptor = os.open(
            f"{self.root}/{folder}/{file}", os.O_WRONLY | os.O_TRUNC | os.O_CLOEXEC
        )
        try:
            os.write(descriptor, f"{value}\n".encode())
        finally:
            os.close(descriptor)

    def in_safe_order(self, folder: str, target: Settings) -> list[str]:
        """The governor decides which preferences are allowed, and the limits must never cross."""
        order = [GOVERNOR, EPP]
        for low, high in ((MIN, MAX), (UNCORE_MIN, UNCORE_MAX)):
            rises = low in target and int(target[low]) > (self.number(folder, high) or 0)
            order += [high, low] if rises else [low, high]
        return [file for file in dict.fromkeys([*order, *target]) if file in target]

    def _uncore_settings(self, folder: str, low: int | None, high: int | None) -> DesiredSettings:
        """Clusters differ in their ranges, and refuse what is outside."""
        least, most = (self.number(folder, f"initial_{file}") for file in (UNCORE_MIN, UNCORE_MAX))
        limits = {
            file: str(min(max(khz, least or khz), most or khz))
            for file, khz in ((UNCORE_MIN, low), (UNCORE_MAX, high))
            if khz
        }
        return DesiredSettings("the uncore limits", tuple(limits), limits)

    def _without_global_floor(
        self, profiled: Mapping[str, DesiredSettings], originals: Mapping[str, Settings]
    ) -> dict[str, DesiredSettings]:
        """intel_pstate's floor overrides each policy's, and their files do not show that.

        So it is lifted, and the policies without a profile get it as their own.
        """
        written = originals.get(PSTATE, {}).get(MIN_PERCENT) or self.read(PSTATE, MIN_PERCENT)
        percent = int(written or 0) if profiled else 0

        def floor_of(policy: str) -> int:
            return (self.number(policy, HARDWARE_LIMITS[MAX]) or 0) * percent // 100

        if not percent or all(
            floor_of(policy) <= int(each.settings.get(MIN, 0)) + _STEP_KHZ
            for policy, each in profiled.items()
        ):
            return {}
        subject = "the floor that min_perf_pct had set"
        found = {PSTATE: DesiredSettings(subject, (MIN_PERCENT,), {MIN_PERCENT: "0"})}
        cpus = (int(name[3:]) for name in os.listdir(self.root) if _CPU.fullmatch(name))
        for policy in set(map(self.policy_of, cpus)) - profiled.keys():
            if floor := min(floor_of(policy), self.number(policy, MAX) or 0):
                found[policy] = DesiredSettings(subject, (MIN,), {MIN: str(floor)})
        return found

    def _idle_settings(
        self, cpus: CpuSet, idle: IdleStates
    ) -> Iterator[tuple[str, DesiredSettings]]:
        for cpu in cpus:
            states = self.idle_states(cpu)
            allowed = {each.file: idle.allows(each.name, each.latency) for each in states}
            if settings := {f: str(int(not on)) for f, on in allowed.items() if on is not None}:
                yield idle_of(cpu), DesiredSettings("the idle states", tuple(allowed), settings)


def idle_of(cpu: int) -> str:
    return f"cpu{cpu}/cpuidle"


def target_of(desired: DesiredSettings, original: Mapping[str, str]) -> Settings:
    """What a profile leaves out is as it was found, whichever profile came in between."""
    target = {file: desired.settings.get(file, value) for file, value in original.items()}
    if desired.active and EPP in target and EPP not in desired.settings:
        if target.get(GOVERNOR) == PERFORMANCE:
            target[EPP] = PERFORMANCE
        elif original.get(GOVERNOR) == PERFORMANCE:  # That governor hid the real preference.
            target[EPP] = "default"
    return target


def _clock_settings(subject: str, scaling: Scaling, clock: PolicySettings) -> DesiredSettings:
    stated = {GOVERNOR: clock.governor, EPP: clock.epp, MIN: clock.min, MAX: clock.max}
    files = tuple(file for file in stated if file != EPP or scaling.preferences)
    return DesiredSettings(
        subject, files, {f: str(v) for f, v in stated.items() if v}, scaling.active
    )
