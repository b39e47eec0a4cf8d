"""The cgroup of one instance, in every hierarchy."""

import errno
import os
import signal
from collections.abc import Collection, Mapping
from contextlib import suppress

from corelot.host.enforcer import ProcessId, ResourceSpec
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.affinity.thread_pins import pin_threads, pins_kept
from corelot.host.linux.cgroup import files as cgroup_files, root as cgroup_root
from corelot.host.linux.cgroup.files import Setting
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError


class Leaf:
    """Each method that changes something compares first, and tells whether it had to."""

    def __init__(
        self,
        groups: Mapping[str, str],
        name: str,
        controllers: Collection[str] = (),
        cpu_group: str | None = None,
    ) -> None:
        """`groups` are its parents, by hierarchy, and `controllers` those that version 2 gives it.

        With `cpu_group` it has no cgroup in that hierarchy, and its processes go there.
        """
        kept = {key: each for key, each in groups.items() if not cpu_group or each != groups["cpu"]}
        self.folders = {hierarchy: f"{group}/{name}" for hierarchy, group in kept.items()}
        self._unified, self._cpu_group = UNIFIED in groups, cpu_group
        self._distinct = list(dict.fromkeys(self.folders.values()))
        self._of = self.folders
        if self._unified:
            self._of = dict.fromkeys(["cpuset", "freezer", *controllers], self.folders[UNIFIED])

    def exists(self) -> bool:
        return all(map(os.path.isdir, self._distinct))

    def create(self) -> None:
        for folder in self._distinct:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o755)
        if not self._unified:  # Version 2 always moves pages along with the memory nodes.
            self._set(Setting("cpuset", "cpuset.memory_migrate", "1"))

    def remove(self) -> None:
        for folder in self._distinct:
            cgroup_root.remove_group(folder)

    def members(self) -> list[int]:
        return cgroup_files.members(self._distinct)

    def first_process(self) -> ProcessId | None:
        """Return the oldest living process whose parent is outside."""
        pids = set(self.members())
        living = [each for each in map(procfs.stat, pids) if each and not each.ended]
        ranked = sorted(living, key=lambda each: (each.parent in pids, each.started, each.pid))
        return ranked[0].identity if ranked else None

    def is_frozen(self) -> bool:
        thawed = cgroup_files.frozen(False, unified=self._unified)
        return self._read("freezer", thawed.file) not in ("", thawed.value)

    def oom_kills(self) -> int:
        words = self._read("memory", "memory.events" if self._unified else "memory.oom_control")
        counters = dict(line.split() for line in words.splitlines())
        return int(counters.get("oom_kill", 0))

    def cpus(self) -> CpuSet:
        return pseudofs.read_set(f"{self._of['cpuset']}/cpuset.cpus")

    def shrink(self, actual: CpuSet, kept: CpuSet) -> None:
        with pins_kept(self.members, actual, kept):
            pseudofs.write(f"{self._of['cpuset']}/cpuset.cpus", kept)

    def grow(self, wanted: ResourceSpec) -> bool:
        changed = bool(wanted.numa_nodes) and self.set_cpuset("mems", wanted.numa_nodes)
        if wanted.cpus:
            changed |= self.set_cpuset("cpus", wanted.cpus)
            changed |= self._gather(wanted.process)
        if wanted.threads:  # After the cpuset, whose change undoes all pins before Linux 6.2.
            changed |= pin_threads(self.members(), wanted.threads)
        changed |= self.pause(wanted.paused)
        if wanted.paused:
            self._thaw_the_killed()
        changed |= self._weigh(wanted)
        for setting in cgroup_files.limit_cpu(wanted.limits.millicores, unified=self._unified):
            changed |= self._set(setting)
        if self._unified:
            changed |= self._set(cgroup_files.memory_protection(wanted.protected_memory))
        # Last, since a memory limit below what is in use is the write most likely to be refused.
        return self._limit_memory(wanted.limits.memory) or changed

    def set_cpuset(self, kind: str, wanted: CpuSet) -> bool:
        file = f"{self._of['cpuset']}/cpuset.{kind}"
        if (before := pseudofs.read(file)) == str(wanted):
            return False
        widened = CpuSet.parse(before) if kind == "cpus" else wanted
        with pins_kept(self.members, widened, wanted):
            pseudofs.write(file, wanted)
        # Version 2 accepts a set that the parent does not allow, and silently gives another.
        path = f"{self._of['cpuset']}/{cgroup_files.effective(kind, unified=self._unified)}"
        if (actual := pseudofs.read_set(path)) != wanted:
            raise OSError(errno.EINVAL, f"the kernel gave {actual} for {wanted}", path)
        return True

    def kill(self) -> None:
        with suppress(FileNotFoundError):  # Version 2 has it since Linux 5.14; no fork escapes it.
            pseudofs.write(f"{self._of['cpuset']}/cgroup.kill", 1)
        # The frozen cannot fork away from the signal. On version 1 they die only once thawed.
        self._freeze(True)
        for pid in self.members():
            procfs.send_signal(pid, signal.SIGKILL)
        self._freeze(False)

    def _weigh(self, wanted: ResourceSpec) -> bool:
        if wanted.demoted:
            return self._set(cgroup_files.idle(self._of.get("cpu", ""), unified=self._unified))
        if self._read("cpu", "cpu.idle") == "1":  # It would refuse a weight.
            self._set(Setting("cpu", "cpu.idle", "0"))
        return self._set(cgroup_files.share_of(wanted, unified=self._unified))

    def _gather(self, process: ProcessId) -> bool:
        """Move the tree in if its main process is elsewhere.

        Besides people, the kernel moves it out: of a version 1 cpuset whose last CPU is unplugged.
        """
        listed = pseudofs.read_or_empty(f"/proc/{process.pid}/cgroup").splitlines()
        endings = {"/{}/{}/".format(*folder.split("/")[-2:]) for folder in self._distinct}
        inside = sum(any(ending in f"{line}/" for ending in endings) for line in listed)
        if inside >= len(self._distinct) or not procfs.is_alive(process) or _is_killed(process.pid):
            return False
        for pid in {process.pid, *self.members()}:
            with suppress(ProcessLookupError):
                for folder in filter(None, (*self._distinct, self._cpu_group)):
                    cgroup_root.move(folder, pid)
        return True

    def _thaw_the_killed(self) -> None:
        """The version 1 freezer holds back even SIGKILL. In the parent, a process can act on it."""
        if not self._unified and (folder := self._of.get("freezer")):
            for pid in filter(_is_killed, cgroup_files.members([folder])):
                with suppress(ProcessLookupError):
                    cgroup_root.move(os.path.dirname(folder), pid)

    def _limit_memory(self, limit: int | None) -> bool:
        memory, swap = cgroup_files.memory_limits(limit, unified=self._unified)
        if not (actual := self._read("memory", swap.file)):  # The kernel does not count swap.
            return self._set(memory)
        # Version 1 limits memory and swap together, and never to less than memory alone.
        rises = not self._unified and int(swap.value) > int(actual)
        changes = [self._set(each) for each in ((swap, memory) if rises else (memory, swap))]
        return any(changes)

    def pause(self, paused: bool) -> bool:
        if (changed := self._freeze(paused)) is None and paused:
            raise CorelotError("it has no CPU, and cannot be paused without the freezer")
        return bool(changed)

    def _freeze(self, frozen: bool) -> bool | None:
        """Tell whether that changed anything, or return None without a freezer."""
        if "freezer" in self._of:
            changes = frozen != self.is_frozen()
            with suppress(FileNotFoundError):  # Version 2 has had one since Linux 5.2.
                # Version 1 can miss a task, and then says FREEZING until it is told again.
                return self._set(cgroup_files.frozen(frozen, unified=self._unified)) and changes
        return None

    def _read(self, controller: str, file: str) -> str:
        folder = self._of.get(controller)
        return pseudofs.read_or_empty(f"{folder}/{file}") if folder else ""

    def _set(self, setting: Setting) -> bool:
        folder = self._of.get(setting.controller)
        return folder is not None and cgroup_files.apply(folder, setting)


def _is_killed(pid: int) -> bool:
    """The kernel turns any other signal that is fatal to a process into a pending SIGKILL."""
    return procfs.is_pending(pid, signal.SIGKILL)
