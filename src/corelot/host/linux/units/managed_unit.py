"""Keep one unit that a workload names, and its threads, as the workload wants them."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from corelot.advise.unit_quota import UnitQuota, adjust
from corelot.host.enforcer import NOBODY, ProcessId, ResourceSpec
from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.affinity.thread_pins import pins_kept
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import is_populated
from corelot.host.linux.units import oom_check
from corelot.host.linux.units.inherited_affinity import InheritedAffinity, SystemdAffinity
from corelot.host.linux.units.overrides import UnitOverrides
from corelot.host.linux.units.priorities import ATTRIBUTES, POLICY
from corelot.host.linux.units.properties import (
    CPUS,
    LIMITED_BY_OWN,
    MEMORY,
    SETS,
    SWAP,
    Properties,
    properties_for,
)
from corelot.host.linux.units.slices import Competitors
from corelot.host.linux.units.unit import Unit
from corelot.host.shrink_first import shrink_first
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError

# With their defaults, since a sibling that starts or stops can bring or take a controller's files.
_WATCHED = {
    "cpuset.cpus": "",
    "cpuset.mems": "",
    "cpu.weight": "100",
    "cpu.idle": "0",
    "cpu.max": "max 100000",
    "memory.max": "max",
    "memory.swap.max": "max",
}


class ManagedUnit:
    """A unit that a workload names, through its stops and restarts."""

    def __init__(
        self,
        named: str,
        unit: Unit,
        overrides: UnitOverrides,
        affinity: SystemdAffinity,
        version: int,
    ) -> None:
        self.named = named
        """What the workload calls it."""
        self.unit, self._overrides, self._version = unit, overrides, version
        self.folder = ""
        """Its cgroup, while it runs."""
        self.process = NOBODY
        self.wanted: ResourceSpec | None = None
        self._converged: tuple[ResourceSpec, list[str]] | None = None
        """What was wanted, and the cgroup's files then. While both stand, systemd is spared."""
        self._withheld: dict[tuple[str, int], str] = {}
        """Why it does not get these wanted properties."""
        self._inherited = InheritedAffinity(affinity, partial(overrides.record_widened, unit))
        self._throttle, self._competitors = UnitQuota(), Competitors()

    @property
    def is_reclaimed(self) -> bool:
        return bool(self.wanted and self.wanted.idle)

    def look_up(self) -> ProcessId:
        if not (self.process.pid and procfs.is_alive(self.process)):
            self.folder, self.process = _look_up(self.unit)
        return self.process

    def members(self) -> list[int]:
        return cgroup_files.members(filter(None, [self.folder]))

    def shrink(self, wanted: ResourceSpec) -> bool:
        actual = self._cpuset("cpus")
        first = shrink_first({"": actual}, {"": wanted.cpus}) if actual else {}
        if not (kept := first.get("")):
            return False
        with self._moving(kept):
            return self._overrides.set(self.unit, {CPUS: kept.mask}, again=True)

    def grow(self, wanted: ResourceSpec) -> bool:
        self.wanted = wanted
        if wanted.paused or not wanted.idle:
            self._throttle, self._competitors = UnitQuota(), Competitors()
        changed = self._converged != (wanted, self._files()) and self._set(wanted)
        if self._withheld:
            raise CorelotError("; ".join(self._withheld.values()))
        return changed

    def update_threads(self) -> None:
        """systemd starts a process with its own affinity, policy and OOM score."""
        if self._converged and self.folder:
            with self._inherited.widened(self.folder):
                self._set_priorities()

    def update_quota(self, idle: str, reclaimed: Collection[str]) -> None:
        """Make it yield to what lies outside the parent of `idle`. Both are cgroups."""
        if self.wanted is None or self.wanted.paused:
            return
        if reading := self._competitors.read(self.folder, idle, reclaimed):
            self._throttle_to(adjust(self._throttle, reading))

    def lift_quota(self) -> None:
        self._competitors = Competitors()
        self._throttle_to(UnitQuota())

    def _throttle_to(self, throttle: UnitQuota) -> None:
        before, self._throttle = self._throttle, throttle
        if self.wanted and _percent(before) != _percent(throttle):
            self._converged = None
            self._set(self.wanted)

    def _set(self, wanted: ResourceSpec) -> bool:
        last, self._converged, changed = self._converged, None, False
        if (unit := self.unit).exists:  # A transient one comes and goes.
            rewritten = last is not None and last[0] == wanted
            held = self._overrides.held(unit.name)
            properties = properties_for(
                wanted,
                self._overrides.own(unit, LIMITED_BY_OWN),
                default_weight=unit.default_weight,
                throttle=_percent(self._throttle),
                version=self._version,
            )
            # An empty cpuset is never written, so work without CPUs stays where it is.
            unwanted = {name: held[name] for name in held.keys() - {*properties, *SETS}}
            properties = unwanted | self._without_fatal(properties)
            spared = nullcontext() if CPUS in held else preserve_masks.masks_preserved(unit.members)
            with self._moving(wanted.cpus), spared:
                changed = self._overrides.set(unit, properties, again=rewritten)
            self._set_priorities()
            self._read_back(wanted)
        self._converged = wanted, self._files()
        return changed

    def _set_priorities(self) -> None:
        if not self.is_reclaimed:
            self._overrides.restore_priorities(self.unit, self.folder)
        elif self.folder:
            for name in ATTRIBUTES:
                # Only root could take a thread out of SCHED_IDLE again.
                if name != POLICY or os.geteuid() == 0:
                    self._overrides.impose(self.unit, self.folder, name)

    @contextmanager
    def _moving(self, cpus: CpuSet) -> Iterator[None]:
        before = cpu_lists.of_cgroup(self.folder) if self.folder else EMPTY
        widened = self._inherited.widened(self.folder if cpus else "")
        with widened, pins_kept(self.members, before, cpus):
            yield

    def _without_fatal(self, wanted: Properties) -> Properties:
        """They stay withheld, since a unit that has restarted is small only for a while."""
        found = oom_check.fatal(self.folder, wanted) if self.folder else {}
        known = {(name, wanted[name]): why for name, why in found.items()} | self._withheld
        self._withheld = {each: why for each, why in known.items() if each in wanted.items()}
        safe = dict(each for each in wanted.items() if each not in self._withheld)
        return {name: value for name, value in safe.items() if name != SWAP or MEMORY in safe}

    def _read_back(self, wanted: ResourceSpec) -> None:
        if not os.path.isdir(self.folder):
            return
        actual = self._cpuset("cpus.effective")
        if actual == EMPTY:
            raise CorelotError(f"{self.unit.name} gets no cpuset controller; see `corelot doctor`")
        if wanted.cpus and actual != wanted.cpus:
            raise CorelotError(
                f"the kernel gave {actual} for {wanted.cpus}; widen AllowedCPUs= of the slice above"
            )

    def _files(self) -> list[str]:
        return [
            pseudofs.read_or_empty(f"{self.folder}/{file}") or default
            for file, default in _WATCHED.items()
            if self.folder
        ]

    def _cpuset(self, file: str) -> CpuSet:
        return CpuSet.parse(self.folder and pseudofs.read_or_empty(f"{self.folder}/cpuset.{file}"))


def _percent(throttle: UnitQuota) -> int | None:
    return None if throttle.quota is None else round(throttle.quota * 100)


def _look_up(unit: Unit) -> tuple[str, ProcessId]:
    # To set a property of a unit that does not run, systemd makes it an empty cgroup.
    if (folder := unit.cgroup) and is_populated(folder):
        with suppress(FileNotFoundError):
            main = procfs.stat(unit.main_pid)
            return folder, main.identity if main else ProcessId(0, os.stat(folder).st_ino)
    return "", NOBODY
