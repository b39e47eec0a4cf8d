"""Enforcement on systemd units, which corelot confines and follows, and never starts or stops."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from corelot.host.enforcer import NOBODY, Confinement, Meter, Outcome, ProcessId
from corelot.host.linux import (
    bystanders,
    cgroup_files,
    procfs,
    pseudofs,
    systemd,
    unit_files,
    unit_memory,
)
from corelot.host.linux.bus import Manager
from corelot.host.linux.hierarchies import UNIFIED, find_hierarchies
from corelot.host.linux.meters import cgroup_meter, resting_meter
from corelot.host.linux.threads import pins_kept
from corelot.host.linux.unit import Unit
from corelot.host.linux.unit_holds import UnitHolds, all_of
from corelot.host.linux.unit_properties import CPUS, MEMORY, SETS, Properties, properties_for
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError, InputError, explain

_CPUSETS_SINCE = 244
_ONLINE = "/sys/devices/system/cpu/online"
_WATCHED = "cpuset.cpus", "cpuset.mems", "cpu.weight", "cpu.idle", "cpu.max", "memory.max"


@dataclass
class _Followed:
    named: str
    """What the workload calls it."""
    unit: Unit
    folder: str = ""
    """Its cgroup, while it runs."""
    process: ProcessId = NOBODY
    converged: tuple[Confinement, list[str]] | None = None
    """What was wanted, and the cgroup's files after that. While both stand, systemd is spared."""
    withheld: dict[tuple[str, int], str] = field(default_factory=dict)
    """Why it does not get these wanted properties."""

    def without_fatal(self, wanted: Properties) -> Properties:
        """They stay withheld, since a unit that has restarted is small only for a while."""
        found = unit_memory.fatal(self.folder, wanted) if self.folder else {}
        known = {(name, wanted[name]): why for name, why in found.items()} | self.withheld
        self.withheld = {each: why for each, why in known.items() if each in wanted.items()}
        return dict(each for each in wanted.items() if each not in self.withheld)

    def files(self) -> list[str]:
        return [pseudofs.read_or_empty(f"{self.folder}/{f}") for f in _WATCHED if self.folder]

    def cpuset(self, file: str) -> CpuSet:
        return CpuSet.parse(self.folder and pseudofs.read_or_empty(f"{self.folder}/cpuset.{file}"))


class Units:
    """The units that workloads name, and those on which other parts of the agent hold settings."""

    def __init__(self, holds: UnitHolds, *, observe: bool) -> None:
        self._observe = observe
        self._holds, self._manager = holds, Manager(of_user=os.geteuid() != 0)
        self._followed: dict[str, _Followed] = {}
        self._owners: dict[str, dict[str, Properties]] = {}
        self._unsettled: dict[str, set[str]] = {}
        """By unit, the properties for which an owner's last word has yet to be applied."""

    def __contains__(self, name: str) -> bool:
        return name in self._followed

    def check(self, units: Mapping[str, str], new: Collection[str], root: str | None) -> None:
        self._check_machine()
        found = {workload: Unit(self._manager, name) for workload, name in units.items()}
        within = {workload: [u.name, *u.slices] for workload, u in found.items() if u.exists}
        for workload in new:
            unit = found[workload]
            try:
                if unit.exists:
                    _check_apart(workload, within, root)
                unit.check()
                self._holds.check_free(unit)
            except InputError as error:
                raise InputError(f"{workload}: unit: {error}") from None

    def follow(self, name: str, unit: str) -> ProcessId:
        if name not in self._followed or self._followed[name].named != unit:
            self._check_machine()
            self._followed[name] = _Followed(unit, Unit(self._manager, unit))
        followed = self._followed[name]
        if not (followed.process.pid and procfs.is_alive(followed.process)):
            followed.folder, followed.process = self._look_up(followed.unit)
        return followed.process

    def parts(self, name: str) -> list[str]:
        return self._followed[name].unit.parts

    def shrink(self, wanted: Mapping[str, Confinement]) -> Outcome:
        return self._each(self._shrink, wanted)

    def grow(self, wanted: Mapping[str, Confinement]) -> Outcome:
        return self._each(self._grow, wanted)

    def members(self, name: str) -> list[int]:
        folder = self._followed[name].folder
        return cgroup_files.members([folder] if folder else [])

    def meter(self, name: str) -> Meter:
        folder = self._followed[name].folder
        return cgroup_meter({UNIFIED: folder}) if folder else resting_meter()

    def hold(self, owner: str, wanted: Mapping[str, Properties]) -> None:
        """Make these runtime properties hold, by unit, and restore the owner's earlier ones.

        A unit that a workload names gets them once it is let go. The caller looks after the
        affinity of threads, which kernels before 6.2 reset with a cpuset. If this raises, the other
        units have been done, and the next call tries again.
        """
        if self._observe:
            return
        before = self._owners.get(owner, {})
        after = self._owners[owner] = {unit: dict(each) for unit, each in wanted.items()}
        for unit in (*after, *before):
            if (old := before.get(unit, {})) != (new := after.get(unit, {})):
                self._unsettled.setdefault(unit, set()).update(old, new)
        failures = []
        for unit in [each for each in self._unsettled if each not in self._followed_units()]:
            try:
                self._hand_to_owners(Unit(self._manager, unit), self._unsettled[unit])
            except (OSError, CorelotError) as error:
                failures.append(f"{unit}: {explain(error)}")
        if failures:
            raise CorelotError("; ".join(failures))

    def own_value(self, unit: str, name: str) -> int:
        """Return the value that a property had before corelot changed it."""
        if name in (held := self._holds.held(unit)):
            return held[name]
        return self._holds.own(Unit(self._manager, unit), [name])[name]

    def release(self, name: str) -> None:
        if followed := self._followed.pop(name, None):
            self._let_go(followed.unit.name)
            self._reload()

    def restore_all_but(self, placed: Mapping[str, str]) -> list[str]:
        """`placed` has units by instance. Say which cannot be put back now; those stay stored.

        What an owner still holds stays too.
        """
        self._followed = {name: each for name, each in self._followed.items() if name in placed}
        warnings = []
        for unit in sorted(filter(self._is_left_over, self._holds.originals)):
            try:
                for name in placed.keys() - self._followed.keys():
                    self.follow(name, placed[name])  # Its name may be an alias of this one.
                if self._is_left_over(unit):
                    self._let_go(unit)
            except (OSError, CorelotError) as error:
                warnings.append(f"{unit} cannot be restored ({explain(error)})")
        return warnings

    def close(self) -> None:
        with suppress(OSError, CorelotError):  # The next agent finds them stored.
            self._reload()
        self._manager.close()

    def _followed_units(self) -> set[str]:
        return {each.unit.name for each in self._followed.values()}

    def _of_owners(self, unit: str) -> Properties:
        held = (self._owners[owner].get(unit, {}) for owner in sorted(self._owners))
        return {name: value for each in held for name, value in each.items()}

    def _is_left_over(self, unit: str) -> bool:
        unwanted = self._holds.held(unit).keys() - self._of_owners(unit).keys()
        return bool(unwanted or unit in self._unsettled) and unit not in self._followed_units()

    def _hand_to_owners(self, unit: Unit, names: Collection[str]) -> None:
        """Set what owners want of it, and restore the rest of these properties."""
        if (wanted := self._of_owners(unit.name)) and unit.exists:
            self._holds.set(unit, wanted)
        self._holds.restore(unit, set(names) - wanted.keys())
        self._unsettled.pop(unit.name, None)

    def _let_go(self, name: str) -> None:
        held = self._holds.held(name)
        self._unsettled.setdefault(name, set()).update(held)
        unit = Unit(self._manager, name)
        cpus = (held | self._of_owners(name)).get(CPUS)
        with pins_kept(unit.members, unit.cpus, CpuSet(cpus or all_of(CPUS))):
            with bystanders.spared(unit.members):
                self._hand_to_owners(unit, held)
            if not cpus:
                bystanders.keep_off_isolated(unit.members())

    def _reload(self) -> None:
        if self._holds.restored:
            unit_files.reload_unless_edited(self._manager)
            self._holds.forget_restored()

    def _each(
        self, step: Callable[[str, Confinement], bool], wanted: Mapping[str, Confinement]
    ) -> Outcome:
        outcome = Outcome()
        for name, each in wanted.items():
            with outcome.noting(name):
                # After a restart its cgroup is a new one, and that is no drift.
                is_current = self.follow(name, each.unit) == each.process
                if not self._observe and step(name, each) and is_current:
                    outcome.changed.add(name)
        return outcome

    def _shrink(self, name: str, wanted: Confinement) -> bool:
        followed = self._followed[name]
        actual = followed.cpuset("cpus")
        kept = actual & wanted.cpus or wanted.cpus
        if not kept or actual <= kept:
            return False
        with pins_kept(partial(self.members, name), actual, kept):
            return self._holds.set(followed.unit, {CPUS: kept.mask}, again=True)

    def _grow(self, name: str, wanted: Confinement) -> bool:
        followed = self._followed[name]
        changed = followed.converged != (wanted, followed.files()) and self._set(name, wanted)
        if followed.withheld:
            raise CorelotError("; ".join(followed.withheld.values()))
        return changed

    def _set(self, name: str, wanted: Confinement) -> bool:
        followed = self._followed[name]
        last, followed.converged, changed = followed.converged, None, False
        if (unit := followed.unit).exists:  # A transient one comes and goes.
            rewritten = last is not None and last[0] == wanted
            properties = properties_for(wanted, self._version)
            if MEMORY in properties:  # Or it could outgrow its own limit, and `down` would kill it.
                properties[MEMORY] = min(
                    properties[MEMORY], self._holds.own(unit, [MEMORY])[MEMORY]
                )
            held = self._holds.held(unit.name)
            before = followed.cpuset("cpus.effective") or pseudofs.read_set(_ONLINE)
            with pins_kept(partial(self.members, name), before, wanted.cpus):
                with nullcontext() if CPUS in held else bystanders.spared(unit.members):
                    safe = followed.without_fatal(properties)
                    changed = self._holds.set(unit, safe, again=rewritten)
                # An empty cpuset is never written, so work without CPUs stays where it is.
                changed |= self._holds.restore(unit, held.keys() - {*properties, *SETS})
            _read_back(followed, wanted)
        followed.converged = wanted, followed.files()
        return changed

    def _look_up(self, unit: Unit) -> tuple[str, ProcessId]:
        # To set a property of a unit that does not run, systemd makes it an empty cgroup.
        if (folder := unit.cgroup) and "populated 1" in pseudofs.read_or_empty(
            f"{folder}/cgroup.events"
        ):
            with suppress(FileNotFoundError):
                main = procfs.stat(unit.main_pid)
                return folder, main.identity if main else ProcessId(0, os.stat(folder).st_ino)
        return "", NOBODY

    def _check_machine(self) -> None:
        if not systemd.is_running():
            raise InputError("unit: this machine does not run systemd; give a command instead")
        if UNIFIED not in find_hierarchies():
            raise InputError("unit: systemd confines CPUs only on cgroup v2; boot with that")
        if self._version < _CPUSETS_SINCE:
            raise InputError(f"unit: this takes systemd {_CPUSETS_SINCE}, not {self._version}")

    @cached_property
    def _version(self) -> int:
        written = self._manager.get(self._manager.path, "Manager", "Version")
        return int(re.findall("[0-9]+", written)[0])


def _check_apart(workload: str, within: Mapping[str, list[str]], root: str | None) -> None:
    """`within` has each workload's unit, and the slices around that."""
    unit, own = within[workload][0], pseudofs.read("/proc/self/cgroup")
    if unit == "-.slice" or unit in f"{own}/{root}".split("/"):
        raise InputError(f"corelot itself runs in {unit}; name the units inside it")
    for other, theirs in within.items():
        if other != workload and (unit in theirs or theirs[0] in within[workload]):
            raise InputError(f"{unit} overlaps {theirs[0]}, which is {other}; name only one")


def _read_back(followed: _Followed, wanted: Confinement) -> None:
    if not os.path.isdir(followed.folder):
        return
    actual = followed.cpuset("cpus.effective")
    if actual == EMPTY:
        raise CorelotError(f"{followed.unit.name} gets no cpuset controller; see `corelot doctor`")
    if wanted.cpus and actual != wanted.cpus:
        raise CorelotError(
            f"the kernel gave {actual} for {wanted.cpus}; widen AllowedCPUs= of the slice above"
        )
