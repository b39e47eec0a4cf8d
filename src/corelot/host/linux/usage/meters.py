"""What a cgroup or a process tree uses. One that has not run costs a single reading."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from corelot.advise.usage import Usage
from corelot.host.enforcer import Meter
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup.files import listed
from corelot.host.linux.cgroup.hierarchies import (
    PRESSURE,
    UNIFIED,
    cgroups_of,
    find_hierarchies,
)
from corelot.host.linux.usage.numa_locality import counted_by_node, mapped_by_node
from corelot.host.linux.usage.run_queue import THREADS_PER_READING, ThreadWaits

_STALE_SECONDS = 10.0  # A mean over longer says little about now.
_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")


def cgroup_meter(folders: Mapping[str, str]) -> Meter:
    """`folders` are those of one cgroup, by hierarchy."""
    if UNIFIED in folders:
        return _Meter(_Version2(folders[UNIFIED]), folders[UNIFIED])
    return _Meter(_Version1(folders), folders.get(PRESSURE))


def tree_meter(pids: Callable[[], Sequence[int]]) -> Meter:
    return _Meter(_Tree(pids))


def threads_meter(threads: Sequence[int]) -> Meter:
    """It has no memory to tell."""
    return _Meter(_Threads(threads))


def resting_meter() -> Meter:
    """That of a unit which does not run."""
    return _Meter(_Threads(()))


def meter_of_cgroup(path: str) -> Meter:
    """`path` leads from where the hierarchies are mounted."""
    return cgroup_meter({k: f"{h.mount}/{path.strip('/')}" for k, h in find_hierarchies().items()})


def meter_of_pid(pid: int) -> Meter:
    """Meter the cgroup of a process if an agent made that for it, or else its descendants."""
    folders = cgroups_of(pid)
    # The leaf of an instance ends in its index. A process whose parent is in it was born there.
    leaf = folders.get("cpuset") or folders.get(UNIFIED, "")
    if "/corelot-" in leaf and leaf.rpartition(".")[2].isdigit():
        found = procfs.stat(pid)
        members = pseudofs.read_or_empty(f"{leaf}/cgroup.procs").split()
        if found and str(found.parent) not in members:
            return cgroup_meter(folders)
    return tree_meter(lambda: procfs.descendants(pid))


class _Source(Protocol):
    """Times are totals in seconds."""

    def cpu(self) -> float: ...
    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]: ...
    def throttled(self) -> float: ...
    def stalled(self) -> float | None: ...
    def threads(self) -> list[int]: ...
    def memory(self) -> int: ...
    def pids(self) -> Sequence[int]: ...
    def memory_by_node(self) -> Mapping[int, int]:
        """Return nothing if no cgroup counts it."""


class _Meter:
    def __init__(self, source: _Source, pressure: str | None = None) -> None:
        """`pressure` is the version 2 cgroup that has its pressure files."""
        self._stall_files = [f"{pressure}/{kind}.pressure" for kind in ("io", "memory") if pressure]
        self._stalls = [0.0] * len(self._stall_files)
        self._source, self._waits = source, ThreadWaits()
        self._time: float | None = None
        self._cpu, self._throttled = -1.0, 0.0
        self._stalled: float | None = None
        self._asleep, self._was_stalled = Usage(), False
        self._mapped: tuple[float, Mapping[int, int]] | None = None

    def read(self, now: float) -> Usage | None:
        since, self._time = self._time, now
        try:
            cpu = self._source.cpu()
            is_asleep = cpu == self._cpu and not self._was_stalled  # Or it may be stalled still.
            usage = self._asleep if is_asleep else self._awake(cpu, since or now - 1, now)
            self._was_stalled = usage.is_stalled
        except (OSError, ValueError, KeyError):  # It is going, or has gone.
            self._time = None
            return None
        return usage if since is not None and now - since <= _STALE_SECONDS else None

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float] | None:
        with suppress(OSError):
            return self._source.cpu_clock(stack)
        return None

    def memory_by_node(self, now: float) -> Mapping[int, int]:
        """Return the bytes of `Usage.memory` that are on each NUMA node."""
        with suppress(OSError):
            if counted := self._source.memory_by_node():
                return counted
            if not self._mapped or now - self._mapped[0] > _STALE_SECONDS:  # It is slow to read.
                self._mapped = now, mapped_by_node(self._source.pids())
            return self._mapped[1]
        return {}

    def _awake(self, cpu: float, since: float, now: float) -> Usage:
        source, seconds = self._source, now - since
        throttled, stalled, threads = source.throttled(), source.stalled(), source.threads()
        use = max(cpu - self._cpu, 0) / seconds
        held = (throttled - self._throttled) / seconds
        wait = None
        if stalled is None or len(threads) <= THREADS_PER_READING:
            wait = self._waits.read(threads, since, now)
        if wait is None and stalled is not None and self._stalled is not None:
            wait = (stalled - self._stalled) / seconds * max(use, 1)  # A mean over its busy CPUs.
        self._cpu, self._throttled, self._stalled = cpu, throttled, stalled
        self._asleep = Usage(memory=source.memory())
        # What waits behind its own quota would gain nothing from more CPUs.
        wait = 0.0 if held else wait or 0.0
        before, self._stalls = self._stalls, [_some_stalled(f) or 0.0 for f in self._stall_files]
        stalls = (min((b - a) / seconds, 1.0) for a, b in zip(before, self._stalls, strict=True))
        return Usage(use, wait, held, self._asleep.memory, *stalls)


class _Version2:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def cpu(self) -> float:
        return int(pseudofs.read(f"{self._folder}/cpu.stat").split(None, 2)[1]) / 1e6

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]:
        file = _kept_open(f"{self._folder}/cpu.stat", stack)
        return lambda: int(os.pread(file, 64, 0).split()[1]) / 1e6

    def throttled(self) -> float:
        return pseudofs.read_counters(f"{self._folder}/cpu.stat").get("throttled_usec", 0) / 1e6

    def stalled(self) -> float | None:
        return _some_stalled(f"{self._folder}/cpu.pressure")

    def threads(self) -> list[int]:
        return listed(self._folder, "cgroup.threads")

    def memory(self) -> int:
        if counters := pseudofs.read_counters(f"{self._folder}/memory.stat"):
            return counters["anon"] + counters["shmem"]
        return _resident(self.pids())

    def pids(self) -> list[int]:
        return listed(self._folder, "cgroup.procs")

    def memory_by_node(self) -> Mapping[int, int]:
        return counted_by_node(self._folder, ("anon ", "shmem "))


class _Version1:
    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders
        self._any = folders.get("cpuacct") or folders["cpuset"]
        self._tree = _Tree(lambda: listed(self._any, "cgroup.procs"))

    def cpu(self) -> float:
        if "cpuacct" not in self._folders:
            return self._tree.cpu()
        return int(pseudofs.read(f"{self._any}/cpuacct.usage")) / 1e9

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]:
        if "cpuacct" not in self._folders:
            return self._tree.cpu_clock(stack)
        file = _kept_open(f"{self._any}/cpuacct.usage", stack)
        return lambda: int(os.pread(file, 64, 0)) / 1e9

    def throttled(self) -> float:
        return self._counters("cpu", "cpu.stat").get("throttled_time", 0) / 1e9

    def stalled(self) -> None:
        return None

    def threads(self) -> list[int]:
        return listed(self._any, "tasks")

    def memory(self) -> int:
        if counters := self._counters("memory", "memory.stat"):
            return counters["total_rss"] + counters.get("total_shmem", 0)
        return self._tree.memory()

    def pids(self) -> Sequence[int]:
        return self._tree.pids()

    def memory_by_node(self) -> Mapping[int, int]:
        folder = self._folders.get("memory")
        return counted_by_node(folder, ("hierarchical_anon=",), _PAGE) if folder else {}

    def _counters(self, controller: str, file: str) -> dict[str, int]:
        folder = self._folders.get(controller)
        return pseudofs.read_counters(f"{folder}/{file}") if folder else {}


class _Tree:
    def __init__(self, pids: Callable[[], Sequence[int]]) -> None:
        self.pids = pids
        self._times: dict[int, tuple[float, float]] = {}
        """The CPU time of each process, and of the children that it has waited for."""

    def cpu(self) -> float:
        before, self._times = self._times, {}
        for pid in self.pids():
            with suppress(OSError, IndexError):
                own = _process_seconds(pid)
                slept = pid in before and before[pid][0] == own
                self._times[pid] = before[pid] if slept else (own, _reaped(pid))
        if not self._times:
            raise ProcessLookupError
        return sum(map(sum, self._times.values()))

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]:
        """It knows only the processes that there are now."""
        pids = list(self.pids())
        return lambda: sum(map(_process_seconds, pids))

    def throttled(self) -> float:
        return 0.0

    def stalled(self) -> None:
        return None

    def threads(self) -> list[int]:
        return [thread for pid in self._times for thread in procfs.threads(pid)]

    def memory(self) -> int:
        return _resident(self.pids())

    def memory_by_node(self) -> Mapping[int, int]:
        return {}


class _Threads:
    def __init__(self, threads: Sequence[int]) -> None:
        self._threads = list(threads)

    def cpu(self) -> float:
        return (
            sum(int(pseudofs.read(f"/proc/{t}/schedstat").split()[0]) for t in self._threads) / 1e9
        )

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float]:
        return self.cpu

    def throttled(self) -> float:
        return 0.0

    def stalled(self) -> None:
        return None

    def threads(self) -> list[int]:
        return self._threads

    def memory(self) -> int:
        return 0

    def pids(self) -> Sequence[int]:
        return ()

    def memory_by_node(self) -> Mapping[int, int]:
        return {}


def _kept_open(path: str, stack: ExitStack) -> int:
    stack.callback(os.close, file := os.open(path, os.O_RDONLY))
    return file


def _process_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) makes the id.


def _some_stalled(file: str) -> float | None:
    some = pseudofs.read_or_empty(file).partition("\n")[0]
    return int(some.rpartition("=")[2]) / 1e6 if some else None


def _reaped(pid: int) -> float:
    fields = pseudofs.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / _TICKS


def _resident(pids: Sequence[int]) -> int:
    """Without a cgroup only anonymous memory can be told apart cheaply."""
    rows = filter(None, (pseudofs.read_or_empty(f"/proc/{pid}/statm").split() for pid in pids))
    return sum(int(row[1]) - int(row[2]) for row in rows) * _PAGE
