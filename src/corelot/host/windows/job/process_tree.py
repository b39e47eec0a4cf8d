"""One instance's processes: its shim, and the job in which that runs the command."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress

from corelot.advise.usage import Usage
from corelot.host.enforcer import ProcessId
from corelot.host.windows import processes, win32
from corelot.host.windows.job.affinity import Pinner
from corelot.host.windows.job.job_object import IDLE_PRIORITY, NORMAL_PRIORITY, Job
from corelot.host.windows.win32 import Win32Error
from corelot.model.cpuset import EMPTY, CpuSet

_MOST_PASSES = 4  # Processes that are born during a pass escape it.
_STALE_SECONDS = 10.0


class ProcessTree:
    """The agent is one too, with no job: what it starts could never have other CPUs than that."""

    def __init__(self, shim: ProcessId, job: Job | None) -> None:
        self.shim, self.job = shim, job
        self.given = EMPTY
        """The CPUs that it was last pinned to."""
        self._suspended: set[int] = set()
        self._anchors: set[int] = set()

    def pids(self) -> list[int]:
        shim = [self.shim.pid] if processes.is_alive(self.shim) else []
        return shim + (self.job.pids() if self.job else [])

    def pin(self, cpus: CpuSet, pinner: Pinner, *, members: bool) -> bool:
        """Pin the shim and perhaps the members, one by one. Tell whether anything changed."""
        changed = False
        if shim := processes.open_process(self.shim, processes.SET):
            with win32.closing(shim):
                changed = self._pin_one(pinner, self.shim.pid, shim, cpus)
        for _ in range(_MOST_PASSES if members else 0):
            moved = [self._pin_one(pinner, *each, cpus) for each in self._members(processes.SET)]
            if not any(moved):
                break
            changed = True
        self.given = cpus
        return changed

    def lower(self) -> bool:
        return self.job is not None and set_idle(self.job, True)

    def meter(self) -> "JobsMeter":
        return JobsMeter(lambda: [("", self.job)] if self.job else [])

    def pause(self) -> bool:
        """Suspensions add up, so each process gets only one."""
        self._suspended &= set(self.pids())
        before = len(self._suspended)
        for _ in range(_MOST_PASSES):
            known = len(self._suspended)
            for pid, process in self._members(processes.SUSPEND):
                if pid not in self._suspended:
                    with suppress(Win32Error):  # It is ending.
                        win32.call_native("NtSuspendProcess", process)
                        self._suspended.add(pid)
            if len(self._suspended) == known:
                break
        return len(self._suspended) > before

    def resume(self, *, everything: bool = False) -> None:
        if everything or self._suspended:
            for pid, process in self._members(processes.SUSPEND):
                if everything or pid in self._suspended:
                    with suppress(Win32Error):
                        win32.call_native("NtResumeProcess", process)
        self._suspended.clear()

    def keep_name(self) -> None:
        """What outlives its shim has to hold the job's name itself, for the next agent."""
        if self.job and not processes.is_alive(self.shim):
            self._anchors &= set(self.job.pids())
            for pid, process in self._members(processes.DUPLICATE):
                if pid not in self._anchors:
                    with suppress(Win32Error):
                        self.job.anchor_in(process)
                        self._anchors.add(pid)

    def kill(self) -> None:
        processes.kill(self.shim)  # First, or it might yet start the command.
        if self.job:
            self.job.terminate()

    def close(self) -> None:
        if self.job:
            self.job.close()
            self.job = None

    def _members(self, rights: int) -> Iterator[tuple[int, int]]:
        return self.job.members(rights) if self.job else iter(())

    def _pin_one(self, pinner: Pinner, pid: int, process: int, cpus: CpuSet) -> bool:
        try:
            return pinner.pin(pid, process, cpus, self.given)
        except Win32Error:
            if pid in self.pids():
                raise
            return False


def set_idle(job: Job, idle: bool) -> bool:
    """Give each member idle priority, or take that away. Tell whether anything changed."""
    changed = False
    for _, process in job.members(processes.SET):
        with suppress(Win32Error):  # It is ending.
            if (win32.call("GetPriorityClass", process) == IDLE_PRIORITY) != idle:
                win32.call("SetPriorityClass", process, IDLE_PRIORITY if idle else NORMAL_PRIORITY)
                changed = True
    return changed


class JobsMeter:
    """Windows does not tell how long a job waited for a CPU, or was throttled."""

    def __init__(self, jobs: Callable[[], Iterable[tuple[str, Job]]]) -> None:
        """`jobs` gives those that there are now, each with a key."""
        self._jobs = jobs
        self._last: tuple[float, dict[str, float]] | None = None

    def read(self, now: float) -> Usage | None:
        used, memory = {}, 0
        try:
            for key, job in self._jobs():
                used[key] = job.cpu_seconds()
                memory += sum(processes.private_memory(each) for _, each in job.members(0))
        except Win32Error:
            return None
        last, self._last = self._last, (now, used)
        if not used or last is None or not 0 < now - last[0] <= _STALE_SECONDS:
            return None
        seconds = sum(total - last[1].get(key, total) for key, total in used.items())
        return Usage(seconds / (now - last[0]), memory=memory)

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]:
        return lambda: sum(job.cpu_seconds() for _, job in self._jobs())
