"""Enforcement by Job Objects, with process and thread affinity where a job cannot have any."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from corelot.host.enforcer import AGENT, EnforceResult, Meter, ProcessId, ResourceSpec
from corelot.host.environment import tree_mark
from corelot.host.shrink_first import shrink_first
from corelot.host.windows import machine, processes, win32
from corelot.host.windows.job import markers, probe
from corelot.host.windows.job.affinity import Pinner
from corelot.host.windows.job.job_object import Job, JobLimits, rate_for
from corelot.host.windows.job.process_tree import ProcessTree
from corelot.host.windows.win32 import Win32Error
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError


class JobEnforcer:
    """Keeps each instance in a Job Object, with its CPUs and limits."""

    root = None

    def __init__(self, agent: str) -> None:
        self._agent, self._marked = agent, markers.find(agent)
        self._machine = machine.LiveMachine()
        self._lacks = lacks = probe.probe(self.usable()[0])
        self._trees: dict[str, ProcessTree] = {}
        self.method = "affinity" if lacks.affinity else "jobs"
        losses = (
            ("using process and thread affinity, since a job cannot be pinned", lacks.affinity),
            ("CPU limits are not enforced", lacks.rate),
            ("memory limits are not enforced", lacks.memory),
        )
        self.warnings = [f"{loss}: {cause}" for loss, cause in losses if cause]

    def usable(self) -> tuple[CpuSet, NumaSet]:
        return self._machine.permitted()

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        job = None
        with suppress(Win32Error):  # The name went with the last process that held it.
            job = Job.open(tree_mark(wanted.process))
        tree = self._trees[name] = ProcessTree(wanted.process, job)
        tree.given = Pinner().cpus_of(wanted.process)
        if wanted.idle or wanted.paused:  # The last agent may have left it suspended.
            tree.resume(everything=True)

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        """Make the job, in which the process is then to start the command."""
        try:
            job = None if name == AGENT else Job.create(tree_mark(wanted.process))
            tree = self._trees[name] = ProcessTree(wanted.process, job)
            pinner = Pinner()
            tree.given = pinner.cpus_of(wanted.process)  # What it inherited was no choice.
            self._apply(tree, wanted, pinner)
            if job and (shim := processes.open_process(wanted.process, processes.DUPLICATE)):
                with win32.closing(shim):
                    job.anchor_in(shim)
                    markers.leave(self._agent, name, wanted.process, shim)
        except Win32Error as error:
            raise CorelotError(f"cannot confine process {wanted.process.pid}: {error}") from None
        return []

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        outcome, pinner = EnforceResult(), Pinner()
        trees = {name: self._trees[name] for name in wanted if name in self._trees}
        given = {name: tree.given for name, tree in trees.items()}
        first = shrink_first(given, {name: each.cpus for name, each in wanted.items()})
        steps: list[tuple[str, Callable[[], bool]]] = [
            *((name, tree.pause) for name, tree in trees.items() if wanted[name].paused),
            *(
                (name, partial(self._pin, trees[name], cpus, pinner))
                for name, cpus in first.items()
            ),
            *(
                (name, partial(self._apply, tree, wanted[name], pinner))
                for name, tree in trees.items()
            ),
        ]
        for name, step in steps:
            with outcome.recording(name):
                if step():
                    outcome.changed.add(name)
        outcome.routine = {n for n in outcome.changed if self._misses_newcomers(n, wanted[n])}
        return outcome

    def meter(self, name: str) -> Meter | None:
        return self._trees[name].meter() if name in self._trees else None

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return machine.free_memory_and_total()

    def members(self, name: str) -> list[int]:
        if name not in self._trees:
            return []
        self._trees[name].keep_name()
        return self._trees[name].pids()

    def protect(self, memory: int, *, limit_batch: bool) -> None:
        """Only cgroups can."""

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return {}

    def unknown(self) -> dict[str, ProcessId]:
        left = self._marked.items()
        return {n: shim for n, shim in left if n not in self._trees and processes.is_alive(shim)}

    def oom_kills(self, name: str) -> int:
        """Windows refuses memory, and kills nobody for it."""
        return 0

    def kill(self, name: str) -> None:
        self._trees[name].kill()

    def release(self, name: str) -> None:
        if tree := self._trees.pop(name, None):
            tree.close()

    def close(self) -> None:
        for name in list(self._trees):
            self.release(name)

    def _misses_newcomers(self, name: str, wanted: ResourceSpec) -> bool:
        """Tell whether what is born in a tree needs correcting, with nobody having tampered."""
        by_thread = (self._lacks.affinity or name == AGENT) and win32.group_count() > 1
        return wanted.paused or bool(by_thread)

    def _apply(self, tree: ProcessTree, wanted: ResourceSpec, pinner: Pinner) -> bool:
        cpus = wanted.cpus or tree.given
        changed = bool(cpus) and self._pin(tree, cpus, pinner)
        if wanted.idle and self._lacks.priority:
            changed |= tree.lower()
        if not wanted.paused:
            tree.resume()
        if tree.job:  # Last, so that a limit which is refused holds up nothing else.
            changed |= self._limit(tree.job, wanted)
        return changed

    def _limit(self, job: Job, wanted: ResourceSpec) -> bool:
        lacks, millicores, changed = self._lacks, wanted.limits.millicores, False
        limits = JobLimits.of(
            idle=wanted.idle and not lacks.priority,
            memory=None if lacks.memory else wanted.limits.memory,
        )
        if job.limits() != limits:
            pinned = None if lacks.affinity else job.affinity()
            job.set_limits(limits)
            if pinned:  # At once, and whatever it reads back as.
                job.set_affinity(pinned)
            changed = True
        rate = millicores and rate_for(millicores, machine.cpu_count())
        if not lacks.rate and job.rate() != rate:
            job.set_rate(rate)
            changed = True
        return changed

    def _pin(self, tree: ProcessTree, cpus: CpuSet, pinner: Pinner) -> bool:
        if self._lacks.affinity or not tree.job:
            return tree.pin(cpus, pinner, members=True)
        if stale := tree.job.affinity() != cpus:
            tree.job.set_affinity(cpus)
        if cpus != tree.given:  # A shim only sleeps, so it is not worth checking on.
            tree.pin(cpus, pinner, members=False)
        return stale
