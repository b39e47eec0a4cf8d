"""Enforcement without cgroups: the affinity of every thread, and the idle scheduling class."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress

from corelot.host.enforcer import AGENT, EnforceResult, Meter, ProcessId, ResourceSpec
from corelot.host.linux import autogroup, procfs, pseudofs
from corelot.host.linux.affinity.process_tree import ProcessTrees
from corelot.host.linux.affinity.thread_pins import pin_threads
from corelot.host.linux.usage.free_resources import FreeMemory
from corelot.host.linux.usage.meters import tree_meter
from corelot.host.shrink_first import shrink_first
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import CorelotError, explain

_LOST = (
    "CPU weights and limits are not enforced, "
    "and a process can leave its NUMA nodes, or its CPUs until the next check"
)

_IN_A_SHARED_SESSION = (
    "without cgroups, this yields only to work in the same terminal session; "
    "to yield to all, start it with `setsid -w corelot run` or with `corelot apply`"
)
_MOST_PASSES = 4  # Threads that are born during a pass inherit the old CPUs.
_AUTOGROUP_TRIES = 200


def permitted() -> tuple[CpuSet, NumaSet]:
    """Return what our cpuset allows, which an affinity that we inherited would understate."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, pseudofs.read_set("/sys/devices/system/cpu/possible"))
    cpus = CpuSet.of(os.sched_getaffinity(0))
    os.sched_setaffinity(0, own)
    return cpus, NumaSet.parse(procfs.status_field(os.getpid(), "Mems_allowed_list") or "0")


class AffinityEnforcer:
    """Pins every thread of each instance, and pauses by signals."""

    method = "affinity"
    root = None

    def __init__(self, why: str) -> None:
        self.warnings = [f"using CPU affinity, because {why}. Without cgroups, {_LOST}"]
        self._trees = ProcessTrees()
        self._memory = FreeMemory.of_this_process()
        self._given: dict[str, CpuSet] = {}
        self._maybe_paused: set[str] = set()

    def usable(self) -> tuple[CpuSet, NumaSet]:
        return permitted()

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        self._trees.track(name, wanted.process, has_descendants=True)
        # The last agent may have died between storing a change and making it.
        if wanted.idle or wanted.paused:
            self._maybe_paused.add(name)
        with suppress(ProcessLookupError):
            masks = {CpuSet.of(os.sched_getaffinity(t)) for t in procfs.threads(wanted.process.pid)}
            self._given[name] = CpuSet.union(masks)

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        pid = wanted.process.pid
        if name != AGENT:
            self._trees.track(name, wanted.process, has_descendants=False)
        try:
            cpus = wanted.threads.others if wanted.threads else wanted.cpus
            warnings = procfs.prepare_threads(pid, cpus, idle=wanted.idle)
            self._given[name] = wanted.cpus
            if not wanted.idle or not autogroup.is_enabled():
                return warnings
            if os.getsid(pid) != pid:
                return [_IN_A_SHARED_SESSION]
            for _ in range(_AUTOGROUP_TRIES):
                with suppress(BlockingIOError):
                    autogroup.set_nice(pid, autogroup.LOWEST_NICE)
                    break
                await asyncio.sleep(autogroup.RETRY_SECONDS)
        except OSError as error:
            raise CorelotError(f"cannot pin process {pid}: {explain(error)}") from None
        return []

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        outcome = EnforceResult()
        self._trees.refresh()
        outcome.routine = {name for name, each in wanted.items() if not _has_strayed(each)}
        for name, each in wanted.items():
            # A shell would take a stopped job for suspended, and move it to the background.
            if each.paused and not (each.cpus and procfs.has_terminal(each.process.pid)):
                self._pause(name, outcome)
        for name, cpus in shrink_first(self._given, {n: e.cpus for n, e in wanted.items()}).items():
            self._pin(name, wanted[name], cpus, outcome)
        for name, each in wanted.items():
            if each.cpus:
                self._pin(name, each, each.cpus, outcome)
            if name in self._maybe_paused and not each.paused:
                self._resume(name)
        return outcome

    def members(self, name: str) -> list[int]:
        return [member.pid for member in self._trees.find(name)]

    def protect(self, memory: int, *, limit_batch: bool) -> None:
        """Only cgroups can."""

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return {}

    def unknown(self) -> dict[str, ProcessId]:
        return {}

    def oom_kills(self, name: str) -> int:
        """Only a cgroup would tell."""
        return 0

    def meter(self, name: str) -> Meter | None:
        # Each round of checks refreshes the trees, so the meter need not.
        return tree_meter(lambda: self._trees.pids(name)) if name in self._given else None

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return self._memory.read()

    def kill(self, name: str) -> None:
        # A stopped process cannot fork, and its children keep the parent by which we know them.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.members(name):
                procfs.send_signal(pid, number)

    def release(self, name: str) -> None:
        self._trees.forget(name)
        self._given.pop(name, None)
        self._maybe_paused.discard(name)

    def close(self) -> None:
        """Affinity ends with the process, so there is nothing to undo."""

    def _pause(self, name: str, outcome: EnforceResult) -> None:
        self._maybe_paused.add(name)
        for member in self._trees.members(name):
            if member.state != "T":
                procfs.send_signal(member.pid, signal.SIGSTOP)
                outcome.changed.add(name)

    def _resume(self, name: str) -> None:
        # All of them: one that does not look stopped, as in vfork, may have the signal pending.
        self._maybe_paused.remove(name)
        for member in self._trees.members(name):
            procfs.send_signal(member.pid, signal.SIGCONT)

    def _pin(self, name: str, wanted: ResourceSpec, cpus: CpuSet, outcome: EnforceResult) -> None:
        given = self._given.get(name, EMPTY)
        for _ in range(_MOST_PASSES):
            changed = False
            members = (
                [procfs.stat_of(wanted.process)] if name == AGENT else self._trees.members(name)
            )
            for member in filter(None, members):
                try:
                    if wanted.threads:
                        changed |= pin_threads([member.pid], wanted.threads)
                        continue
                    changed |= _confine_threads(member.pid, cpus, given, idle=wanted.idle)
                    if wanted.idle and self._trees.owns_session(name, member):
                        with suppress(BlockingIOError):  # The next check tries again.
                            changed |= autogroup.set_nice(member.pid, autogroup.LOWEST_NICE)
                except OSError as error:
                    outcome.problems[name] = f"process {member.pid}: {explain(error)}"
            if not changed:
                break
            outcome.changed.add(name)
            self._trees.refresh()
        self._given[name] = cpus


def _has_strayed(wanted: ResourceSpec) -> bool:
    with suppress(ProcessLookupError):
        return not CpuSet.of(os.sched_getaffinity(wanted.process.pid)) <= wanted.cpus
    return False


def _confine_threads(pid: int, cpus: CpuSet, given: CpuSet, *, idle: bool) -> bool:
    changed = False
    for thread in procfs.threads(pid):
        with suppress(ProcessLookupError):
            actual = CpuSet.of(os.sched_getaffinity(thread))
            if actual != cpus and not _is_own_choice(actual, cpus, given):
                os.sched_setaffinity(thread, cpus)
                changed = True
            changed |= idle and procfs.set_idle(thread, True)
    return changed


def _is_own_choice(actual: CpuSet, cpus: CpuSet, given: CpuSet) -> bool:
    """A thread that narrowed the set it was given keeps its choice while that is inside."""
    if not actual or not actual <= cpus:
        return False
    # Offline CPUs drop out of a mask too. Look only now, since one can go at any moment.
    return given == cpus or not (given & permitted()[0]) <= actual
