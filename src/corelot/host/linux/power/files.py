"""Where in sysfs a power plan goes, and in what order it must be written."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from corelot.allocate.power.plan import PowerPlan
from corelot.allocate.power.resolve_profile import PolicySettings
from corelot.host.linux import pseudofs
from corelot.model.cpuset import CpuSet
from corelot.model.power import IdleStates
from corelot.model.topology import PERFORMANCE, Die, Scaling

CPUS = "/sys/devices/system/cpu"
GOVERNOR, EPP = "scaling_governor", "energy_performance_preference"
MIN, MAX = "scaling_min_freq", "scaling_max_freq"
UNCORE_MIN, UNCORE_MAX = "min_freq_khz", "max_freq_khz"

Settings = dict[str, str]
"""By file, within one folder."""

_STATE = re.compile(r"state[0-9]+")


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

    def desired(self, plan: PowerPlan) -> dict[str, DesiredSettings]:
        found: dict[str, DesiredSettings] = {}
        for part in plan.parts:
            for cpus, scaling, clock in part.clocks:
                desired = _clock_settings(f"the profile {part.profile}", scaling, clock)
                found |= {self.policy_of(cpu): desired for cpu in cpus}
        for cpus, idle in plan.idle:
            found |= dict(self._idle_settings(cpus, idle))
        for die, low, high in plan.uncore:
            limits = {UNCORE_MIN: str(low), UNCORE_MAX: str(high)}
            found[uncore_of(die)] = DesiredSettings("the uncore limits", tuple(limits), limits)
        return found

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


def uncore_of(die: Die) -> str:
    return f"intel_uncore_frequency/package_{die.package:02}_die_{die.die:02}"


def target_of(desired: DesiredSettings, original: Mapping[str, str]) -> Settings:
    """What a profile leaves out is as it was found, whichever profile came in between."""
    target = {**original, **desired.settings}
    if desired.active and EPP in target and EPP not in desired.settings:
        if target[GOVERNOR] == PERFORMANCE:
            target[EPP] = PERFORMANCE
        elif original[GOVERNOR] == PERFORMANCE:  # That governor hid the real preference.
            target[EPP] = "default"
    return target


def _clock_settings(subject: str, scaling: Scaling, clock: PolicySettings) -> DesiredSettings:
    stated = {GOVERNOR: clock.governor, EPP: clock.epp, MIN: clock.min, MAX: clock.max}
    files = tuple(file for file in stated if file != EPP or scaling.preferences)
    return DesiredSettings(
        subject, files, {f: str(v) for f, v in stated.items() if v}, scaling.active
    )
