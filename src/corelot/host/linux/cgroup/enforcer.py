"""Enforcement by cgroups, version 1 or 2."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from corelot.host.enforcer import AGENT, EnforceResult, Meter, ProcessId, ResourceSpec
from corelot.host.linux import autogroup, procfs, pseudofs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.cgroup import (
    controllers as cgroup_controllers,
    files as cgroup_files,
    protection,
    real_time,
    root as cgroup_root,
    upgrade as cgroup_upgrade,
)
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.cgroup.leaf import Leaf
from corelot.host.linux.cgroup.root import HOLDER, CgroupRoot
from corelot.host.linux.systemd import scopes, shutdown_unit
from corelot.host.linux.usage.free_resources import FreeMemory
from corelot.host.linux.usage.meters import cgroup_meter
from corelot.host.shrink_first import shrink_first
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError, explain

_NEEDED_FOR = {
    "cpu": "CPU weights and limits are not enforced",
    "memory": "memory limits are not enforced",
}


def is_paused(root: CgroupRoot, instance: str) -> bool:
    """Tell what the kernel holds now. This changes nothing, and needs no agent."""
    return any(Leaf(groups, instance).is_frozen() for groups in (root.idle_folders, root.folders))


class CgroupEnforcer:
    """Gives each instance a leaf, in the root or in the idle group."""

    def __init__(
        self, root: CgroupRoot, origins: Mapping[str, str], remember: Callable[[CgroupRoot], None]
    ) -> None:
        """Create the cgroups. `origins` are those to which the agent returns at the end."""
        self._root, self._origins, self._remember = root, origins, remember
        self._leaves: dict[str, Leaf] = {}
        self._reclaimed: set[str] = set()
        self._budget: real_time.Budget | None = None
        self.method = "cgroup2" if root.unified else "cgroup1"
        self.root = root.cpuset
        cgroup_root.create(root)
        self._controllers = (
            cgroup_controllers.handed_down(root.cpuset) if root.unified else list(root.folders)
        )
        self._memory = FreeMemory(self._folder_of("memory"))
        self._create_idle()
        cgroup_upgrade.move_instances(self._root)
        if not root.unified and root.cpu:
            budget = real_time.Budget(root.cpu, root.made_parents)
            self._budget = budget if budget.exists else None
        self.warnings = list(self._warnings())

    def usable(self) -> tuple[CpuSet, NumaSet]:
        """Also bring the inner groups up to date, since every leaf has to fit inside them."""
        root = self._root
        self._update_groups()
        cpus, mems = (cgroup_files.effective(k, unified=root.unified) for k in ("cpus", "mems"))
        return pseudofs.read_set(f"{self.root}/{cpus}"), pseudofs.read_set(f"{self.root}/{mems}")

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        """It stays in the group in which it runs, which lost state may no longer tell."""
        neighbour_cpus = self._leaf(name, idle=not wanted.idle).members()
        is_elsewhere = bool(neighbour_cpus) and not self._leaf(name, idle=wanted.idle).members()
        self._track(name, wanted, idle=wanted.idle != is_elsewhere)
        if self._budget and "cpu" not in self._leaves[name].folders:
            with suppress(OSError):  # It may have begun in a cpu cgroup of its own.
                cgroup_root.move_all(f"{self._root.cpu}/{name}", self._budget.source)
                cgroup_root.remove_group(f"{self._root.cpu}/{name}")

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        pid = wanted.process.pid
        self._track(name, wanted, idle=wanted.idle)
        try:
            if name != AGENT and self._leaves[name].exists() and not self.members(name):
                self._leaves[name].remove()  # Its counters are those of an earlier process.
            self._create(name)
            if wanted.idle:  # First, since the idle group may refuse a real-time thread.
                self._make_idle(pid)
            self._grow(name, wanted)
            # Since Linux 6.2 a thread's own affinity outlasts the move, and would narrow it.
            cpus = wanted.threads.others if wanted.threads else procfs.ANY_CPU
            return procfs.prepare_threads(pid, cpus, idle=wanted.idle)
        except OSError as error:
            raise CorelotError(f"cannot confine it: {explain(error)}") from None

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        outcome, actual = EnforceResult(), {}
        known = {name: each for name, each in wanted.items() if name in self._leaves}
        for name, each in known.items():
            with outcome.recording(name):
                if not self._leaves[name].exists():
                    self._create(name)
                    outcome.changed.add(name)
                elif not each.paused:
                    actual[name] = self._leaves[name].cpus()
                elif self._leaves[name].pause(True):
                    outcome.changed.add(name)
        for name, cpus in shrink_first(actual, {n: e.cpus for n, e in known.items()}).items():
            with outcome.recording(name):
                self._leaves[name].shrink(actual[name], cpus)
                outcome.changed.add(name)
        for name, each in known.items():
            with outcome.recording(name):
                if self._grow(name, each):
                    outcome.changed.add(name)
        return outcome

    def unknown(self) -> dict[str, ProcessId]:
        """Return the instances that run here and were neither adopted nor entered."""
        found = {}
        for groups in (self._root.folders, self._root.idle_folders):
            for name in cgroup_root.instances_in(groups.get("cpuset") or groups[UNIFIED]):
                if name not in self._leaves and (first := Leaf(groups, name).first_process()):
                    found[name] = first
        return found

    def members(self, name: str) -> list[int]:
        return self._leaves[name].members() if name in self._leaves else []

    def protect(self, memory: int, *, limit_batch: bool) -> None:
        if self._root.unified:
            _, total = (self._memory.read() if limit_batch else None) or (0, None)
            protection.protect(self._root, memory, total)

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return self._leaves[name].folders if name in self._leaves else {}

    def oom_kills(self, name: str) -> int:
        return self._leaves[name].oom_kills() if name in self._leaves else 0

    def meter(self, name: str) -> Meter | None:
        return cgroup_meter(self._leaves[name].folders) if name in self._leaves else None

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return self._memory.read()

    def kill(self, name: str) -> None:
        if name in self._leaves:
            self._leaves[name].kill()

    def release(self, name: str) -> None:
        if name in self._leaves:
            self._leaves[name].remove()
            del self._leaves[name]
            self._reclaimed.discard(name)
            if self._budget:
                self._budget.divide()

    def close(self) -> None:
        """Raise `OSError` unless every cgroup is gone."""
        with preserve_masks.masks_preserved():
            cgroup_root.remove(self._root, self._origins)
            shutdown_unit.remove(self._root.name)
            scopes.await_end(self._root)

    def _warnings(self) -> Iterator[str]:
        budgeted = self._root.unified and real_time.is_budgeted()
        for controller, loss in _NEEDED_FOR.items():
            if controller == "cpu" and budgeted and controller not in self._controllers:
                why = "on this kernel it would take SCHED_FIFO from other processes"
                yield (
                    f"the cpu controller stays off, because {why}; so {loss}, "
                    "and reclaimed work yields only by SCHED_IDLE and nice"
                )
            elif controller not in self._controllers:
                yield f"the {controller} controller is not available, so {loss}"
        if budgeted and "cpu" in self._controllers:
            yield "workloads cannot use SCHED_FIFO: this kernel denies it under the cpu controller"
        if self._budget and not self._budget.divide():
            yield (
                f"other cgroups hold all of {self._budget.source}/{real_time.RUNTIME}, "
                "so only dedicated workloads can use SCHED_FIFO"
            )
        memory = self._folder_of("memory")
        _, swap = cgroup_files.memory_limits(None, unified=self._root.unified)
        has_swap = "\n" in pseudofs.read_or_empty("/proc/swaps")
        if memory and has_swap and not os.path.exists(f"{memory}/{swap.file}"):
            yield "memory limits do not cover swap; boot with swapaccount=1"

    def _folder_of(self, controller: str) -> str | None:
        if controller not in self._controllers:
            return None
        return self._root.folders.get(controller, self.root)

    def _leaf(self, name: str, *, idle: bool, cpu_group: str | None = None) -> Leaf:
        groups = self._root.idle_folders if idle else self._root.folders
        return Leaf(groups, name, self._controllers, cpu_group)

    def _track(self, name: str, wanted: ResourceSpec, *, idle: bool) -> None:
        # Dedicated work needs no weight or quota, so it can stay where all real time is its own.
        cpu_group = None
        if self._budget and wanted.exclusive and not idle:
            needed = {self._root.folders.get(key) for key in ("cpuset", "memory", "freezer")}
            cpu_group = None if self._root.cpu in needed else self._budget.source
        self._leaves[name] = self._leaf(name, idle=idle, cpu_group=cpu_group)
        (self._reclaimed.add if idle else self._reclaimed.discard)(name)

    def _create(self, name: str) -> None:
        if name in self._reclaimed:
            self._create_idle()
            self._leaves[name] = self._leaf(name, idle=True)  # Its scope may be a new one.
        else:
            for folder in self._root.distinct:
                os.makedirs(folder, 0o755, exist_ok=True)
        self._leaves[name].create()
        if self._budget and name not in self._reclaimed:
            self._budget.divide()

    def _create_idle(self) -> None:
        self._root = scopes.hold_idle(self._root, self._remember)
        cgroup_root.create_idle(self._root)
        self._update_groups()
        self._confine_holder()

    def _update_groups(self) -> None:
        root = self._root
        if not root.unified:
            cgroup_root.inherit_cpusets(root)
        if "cpu" not in self._controllers:
            return
        # One idle parent, so that a hundred batch jobs together weigh no more than one.
        for group in filter(None, (root.scope_around(root.idle), root.idle)):
            with suppress(FileNotFoundError):  # The next reclaimed instance makes it again.
                cgroup_files.apply(group, cgroup_files.idle(group, unified=root.unified))

    def _confine_holder(self) -> None:
        """It gets the agent's CPUs. It never runs, but it must not show on dedicated ones."""
        if self._root.scope_around(self._root.idle):
            with suppress(FileNotFoundError):
                if cpus := pseudofs.read_set(f"{self.root}/{AGENT}/cpuset.cpus"):
                    self._leaf(HOLDER, idle=True).set_cpuset("cpus", cpus)

    def _make_idle(self, pid: int) -> None:
        for thread in procfs.threads(pid):
            procfs.set_idle(thread, True)
        # Outside a cpu cgroup, the scheduler first divides time evenly between sessions.
        if "cpu" not in self._controllers and os.getsid(pid) == pid:
            with suppress(OSError):
                autogroup.set_nice(pid, autogroup.LOWEST_NICE)

    def _grow(self, name: str, wanted: ResourceSpec) -> bool:
        leaf = self._leaves[name]
        changed = leaf.grow(wanted)
        if name == AGENT:
            self._confine_holder()
        if self._budget and name not in self._reclaimed and "cpu" in leaf.folders:
            self._budget.follow(leaf.folders["cpu"])
        return changed
