"""What the machine as a whole has left: memory, and idle CPU time."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import KIB

_NODES = "/sys/devices/system/node"
_MEMINFO, _ZONEINFO, _ARCSTATS = "/proc/meminfo", "/proc/zoneinfo", "/proc/spl/kstat/zfs/arcstats"
_ACCOUNTED = "MemFree", "Active", "Inactive", "Unevictable", "SReclaimable", "PageTables"
_ZONE_PAGES = re.compile(r"^ +(boost|low|high|managed) +([0-9]+)$", re.MULTILINE)
_PROTECTION = re.compile(r"protection: \(([0-9, ]+)\)")
_WATERMARK_SECONDS = 60
_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# The limit and the use, and the prefix of the counters that include the groups below.
_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class FreeMemory:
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
    def of_this_process(cls) -> "FreeMemory":
        hierarchies = find_hierarchies()
        found = hierarchies.get("memory") or hierarchies.get(UNIFIED)
        return cls(found.own if found else None)

    def read(self) -> tuple[int, int] | None:
        """Return the bytes that are available, and of how many."""
        words = pseudofs.read_or_empty(_MEMINFO).split(None, 9)
        if "MemAvailable:" not in words:
            return None
        total = int(words[1]) * KIB
        available = int(words[words.index("MemAvailable:") + 1]) * KIB + _shrinkable_arc()
        rooms = [(min(available, total), total)]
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


def stolen_seconds() -> float:
    """Return the CPU time that a hypervisor has taken away from all CPUs."""
    columns = pseudofs.read_or_empty("/proc/stat").split(None, 9)
    return int(columns[8]) / _TICKS if columns else 0.0


def numa_memory() -> dict[int, tuple[int, int]]:
    """Return the bytes that are available on each NUMA node, and of how many.

    The kernel gives `MemAvailable` only for the machine, so this does the same sum for a node.
    """
    nodes = CpuSet.parse(pseudofs.read_or_empty(f"{_NODES}/has_memory"))
    sizes = {node: _meminfo(node) for node in nodes}
    arc, watermarks = _arc_by_node(sizes), _watermarks(int(time.monotonic() / _WATERMARK_SECONDS))
    found = {}
    for node, size in sizes.items():
        reserve, low = watermarks.get(node, (0, 0))
        caches = size["Active(file)"] + size["Inactive(file)"], size["SReclaimable"]
        spare = sum(cache - min(cache // 2, low) for cache in caches) + arc.get(node, 0)
        found[node] = max(size["MemFree"] - reserve + spare, 0), size["MemTotal"]
    return found


def _meminfo(node: int) -> Counter[str]:
    rows = map(str.split, pseudofs.read_or_empty(f"{_NODES}/node{node}/meminfo").splitlines())
    return Counter({row[2].rstrip(":"): int(row[3]) * KIB for row in rows if row[-1:] == ["kB"]})


@lru_cache(maxsize=1)  # The file lists every CPU in every zone, so it is read once in a period.
def _watermarks(_period: int) -> dict[int, tuple[int, int]]:
    """Return the free bytes that the kernel keeps back on each node, and its low watermark."""
    found: dict[int, tuple[int, int]] = {}
    for zone in f"\n{pseudofs.read_or_empty(_ZONEINFO)}".split("\nNode ")[1:]:
        pages = Counter({key: int(count) for key, count in _ZONE_PAGES.findall(zone)})
        listed = _PROTECTION.search(zone)
        protection = max(map(int, listed[1].split(","))) if listed else 0
        reserve = min(pages["high"] - pages["boost"] + protection, pages["managed"])
        before = found.get(node := int(zone.partition(",")[0]), (0, 0))
        found[node] = before[0] + reserve * _PAGE, before[1] + pages["low"] * _PAGE
    return found


def _shrinkable_arc() -> int:
    """ZFS gives its cache back down to `c_min`, but the kernel counts all of it as in use."""
    rows = map(str.split, pseudofs.read_or_empty(_ARCSTATS).splitlines())
    stats = {row[0]: int(row[2]) for row in rows if row[:1] in (["size"], ["c_min"])}
    return max(stats.get("size", 0) - stats.get("c_min", 0), 0)


def _arc_by_node(sizes: Mapping[int, Counter[str]]) -> dict[int, int]:
    """ZFS does not say where its cache is. It is among the pages that no counter accounts for."""
    if not (arc := _shrinkable_arc()):
        return {}
    unexplained = {
        node: max(size["MemTotal"] - sum(size[k] for k in _ACCOUNTED) - _huge_bytes(node), 0)
        for node, size in sizes.items()
    }
    total = max(sum(unexplained.values()), arc)
    return {node: arc * part // total for node, part in unexplained.items()}


def _huge_bytes(node: int) -> int:
    return sum(
        int(pseudofs.read_or_empty(f"{folder}/nr_hugepages") or 0) * int(folder.name[10:-2]) * KIB
        for folder in Path(f"{_NODES}/node{node}/hugepages").glob("hugepages-*kB")
    )
