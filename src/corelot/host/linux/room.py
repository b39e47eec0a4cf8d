"""What the machine as a whole has left: memory, and idle CPU time."""

import os
from pathlib import PurePosixPath

from corelot.host.linux import pseudofs
from corelot.host.linux.hierarchies import UNIFIED, find_hierarchies
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import KIB

_NODES = "/sys/devices/system/node"
_OBTAINABLE = "MemFree", "Active(file)", "Inactive(file)", "SReclaimable"
_TICKS = os.sysconf("SC_CLK_TCK")
# The limit and the use, and the prefix of the counters that include the groups below.
_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class MemoryRoom:
    """The machine's memory, or that of a cgroup above ours if its limit is nearer."""

    def __init__(self, cgroup: str | None) -> None:
        folders = [PurePosixPath(cgroup), *PurePosixPath(cgroup).parents] if cgroup else []
        self._above = [
            (f"{folder}/{limit}", f"{folder}/{use}", f"{folder}/memory.stat", prefix)
            for folder in folders
            for limit, use, prefix in _FILES
            if os.path.exists(f"{folder}/{limit}")
        ]

    @classmethod
    def of_this_process(cls) -> "MemoryRoom":
        hierarchies = find_hierarchies()
        found = hierarchies.get("memory") or hierarchies.get(UNIFIED)
        return cls(found.own if found else None)

    def read(self) -> tuple[int, int] | None:
        """Return the bytes that are available, and of how many."""
        words = pseudofs.read_or_empty("/proc/meminfo").split(None, 9)
        if "MemAvailable:" not in words:
            return None
        total = int(words[1]) * KIB
        rooms = [(int(words[words.index("MemAvailable:") + 1]) * KIB, total)]
        for limit_file, use_file, stat_file, prefix in self._above:
            limit = pseudofs.read_or_empty(limit_file)
            if limit.isdigit() and int(limit) < total:
                counters = pseudofs.read_counters(stat_file)
                cache = sum(counters.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                use = int(pseudofs.read_or_empty(use_file) or 0)
                rooms.append((max(int(limit) - use + cache, 0), int(limit)))
        return min(rooms, key=lambda room: room[0] / max(room[1], 1))


def unused_seconds() -> dict[int, float]:
    """Return for how long each CPU has been idle, or taken away by a hypervisor."""
    found = {}
    for line in pseudofs.read_or_empty("/proc/stat").split("\n")[1:]:
        if not line.startswith("cpu"):
            break
        name, _, _, _, idle, iowait, _, _, steal, *_ = line.split()
        found[int(name[3:])] = (int(idle) + int(iowait) + int(steal)) / _TICKS
    return found


def numa_memory() -> dict[int, tuple[int, int]]:
    """Return the bytes that are available on each NUMA node, and of how many."""
    found = {}
    for node in CpuSet.parse(pseudofs.read_or_empty(f"{_NODES}/has_memory")):
        rows = map(str.split, pseudofs.read_or_empty(f"{_NODES}/node{node}/meminfo").splitlines())
        sizes = {row[2].rstrip(":"): int(row[3]) * KIB for row in rows}
        found[node] = sum(sizes.get(kind, 0) for kind in _OBTAINABLE), sizes.get("MemTotal", 0)
    return found
