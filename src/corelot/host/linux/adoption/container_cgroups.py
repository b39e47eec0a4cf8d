"""Confine containers in their own cgroups, where systemd has no unit by which to do it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from corelot.host.enforcer import EnforceResult, Meter, ResourceSpec
from corelot.host.linux import pseudofs
from corelot.host.linux.adoption import containers
from corelot.host.linux.affinity.thread_pins import pins_kept
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import Setting
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.units.priorities import ATTRIBUTES, OwnValues
from corelot.host.linux.usage.meters import cgroup_meter
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError

_PAUSED_MILLICORES = 10  # A frozen container could not be stopped.


class OriginalContainer(Struct, frozen=True):
    """A container as it was found, as far as corelot has changed it."""

    folders: dict[str, str]
    files: dict[str, str] = {}
    """By path."""
    priorities: dict[str, OwnValues] = {}

    @property
    def cpuset(self) -> str:
        return self.path_of("cpuset")

    def path_of(self, controller: str) -> str:
        return self.folders.get(UNIFIED) or self.folders.get(controller, "")


class ContainerCgroups:
    """It compares with what the files hold, and stores each before it changes it."""

    def __init__(self, journal: UndoJournal[OriginalContainer], *, observe: bool) -> None:
        self.journal, self._observe = journal, observe

    def __contains__(self, name: str) -> bool:
        return name in self.journal

    def follow(self, name: str, pid: int) -> None:
        found = OriginalContainer(containers.cgroup_folders(pid))
        if not os.path.exists(f"{found.cpuset}/cpuset.cpus") and not self._observe:
            raise CorelotError("it has no cgroup of its own with the cpuset controller")
        self.release(name)
        self.journal.record({name: found})

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        outcome = EnforceResult()
        for name, each in wanted.items():
            if name in self.journal and not self._observe:
                # The runtime removes the cgroup when the container ends.
                with outcome.recording(name), suppress(FileNotFoundError):
                    if self._apply(name, each):
                        outcome.changed.add(name)
        return outcome

    def members(self, name: str) -> list[int]:
        return cgroup_files.members(filter(None, [self.journal[name].cpuset]))

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return self.journal[name].folders

    def meter(self, name: str) -> Meter | None:
        return cgroup_meter(folders) if (folders := self.journal[name].folders) else None

    def release(self, name: str) -> None:
        if original := self.journal.get(name):
            for attribute, own in original.priorities.items():
                ATTRIBUTES[attribute].restore(original.cpuset, own)
            self._restore(name, original.files)
            self.journal.record({name: None})

    def _apply(self, name: str, wanted: ResourceSpec) -> bool:
        original = self.journal[name]
        files = {
            f"{original.path_of(each.controller)}/{each.file}": each.value
            for each in _settings(original, wanted)
        }
        # An empty cpuset is never written, so work without CPUs stays where it is.
        kept = {*files, *(path for path in original.files if "/cpuset." in path)}
        weights = [f"{original.path_of('cpu')}/cpu.{each}" for each in ("weight", "shares")]
        kept.update(weights if wanted.idle or wanted.demoted else ())
        self._restore(name, {p: text for p, text in original.files.items() if p not in kept})
        actual = {path: pseudofs.read(path) for path in files if os.path.exists(path)}
        stale = {path: text for path, text in actual.items() if text != files[path]}
        original = self.journal[name]
        if any(path.endswith("/cpu.idle") for path in stale):  # Leaving that resets the weight.
            actual = {p: text for p in weights if (text := pseudofs.read_or_empty(p))}
            original = replace(original, files=actual | original.files)
        self.journal.record({name: replace(original, files=stale | original.files)})
        for path in stale:
            self._write(name, path, files[path])
        for attribute in ATTRIBUTES if wanted.idle and os.geteuid() == 0 else ():
            self._impose(name, attribute)
        return bool(stale)

    def _impose(self, name: str, attribute: str) -> None:
        def keep(own: OwnValues) -> None:
            priorities = original.priorities | {attribute: own}
            self.journal.record({name: replace(original, priorities=priorities)})

        original = self.journal[name]
        known = original.priorities.get(attribute, OwnValues())
        ATTRIBUTES[attribute].impose(original.cpuset, known, keep)

    def _restore(self, name: str, files: Mapping[str, str]) -> None:
        for path in sorted(files):  # `cpu.idle` comes first, since it would refuse a weight.
            with suppress(FileNotFoundError):
                if files[path]:
                    self._write(name, path, files[path])
                    continue
                folder, file = os.path.split(path)
                parents = pseudofs.read(f"{os.path.dirname(folder)}/{file}.effective")
                self._write(name, path, parents)
                with suppress(OSError):  # The kernel empties no cpuset that has processes.
                    pseudofs.write(path, "\n")
        original = self.journal[name]
        rest = {path: text for path, text in original.files.items() if path not in files}
        self.journal.record({name: replace(original, files=rest)})

    def _write(self, name: str, path: str, text: str) -> None:
        if not path.endswith("/cpuset.cpus"):
            pseudofs.write(path, text)
            return
        effective = cgroup_files.effective("cpus", unified=UNIFIED in self.journal[name].folders)
        before = pseudofs.read_set(f"{os.path.dirname(path)}/{effective}")
        with pins_kept(lambda: self.members(name), before, CpuSet.parse(text)):
            pseudofs.write(path, text)


def _settings(original: OriginalContainer, wanted: ResourceSpec) -> Iterator[Setting]:
    """The container keeps its own weight and quota, unless the workload needs others."""
    unified, cpu = UNIFIED in original.folders, original.path_of("cpu")
    # Version 1 refuses a cpuset that is narrower than those which libvirt keeps below it.
    is_libvirts = not unified and containers.DOMAIN_CGROUP.match(original.cpuset)
    for kind, ids in (("cpus", wanted.cpus), ("mems", wanted.numa_nodes)):
        if ids and not is_libvirts:
            yield Setting("cpuset", f"cpuset.{kind}", str(ids))
    weight = cgroup_files.share_of(wanted, unified=unified)
    path = f"{cpu}/{weight.file}"
    own_weight = original.files.get(path) or pseudofs.read_or_empty(path) or weight.value
    if wanted.idle or wanted.demoted:
        yield cgroup_files.idle(cpu, unified=unified)
    elif int(weight.value) > int(own_weight):
        yield weight
    millicores = _PAUSED_MILLICORES if wanted.paused else wanted.limits.millicores
    if millicores or wanted.exclusive:
        yield from cgroup_files.limit_cpu(millicores, unified=unified)
