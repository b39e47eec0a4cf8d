"""What a node's own key and its objects ask of it, whatever runs there.

What is impossible is left out whole and named as a fault, so one bad object stops no other.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.power.periods import config_during
from corelot.allocate.power.resolve_profile import (
    READ_ONLY,
    ResolvedProfile,
    resolve,
    unknown_idle_state,
)
from corelot.allocate.power.uncore import DieLimits, resolve_uncore
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import suggest
from corelot.model.node import NodeConfig
from corelot.model.power import CStates, Period, PowerWorkload, title
from corelot.model.workload import RESERVE

OWN_KEY = "power"

_OWN_SCHEDULE = f"{OWN_KEY}.schedule"
_WAITS = "it waits for the profile {}, which is not defined"


class PowerError(NamedTuple):
    """A power setting that the machine cannot have."""

    subject: str
    """An object's title, or a key such as `power.share`."""
    cause: str
    profile: str = ""
    """The one that it binds, if that is what cannot be had."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}"


@dataclass
class NodePowerConfig:
    """The power settings that apply to one node."""

    pools: dict[str, ResolvedProfile] = field(default_factory=dict)
    """From the node's own key."""
    everywhere: ResolvedProfile | None = None
    """From its shared PowerWorkload: for all CPUs that nothing else claims."""
    reserved: list[tuple[CpuSet, ResolvedProfile | None]] = field(default_factory=list)
    """The CPUs which that one leaves out."""
    pinned: list[tuple[CpuSet, ResolvedProfile]] = field(default_factory=list)
    dedicated: dict[str, ResolvedProfile] = field(default_factory=dict)
    """From its schedule, by workload or instance."""
    cstates: CStates | None = None
    uncore: DieLimits = ()
    faults: list[PowerError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def scheduled_for(self, instance: str) -> ResolvedProfile | None:
        workload, _, index = instance.rpartition(".")
        return self.dedicated.get(instance) or self.dedicated.get(workload * index.isdigit())


@lru_cache(maxsize=1024)
def power_config_of(allocatable: Allocatable, period: Period | None = None) -> NodePowerConfig:
    """Whichever the `period`, it has the faults of all, so that none waits for the night."""
    config, node_config = _read(allocatable, period), allocatable.node_config
    if not node_config.schedule:
        return config
    sources = [_OWN_SCHEDULE] * bool(node_config.power.schedule)
    sources += map(title, node_config.power_objects.times_of_day)
    usual = _read(allocatable, None)
    config.faults, config.warnings = list(usual.faults), list(usual.warnings)
    for other in sources[1:]:
        config.warnings.append(f"conflict: {sources[0]} and {other}; only {sources[0]} counts")
    for each in node_config.schedule.periods:
        found, since = _read(allocatable, each), f"from {each.time}"
        faults = (fault for fault in found.faults if fault not in usual.faults)
        config.faults += (PowerError(sources[0], f"{since}, {f.cause}", f.profile) for f in faults)
        config.warnings += (f"{since}, {w}" for w in found.warnings if w not in usual.warnings)
    return config


def _read(allocatable: Allocatable, period: Period | None) -> NodePowerConfig:
    node_config = allocatable.node_config
    reader = _Reader(allocatable, config_during(node_config, period) if period else node_config)
    reader.read_own_key()
    reader.read_shared_workloads()
    reader.read_pinned_workloads()
    reader.read_cstates()
    reader.read_uncore()
    if period:
        reader.read_dedicated(period)
    return reader.config


class _Reader:
    def __init__(self, allocatable: Allocatable, node_config: NodeConfig) -> None:
        self.config = NodePowerConfig()
        self._allocatable, self._topology = allocatable, allocatable.topology
        self._own, self._objects = node_config.power, node_config.power_objects
        self._profiles = self._objects.all_profiles()

    def read_own_key(self) -> None:
        for pool, name in self._own.by_pool.items():
            subject = f"{OWN_KEY}.{pool}"
            cpus = self._allocatable.reserved if pool == RESERVE else self._allocatable.eligible
            if self._is_defined(subject, name) and (found := self._bind(subject, name, cpus)):
                self.config.pools[pool] = found

    def read_dedicated(self, period: Period) -> None:
        resolved = {}
        for name in dict.fromkeys(profile for _, profile in (*period.workloads, *period.pods)):
            if not self._own.schedule or self._is_defined(_OWN_SCHEDULE, name):
                resolved[name] = self._bind("dedicated work", name, EMPTY)
        self.config.dedicated = {
            w: found for w, p in period.workloads if (found := resolved.get(p))
        }

    def read_shared_workloads(self) -> None:
        # The oldest stays, as in Intel's Power Manager, but by what it says and not by arrival.
        competing = sorted(
            (each for each in self._objects.workloads if each.selector is not None),
            key=lambda each: (not each.created, each.created, each.name),
        )
        titles = [f"{OWN_KEY}.share"] * bool(self._own.share) + [title(each) for each in competing]
        if len(titles) > 1:
            self.config.warnings.append(
                f"conflict: {' and '.join(titles)} each bind the shared CPUs; "
                f"only {titles[0]} counts"
            )
        if competing and not self._own.share:
            self._read_shared(competing[0])

    def read_pinned_workloads(self) -> None:
        taken = EMPTY
        for workload in self._objects.workloads:
            if workload.selector is not None or not workload.cpus:
                continue
            cpus = self._present(title(workload), workload.cpus)
            if cpus & taken:
                cause = f"another PowerWorkload has CPU {cpus & taken}, and keeps it"
                self.config.warnings.append(f"conflict: {title(workload)}: {cause}")
            if found := self._bind(title(workload), workload.profile, cpus - taken):
                self.config.pinned.append((cpus - taken, found))
                taken |= cpus

    def read_cstates(self) -> None:
        for cstates in self._objects.cstates:
            subject = title(cstates)
            entries = [
                cstates.shared,
                *(idle for _, idle in (*cstates.by_profile, *cstates.by_cpu)),
            ]
            names = [name for idle in entries for name, _ in idle.states]
            self._present(subject, CpuSet.of(cpu for cpu, _ in cstates.by_cpu))
            if cause := unknown_idle_state(self._topology.controls, names):
                self._fault(subject, cause)
            elif not self._topology.controls.writable:
                self._warn(subject, READ_ONLY)
            else:
                self.config.cstates = cstates
                for name in sorted(dict(cstates.by_profile).keys() - self._profiles.keys()):
                    self._warn(subject, _WAITS.format(name))
                if cstates.shared and not (self.config.everywhere or "share" in self.config.pools):
                    self._warn(subject, "sharedPoolCStates waits for a shared profile on the node")

    def read_uncore(self) -> None:
        sources = [(f"{OWN_KEY}.uncore", self._own.uncore)] * bool(self._own.uncore)
        sources += [(title(each), each.limits) for each in self._objects.uncores]
        if not sources:
            return
        subject, limits = sources[0]
        for other, _ in sources[1:]:
            self.config.warnings.append(f"conflict: {subject} and {other}; only {subject} counts")
        if self._topology.controls.dies == ():
            self._warn(subject, "the machine has no uncore frequency driver, so nothing is set")
        elif not self._topology.controls.writable:
            self._warn(subject, READ_ONLY)
        elif isinstance(found := resolve_uncore(limits, self._topology), str):
            self._fault(subject, found)
        else:
            self.config.uncore = found

    def _read_shared(self, workload: PowerWorkload) -> None:
        subject, faults = title(workload), len(self.config.faults)
        reserved = [(self._present(subject, cpus), name) for cpus, name in workload.reserved]
        rest = self._topology.cpus - CpuSet.union(cpus for cpus, _ in reserved)
        shared = self._bind(subject, workload.profile, rest)
        own = [(cpus, self._bind(subject, name, cpus) if name else None) for cpus, name in reserved]
        if shared and len(self.config.faults) == faults:
            self.config.everywhere, self.config.reserved = shared, own

    def _is_defined(self, subject: str, name: str) -> bool:
        if name not in self._profiles:
            self._fault(subject, f"no profile is called {name!r}; {suggest(name, self._profiles)}")
        return name in self._profiles

    def _bind(self, subject: str, name: str, cpus: CpuSet) -> ResolvedProfile | None:
        if name not in self._profiles:  # Objects arrive in any order, so this is no fault.
            self._warn(subject, _WAITS.format(name))
            return None
        found = resolve(self._profiles[name], self._topology)
        if found.able and cpus <= found.able:
            return found
        cause = f"the profile {name} cannot be had: {found.obstacle}"
        if found.impossible and not found.profile.optional:
            self.config.faults.append(PowerError(subject, cause, name))
        else:
            self._warn(subject, cause)
        return None

    def _present(self, subject: str, cpus: CpuSet) -> CpuSet:
        if absent := cpus - self._topology.cpus - self._topology.offline:
            self._warn(subject, f"CPU {absent} is not among the machine's {self._topology.cpus}")
        return cpus & self._topology.cpus

    def _fault(self, subject: str, cause: str) -> None:
        self.config.faults.append(PowerError(subject, cause))

    def _warn(self, subject: str, cause: str) -> None:
        self.config.warnings.append(f"{subject}: {cause}")
