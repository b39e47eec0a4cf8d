"""Enforcement on systemd units, which corelot confines and follows, and never starts or stops."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from functools import cached_property

from corelot.host.enforcer import EnforceResult, Meter, ProcessId, ResourceSpec
from corelot.host.linux import pseudofs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.affinity.thread_pins import pins_kept
from corelot.host.linux.cgroup.hierarchies import UNIFIED, cgroups_of, find_hierarchies
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.systemd import daemon_reload, manager as systemd
from corelot.host.linux.systemd.bus import Manager
from corelot.host.linux.systemd.manager import INFINITY
from corelot.host.linux.units import slices as unit_slices
from corelot.host.linux.units.inherited_affinity import SystemdAffinity
from corelot.host.linux.units.managed_unit import ManagedUnit
from corelot.host.linux.units.overrides import UnitOverrides, all_of, has_owner_file
from corelot.host.linux.units.properties import (
    CPUS,
    MEMORY_LOW,
    WEIGHT,
    Properties,
    idle_weight,
    is_pause,
)
from corelot.host.linux.units.unit import Unit
from corelot.host.linux.usage.meters import cgroup_meter, resting_meter
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, InputError, explain

_CPUSETS_SINCE = 244
_NEEDED = ("-.slice", "system.slice", "init.scope")
_IDLE_SLICES, _PROTECTED_SLICES = "idle slices", "protected slices"  # Owners.


def is_paused(unit: str) -> bool:
    """Tell whether an agent has left it paused. This raises if systemd does not answer."""
    with closing(Manager(of_user=os.geteuid() != 0)) as manager:
        found = Unit(manager, unit)
        cgroup = has_owner_file(found) and found.cgroup
        return bool(cgroup) and is_pause(pseudofs.read_or_empty(f"{cgroup}/cpu.max"))


class UnitRegistry:
    """The units that workloads name, and those on which other parts of the agent hold settings."""

    def __init__(self, overrides: UnitOverrides, *, observe: bool) -> None:
        self._observe = observe
        self._overrides, self._manager = overrides, Manager(of_user=os.geteuid() != 0)
        self._followed: dict[str, ManagedUnit] = {}
        self._affinity = SystemdAffinity(of_user=os.geteuid() != 0)
        self._owners: dict[str, dict[str, Properties]] = {}
        self._pending: dict[str, set[str]] = {}
        """By unit, the properties that an owner has changed, and that have yet to be applied."""
        self._highest: dict[str, str] = {}
        """By the cgroup of each reclaimed unit, the highest one that holds no other work."""

    def __contains__(self, name: str) -> bool:
        return name in self._followed

    def check(self, units: Mapping[str, str], new: Collection[str], root: str | None) -> None:
        self._check_machine()
        self._affinity.look()  # Admitting them may change the fence, and with it that mask.
        found = {workload: Unit(self._manager, name) for workload, name in units.items()}
        within = {workload: [u.name, *u.slices] for workload, u in found.items() if u.exists}
        for workload in new:
            unit = found[workload]
            try:
                if unit.exists:
                    _check_apart(workload, within, root)
                unit.check()
                self._overrides.check_free(unit)
            except InputError as error:
                raise InputError(f"{workload}: unit: {error}") from None

    def follow(self, name: str, unit: str) -> ProcessId:
        if name not in self._followed or self._followed[name].named != unit:
            self._check_machine()
            self._followed[name] = ManagedUnit(
                unit, Unit(self._manager, unit), self._overrides, self._affinity, self._version
            )
        return self._followed[name].look_up()

    def unit_that_is(self, pids: Collection[int]) -> str:
        """Return the unit that has just these processes, or the first of them as its main one."""
        main = next(iter(pids), 0)
        folder = cgroups_of(main).get(UNIFIED, "")
        if not (name := systemd.unit_around(folder.removeprefix(CGROUPS))):
            return ""
        unit = Unit(self._manager, name)
        members = set(unit.members())
        is_whole = unit.main_pid == main or members.issubset(pids)
        return name if is_whole and os.getpid() not in members else ""

    def parts(self, name: str) -> list[str]:
        return self._followed[name].unit.parts

    def shrink(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        return self._each(ManagedUnit.shrink, wanted)

    def grow(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        return self._each(ManagedUnit.grow, wanted)

    def members(self, name: str) -> list[int]:
        return self._followed[name].members()

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return {UNIFIED: folder} if (folder := self._followed[name].folder) else {}

    def meter(self, name: str) -> Meter:
        folder = self._followed[name].folder
        return cgroup_meter({UNIFIED: folder}) if folder else resting_meter()

    def reconcile(self) -> list[str]:
        """See to new threads, and make reclaimed units yield to other slices. Say what failed."""
        if self._observe:
            return []
        outcome = EnforceResult()
        for name, managed in self._followed.items():
            with outcome.recording(name):
                managed.update_threads()
        with outcome.recording(_IDLE_SLICES):
            self._make_slices_idle()
        with outcome.recording(_PROTECTED_SLICES):
            self._protect_slices()
        for name, managed in self._followed.items():
            with outcome.recording(name):
                self._update_quota(managed)
        return [f"{name}: {problem}" for name, problem in outcome.problems.items()]

    def stop_reconciling(self) -> None:
        """With no agent to undo them, an idle slice and a lowered quota would last for ever."""
        with suppress(OSError, CorelotError):  # The next agent finds them stored.
            self.hold(_IDLE_SLICES, {})
            for managed in self._followed.values():
                managed.lift_quota()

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
                self._pending.setdefault(unit, set()).update(old, new)
        failures = []
        for unit in [each for each in self._pending if each not in self._followed_units()]:
            try:
                self._hand_to_owners(Unit(self._manager, unit), self._pending[unit])
            except (OSError, CorelotError) as error:
                failures.append(f"{unit}: {explain(error)}")
        if failures:
            raise CorelotError("; ".join(failures))

    def accept_cpus(self, unit: str, cpus: CpuSet) -> None:
        """Someone has given a unit these CPUs over those that an owner holds. Hold it anew."""
        self._overrides.accept_change(Unit(self._manager, unit), CPUS, cpus.mask)
        self._pending.setdefault(unit, set()).add(CPUS)

    def own_value(self, unit: str, name: str) -> int:
        """Return the value that a property had before corelot changed it."""
        if name in (held := self._overrides.held(unit)):
            return held[name]
        return self._overrides.own(Unit(self._manager, unit), [name])[name]

    def release(self, name: str) -> None:
        if managed := self._followed.pop(name, None):
            self._let_go(managed.unit.name)
            self._make_slices_idle()
            self._protect_slices()
            self._reload()

    def restore_all_but(self, placed: Mapping[str, str]) -> list[str]:
        """`placed` has units by instance. Say which cannot be put back now; those stay stored.

        What an owner still holds stays too.
        """
        self._followed = {name: each for name, each in self._followed.items() if name in placed}
        if not self._followed:
            self._owners.pop(_IDLE_SLICES, None)
            self._owners.pop(_PROTECTED_SLICES, None)
        warnings = []
        for unit in sorted(filter(self._is_left_over, self._overrides.journal)):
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

    def _make_slices_idle(self) -> None:
        cgroups = {each.folder for each in self._followed.values() if each.is_reclaimed} - {""}
        self._highest = {each: unit_slices.highest_reclaimed(each, cgroups) for each in cgroups}
        slices = map(unit_slices.unit_of, set(self._highest.values()) - cgroups)
        self.hold(_IDLE_SLICES, {each: {WEIGHT: idle_weight(self._version)} for each in slices})

    def _protect_slices(self) -> None:
        """A unit's memory is protected only as far as that of the slices around it is."""
        requested: Counter[str] = Counter()
        for each in self._followed.values():
            if each.wanted and each.wanted.protected_memory:
                around = unit_slices.slices_around(each.folder, self._top)
                requested.update(dict.fromkeys(around, each.wanted.protected_memory))
        wanted = {
            unit: {MEMORY_LOW: min(self.own_value(unit, MEMORY_LOW) + memory, INFINITY)}
            for unit, memory in requested.items()
        }
        self.hold(_PROTECTED_SLICES, wanted)

    @cached_property
    def _top(self) -> str:
        """The cgroup of the manager, above which it has no say."""
        return CGROUPS + str(self._manager.get(self._manager.path, "Manager", "ControlGroup"))

    def _update_quota(self, managed: ManagedUnit) -> None:
        idle = self._highest.get(managed.folder, "")
        if unit_slices.unit_of(idle) in self._pending:  # The slice could not be made idle.
            idle = managed.folder
        if idle and os.path.dirname(idle) != CGROUPS:
            managed.update_quota(idle, self._highest.keys())
        else:
            managed.lift_quota()

    def _of_owners(self, unit: str) -> Properties:
        held = (self._owners[owner].get(unit, {}) for owner in sorted(self._owners))
        return {name: value for each in held for name, value in each.items()}

    def _is_left_over(self, unit: str) -> bool:
        unwanted = self._overrides.held(unit).keys() - self._of_owners(unit).keys()
        due = bool(unwanted) or unit in self._pending or self._overrides.has_changed_threads(unit)
        return due and unit not in self._followed_units()

    def _hand_to_owners(self, unit: Unit, names: Collection[str]) -> None:
        """Set what owners want of it, and restore the rest of these properties."""
        if (wanted := self._of_owners(unit.name)) and unit.exists:
            self._overrides.set(unit, wanted)
        self._overrides.restore(unit, set(names) - wanted.keys())
        self._pending.pop(unit.name, None)

    def _let_go(self, name: str) -> None:
        held = self._overrides.held(name)
        self._pending.setdefault(name, set()).update(held)
        unit = Unit(self._manager, name)
        self._overrides.restore_priorities(unit, unit.cgroup)
        cpus = (held | self._of_owners(name)).get(CPUS)
        if cpus is None:
            with preserve_masks.masks_preserved():
                self._hand_to_owners(unit, held)
        else:
            pins = pins_kept(unit.members, unit.cpus, CpuSet(cpus or all_of(CPUS)))
            with pins, preserve_masks.masks_preserved(unit.members):
                self._hand_to_owners(unit, held)
        self._overrides.restore_affinity(unit, self._affinity.now())
        if cpus == 0:
            preserve_masks.keep_off_isolated(unit.members())

    def _reload(self) -> None:
        if self._overrides.restored:
            with preserve_masks.masks_preserved():  # systemd may turn a controller off only now.
                daemon_reload.reload_unless_edited(self._manager)
            self._overrides.forget_restored()

    def _each(
        self, step: Callable[[ManagedUnit, ResourceSpec], bool], wanted: Mapping[str, ResourceSpec]
    ) -> EnforceResult:
        outcome = EnforceResult()
        for name, each in wanted.items():
            with outcome.recording(name):
                # After a restart its cgroup is a new one, and that is no drift.
                is_current = self.follow(name, each.unit) == each.process
                if not self._observe and step(self._followed[name], each) and is_current:
                    outcome.changed.add(name)
        return outcome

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
    if unit in _NEEDED:
        raise InputError(f"{unit} holds systemd or D-Bus, which corelot needs; name other units")
    if unit in f"{own}/{root}".split("/"):
        raise InputError(f"corelot itself runs in {unit}; name the units inside it")
    for other, theirs in within.items():
        if other != workload and (unit in theirs or theirs[0] in within[workload]):
            raise InputError(f"{unit} overlaps {theirs[0]}, which is {other}; name only one")
