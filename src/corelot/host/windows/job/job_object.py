"""A Job Object: a process tree that cannot be left, and the limits on it."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from corelot.formats.topology import windows_groups as groups
from corelot.host.windows import win32
from corelot.host.windows.win32 import Win32Error
from corelot.model.cpuset import CpuSet

KILLED = 137  # The status that a killed process has on Linux.
IDLE_PRIORITY, NORMAL_PRIORITY = 0x40, 0x20
WHOLE_MACHINE = 10_000  # The CPU rate of all CPUs in all groups.

_ACCOUNTING, _PROCESS_IDS, _LIMITS, _AFFINITY, _RATE = 1, 3, 9, 14, 15
_ALL_RIGHTS, _RIGHT_TO_QUERY, _RIGHT_TO_QUERY_PROCESS = 0x1F001F, 0x4, 0x400
_TIMES = struct.Struct("<QQ32x")
_FLAGS_PRIORITY_MEMORY = struct.Struct("<16xI36xI60xQ16x")
_LIMITS_PRIORITY, _LIMITS_MEMORY = 0x20, 0x200
_FLAGS_AND_RATE, _HARD_CAP = struct.Struct("<II"), 0x1 | 0x4
_PAGE, _FIRST_GUESS_AT_PROCESSES = 4096, 64


class JobLimits(NamedTuple):
    """The priority and the memory limit of a job."""

    idle: bool = False
    memory: int | None = None

    @classmethod
    def of(cls, *, idle: bool, memory: int | None) -> "JobLimits":
        """Windows keeps whole pages, and what is read back has to compare equal."""
        return cls(idle, memory and memory // _PAGE * _PAGE)


def rate_for(millicores: int, cpu_count: int) -> int:
    return min(max(millicores * 10 // cpu_count, 1), WHOLE_MACHINE)


def object_name(tree: str, part: str = "job") -> str:
    """It is global, so that an agent started from another logon finds it."""
    return f"Global\\corelot-{tree}-{part}"


class Job:
    """Closing it ends nothing. But its name lasts only while some process has a handle."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    @classmethod
    def create(cls, tree: str | None) -> "Job":
        handle, error = win32.invoke("CreateJobObjectW", [None, tree and object_name(tree)])
        if handle and error == win32.ALREADY_EXISTS:  # Whoever made it could change its limits.
            win32.close(handle)
            handle = 0
        if not handle:
            raise Win32Error("CreateJobObjectW", error)
        return cls(handle)

    @classmethod
    def open(cls, tree: str) -> "Job":
        return cls(win32.call("OpenJobObjectW", _ALL_RIGHTS, False, object_name(tree)))

    @classmethod
    def of_container(cls, container: str) -> "Job":
        """It can only be queried, and that takes the system's account. The name is hcsshim's."""
        path = f"\\Container_{container}"
        return cls(win32.open_native("NtOpenJobObject", _RIGHT_TO_QUERY, path))

    @classmethod
    def around_us(cls) -> "Job":
        """It can only be queried, and that fails if there is none."""
        return cls(0)

    def close(self) -> None:
        win32.close(self.handle)

    def anchor_in(self, process: int) -> None:
        """Give a process a handle, which keeps the name alive and cannot change the limits."""
        win32.give(self.handle, process, _RIGHT_TO_QUERY)

    def affinity(self) -> CpuSet:
        listed = self._query(_AFFINITY, win32.group_count() * groups.AFFINITY.size)
        return groups.cpus_of(groups.unpack_affinities(listed))

    def set_affinity(self, cpus: CpuSet) -> None:
        self._set(_AFFINITY, groups.pack_affinities(cpus))

    def rate(self) -> int | None:
        flags, rate = _FLAGS_AND_RATE.unpack(self._query(_RATE, _FLAGS_AND_RATE.size))
        return rate if flags & _HARD_CAP == _HARD_CAP else None

    def set_rate(self, rate: int | None) -> None:
        """The flags turn it off, since a rate of 0 is documented as invalid."""
        self._set(_RATE, _FLAGS_AND_RATE.pack(_HARD_CAP if rate else 0, rate or WHOLE_MACHINE))

    def limits(self) -> JobLimits:
        found = self._query(_LIMITS, _FLAGS_PRIORITY_MEMORY.size)
        flags, priority, memory = _FLAGS_PRIORITY_MEMORY.unpack(found)
        idle = bool(flags & _LIMITS_PRIORITY) and priority == IDLE_PRIORITY
        return JobLimits(idle, memory if flags & _LIMITS_MEMORY else None)

    def set_limits(self, limits: JobLimits) -> None:
        """This replaces all basic limits. The affinity counts among them, so set that again."""
        flags = _LIMITS_PRIORITY * limits.idle | _LIMITS_MEMORY * bool(limits.memory)
        priority, memory = IDLE_PRIORITY * limits.idle, limits.memory or 0
        self._set(_LIMITS, _FLAGS_PRIORITY_MEMORY.pack(flags, priority, memory))

    def cpu_seconds(self) -> float:
        """Processes that have ended count too."""
        user, kernel = _TIMES.unpack(self._query(_ACCOUNTING, _TIMES.size))
        return float(user + kernel) / win32.TICKS_PER_SECOND

    def pids(self) -> list[int]:
        room = _FIRST_GUESS_AT_PROCESSES
        while True:
            try:
                found = self._query(_PROCESS_IDS, 8 + 8 * room)
                assigned, listed = struct.unpack_from("<II", found)
                if listed < room or listed >= assigned:
                    return list(struct.unpack_from(f"<{listed}Q", found, 8))
            except Win32Error as error:
                if error.code != win32.MORE_DATA:
                    raise
            room *= 4

    def members(self, rights: int) -> Iterator[tuple[int, int]]:
        """Give the pid of each that can be opened, and a handle that is open until the next."""
        rights |= _RIGHT_TO_QUERY_PROCESS
        for pid in self.pids():
            if process := win32.invoke("OpenProcess", [rights, False, pid])[0]:
                with win32.closing(process):
                    if win32.fetch("IsProcessInJob", process, self.handle):  # Pids are reused.
                        yield pid, process

    def terminate(self) -> None:
        win32.call("TerminateJobObject", self.handle, KILLED)

    def _query(self, kind: int, size: int) -> bytes:
        found, length = win32.buffer(size), win32.buffer(4)
        win32.call("QueryInformationJobObject", self.handle, kind, found, size, length)
        return found.raw[: win32.number(length)] if kind == _AFFINITY else found.raw

    def _set(self, kind: int, content: bytes) -> None:
        win32.call(
            "SetInformationJobObject", self.handle, kind, win32.buffer(content), len(content)
        )
