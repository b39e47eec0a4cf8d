"""This machine, as Windows describes it."""

import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from corelot.formats.topology.windows import Capture, read_windows
from corelot.formats.topology.windows_groups import GROUP_SIZE
from corelot.host.windows import win32
from corelot.host.windows.job.job_object import Job
from corelot.host.windows.win32 import Win32Error
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.topology import Topology

_ALL = 0xFFFF  # Kinds of record, or groups.
_MEMORY_STATUS = struct.Struct("<I4xQQ40x")  # Its own size, the total, and what is available.
_PROCESSOR_TIMES, _IDLE_TIME = 8, struct.Struct("<Q40x")
_BOOTS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management\PrefetchParameters"


class LiveMachine:
    """The counts of CPUs and bytes tell whether the machine is worth reading again."""

    def __init__(self) -> None:
        self._whole: tuple[object, Topology] | None = None
        self._part: tuple[Topology, CpuSet, NumaSet, Topology] | None = None

    def whole(self) -> Topology:
        size = cpu_count(), free_memory_and_total()[1]
        if self._whole is None or self._whole[0] != size:
            self._whole = size, read_windows(capture())
        return self._whole[1]

    def topology(self, cpus: CpuSet, nodes: NumaSet) -> Topology:
        whole = self.whole()
        if self._part is None or self._part[:3] != (whole, cpus, nodes):
            self._part = whole, cpus, nodes, whole.restricted_to(cpus, nodes)
        return self._part[3]

    def permitted(self) -> tuple[CpuSet, NumaSet]:
        """A job cannot have more CPUs than the one around it, so ours bounds them all."""
        whole, around = self.whole(), EMPTY
        with suppress(Win32Error):
            around = Job.around_us().affinity()
        return whole.cpus & around or whole.cpus, NumaSet.of(node.id for node in whole.numa)


def capture() -> Capture:
    records = _records()
    nodes = [node.id for node in read_windows(Capture(records)).numa]
    return Capture(records, free_memory_and_total()[1], free_memory(nodes))


def cpu_count() -> int:
    return win32.call("GetActiveProcessorCount", _ALL)


def free_memory_and_total() -> tuple[int, int]:
    """Return the bytes that are available, and of how many."""
    status = win32.buffer(_MEMORY_STATUS.pack(_MEMORY_STATUS.size, 0, 0))
    win32.call("GlobalMemoryStatusEx", status)
    _, total, available = _MEMORY_STATUS.unpack(status.raw)
    return available, total


def free_memory(nodes: Iterable[int]) -> dict[int, int]:
    """Return the bytes by node, or nothing where Windows does not tell."""
    try:
        return {node: win32.fetch("GetNumaAvailableMemoryNodeEx", node) for node in nodes}
    except Win32Error:
        return {}


def unused_seconds() -> dict[int, float]:
    found, groups = {}, win32.group_count()
    for group in range(groups):
        times, size = win32.buffer(GROUP_SIZE * _IDLE_TIME.size), win32.buffer(4)
        answer = times, win32.call("GetActiveProcessorCount", group) * _IDLE_TIME.size, size
        if groups == 1:
            win32.call_native("NtQuerySystemInformation", _PROCESSOR_TIMES, *answer)
        else:
            asked = win32.buffer(struct.pack("<H", group))
            win32.call_native("NtQuerySystemInformationEx", _PROCESSOR_TIMES, asked, 2, *answer)
        for bit, (idle,) in enumerate(_IDLE_TIME.iter_unpack(times.raw[: win32.number(size)])):
            found[group * GROUP_SIZE + bit] = idle / win32.TICKS_PER_SECOND
    return found


def boot_id() -> str:
    """To miss a reboot is safe: start times are dates, so the old processes are seen to be gone."""
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _BOOTS) as key:
            return f"boot {winreg.QueryValueEx(key, 'BootId')[0]}"
    return "uncounted"


def _records() -> bytes:
    size, records = win32.buffer(4), None
    while True:  # The machine can grow between the call that measures and the one that reads.
        try:
            win32.call("GetLogicalProcessorInformationEx", _ALL, records, size)
            return records.raw[: win32.number(size)] if records else b""
        except Win32Error as error:
            if error.code != win32.INSUFFICIENT_BUFFER:
                raise
        records = win32.buffer(win32.number(size))
