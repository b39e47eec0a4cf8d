"""The cpusets with which the kernel keeps other cgroups off the dedicated CPUs.

Each is written to its cgroup. Those of the top-level slices and of process 1 are also runtime
properties, so that systemd writes the same on a reload, and before a slice gets its first process.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from corelot.allocate.fence.cpuset_plan import Fence, plan_cpusets
from corelot.allocate.fence.mask_plan import OriginalMask, OriginalMasks
from corelot.host.linux import cpu_lists, pseudofs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.systemd.bus import Manager
from corelot.host.linux.units.properties import CPUS
from corelot.host.linux.units.registry import UnitRegistry
from corelot.host.linux.units.unit import Unit
from corelot.model.cpuset import EMPTY, CpuSet

_OWNER = "isolate_host"
_STANDARD_SLICES = "/system.slice", "/user.slice", "/machine.slice"


class CpusetChange(NamedTuple):
    """Cgroups are named by their paths, as in `/system.slice`."""

    own: dict[str, CpuSet]
    actual: dict[str, CpuSet]
    wanted: dict[str, CpuSet]
    everything: CpuSet
    avoid: CpuSet

    @property
    def writes(self) -> dict[str, CpuSet]:
        final = self.own | self.wanted
        return {path: final[path] for path, cpus in self.actual.items() if final[path] != cpus}

    @property
    def returned(self) -> CpuSet:
        """The CPUs that the host gets back."""
        top = {path: cpus for path, cpus in self.writes.items() if path.count("/") == 1}
        return CpuSet.union(
            (cpus or self.everything) - (self.actual[path] or self.everything)
            for path, cpus in top.items()
        )


class HostCpusets:
    """Compares with what the cgroups hold, so a second run writes nothing."""

    def __init__(self, units: UnitRegistry, manager: Manager, own_prefix: str) -> None:
        self._units, self._manager, self._own_prefix = units, manager, own_prefix
        self._held: dict[str, CpuSet] | None = None
        """What systemd was last told; None until this agent has told it anything."""

    def path_of(self, name: str) -> str:
        """Return the cgroup that a unit has, or will have."""
        unit = Unit(self._manager, name)
        return unit.cgroup.removeprefix(CGROUPS) or "/".join(["", *unit.slices[::-1], unit.name])

    def plan(self, record: OriginalMasks, fence: Fence) -> CpusetChange:
        is_on = fence.avoid and fence.managed is not None
        paths = {*record.exceptions, *(self._candidates(fence) if is_on else ())}
        actual = {path: cpus for path in paths if (cpus := _read(path)) is not None}
        own = {path: _own(record, path, cpus) for path, cpus in actual.items()}
        for path in filter(_is_held, paths - actual.keys()):
            known = record.exceptions.get(path)
            own[path] = known.original if known else CpuSet(self._units.own_value(path[1:], CPUS))
        # A cpuset that overlaps someone's partition would make that invalid.
        online = cpu_lists.online()
        everything = cpu_lists.possible() - (online - cpu_lists.of_cgroup(CGROUPS))
        wanted = plan_cpusets(own, fence, everything=everything, online=online) if is_on else {}
        return CpusetChange(own, actual, wanted, everything, fence.avoid if wanted else EMPTY)

    def apply(
        self, change: CpusetChange, record: OriginalMasks, keep: Callable[[OriginalMasks], None]
    ) -> None:
        """`keep` stores the way back. If it raises, nothing is written."""
        own, wanted, writes = change.own, change.wanted, change.writes
        held = {path: cpus for path, cpus in wanted.items() if _is_held(path)}
        was_held = {p: each.masks[-1] for p, each in record.exceptions.items() if _is_held(p)}
        final = {path: OriginalMask(own[path], (cpus,)) for path, cpus in wanted.items()}
        for path in was_held.keys() & own.keys():
            if own[path] != record.exceptions[path].original:
                self._units.accept_cpus(path[1:], own[path])
                self._held = None
        # What is being released stays stored until both the kernel and systemd have been told.
        during = record.exceptions | final
        for path in writes.keys() & final.keys() & record.exceptions.keys():
            during[path] = OriginalMask(own[path], (change.actual[path], wanted[path]))
        keep(OriginalMasks(exceptions=during))
        if self._held is None and was_held.keys() - held.keys():
            self._hold(was_held)  # Only what this agent holds can it release.
        self._write(writes, change.everything)
        _publish(change.avoid)
        if held != self._held:
            self._hold(held)
            for path in was_held.keys() - held.keys():
                self._remove_if_inactive(path)
            self._held = held
        keep(OriginalMasks(exceptions=final))

    def own_cpus(self, record: OriginalMasks, folder: str) -> CpuSet:
        """Return the CPUs to which others than the fence confine a cgroup, or none if to all."""
        path, online, found = folder.removeprefix(CGROUPS), cpu_lists.online(), EMPTY
        while path.startswith("/") and folder.startswith(CGROUPS):
            own = _own(record, path, _read(path) or EMPTY)
            if own and not online <= own:
                found = found & own or own
            path = path.rpartition("/")[0]
        return found

    def _candidates(self, fence: Fence) -> set[str]:
        """Return the top-level cgroups, and those beside the way down to each managed one."""
        parents = {up for path in fence.managed or () for up in PurePosixPath(path).parents}
        found = set(_STANDARD_SLICES)
        for parent in {*parents, PurePosixPath("/")}:
            with suppress(FileNotFoundError), os.scandir(f"{CGROUPS}{parent}") as entries:
                names = (each.name for each in entries if each.is_dir())
                found |= {str(parent / n) for n in names if not n.startswith(self._own_prefix)}
        return found

    def _write(self, writes: dict[str, CpuSet], everything: CpuSet) -> None:
        folders = [CGROUPS + path for path in writes]
        # A child is narrowed before its parent is widened, and restored after that is narrowed.
        order = sorted(filter(writes.get, writes), reverse=True)
        order += sorted(writes.keys() - order)
        with preserve_masks.masks_preserved_for(lambda: cgroup_files.members(folders)):
            for path in order:
                file = f"{CGROUPS}{path}/cpuset.cpus"
                try:
                    pseudofs.write(file, writes[path] or everything)
                except OSError:
                    if os.path.exists(file):
                        raise
                if not writes[path]:
                    with suppress(OSError):  # The kernel empties no cpuset that has processes.
                        pseudofs.write(file, "\n")

    def _hold(self, held: dict[str, CpuSet]) -> None:
        # Any change to a slice can make systemd turn off a controller that it no longer needs.
        with preserve_masks.masks_preserved():
            self._units.hold(_OWNER, {path[1:]: {CPUS: cpus.mask} for path, cpus in held.items()})

    def _remove_if_inactive(self, path: str) -> None:
        """To set a property of a slice that is not active, systemd makes it a cgroup for good."""
        unit = self._manager.call("LoadUnit", "s", path[1:])
        if self._manager.get(unit, "Unit", "ActiveState") == "inactive":
            with suppress(OSError):
                os.rmdir(CGROUPS + path)


def _publish(avoid: CpuSet) -> None:
    """So that `plan` in a shell still sees the whole machine."""
    if avoid == cpu_lists.fenced():
        return
    file = Path(cpu_lists.FENCED)
    if avoid:
        file.write_text(f"{avoid}\n")
        file.chmod(0o644)
    else:
        file.unlink()


def _is_held(path: str) -> bool:
    return path == "/init.scope" or (path.count("/") == 1 and path.endswith(".slice"))


def _read(path: str) -> CpuSet | None:
    """Return None for a cgroup that has gone, or that has no cpuset controller."""
    try:
        return pseudofs.read_set(f"{CGROUPS}{path}/cpuset.cpus")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):
            return None
        raise


def _own(record: OriginalMasks, path: str, cpus: CpuSet) -> CpuSet:
    known = record.exceptions.get(path)
    return known.original if known and cpus in known.masks else cpus
