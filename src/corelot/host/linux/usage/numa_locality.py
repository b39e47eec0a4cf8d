"""Where a workload's threads and memory really are."""

import re
from collections import Counter
from collections.abc import Sequence

from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup.hierarchies import UNIFIED, parse_hierarchies
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import KIB
from corelot.model.topology import Topology

_MOST_THREADS, _MOST_MAPS = 256, 4  # More than these are sampled.
_ON_NODE = re.compile(r"\bN([0-9]+)=([0-9]+)")
_PAGE_SIZE = re.compile(r"kernelpagesize_kB=([0-9]+)")
_MAPPED = ("anon ", "file_mapped ", "hierarchical_anon=")
_LAST_CPU = 36  # Among the fields of /proc/PID/stat after the name.


def allowed_cpus(pids: Sequence[int]) -> CpuSet:
    return CpuSet.union(mask for pid in pids for _, mask in procfs.thread_masks(pid))


def remote_share(pids: Sequence[int], topology: Topology) -> float | None:
    """Return the share of its memory that is on another NUMA node, for the average thread."""
    if len(topology.numa) < 2:
        return 0.0
    threads = _some([thread for pid in pids for thread in procfs.threads(pid)], _MOST_THREADS)
    cpus = [int(found[_LAST_CPU]) for found in map(procfs.stat_fields, threads) if found]
    running = Counter(node.id for cpu in cpus for node in topology.numa if cpu in node.cpus)
    memory = _of_cgroups(pids) or sum(map(_of_process, _some(pids, _MOST_MAPS)), Counter())
    if not running or not memory.total():
        return None
    local = sum(count * memory[node] for node, count in running.items())
    return 1 - local / (running.total() * memory.total())


def counted_by_node(cgroup: str, kinds: tuple[str, ...], unit: int = 1) -> Counter[int]:
    """Sum the lines of a cgroup's `memory.numa_stat` that begin with one of `kinds`."""
    found: Counter[int] = Counter()
    for line in pseudofs.read_or_empty(f"{cgroup}/memory.numa_stat").splitlines():
        if line.startswith(kinds):
            found.update(_by_node(line, unit))
    return found


def mapped_by_node(pids: Sequence[int]) -> dict[int, int]:
    """Return the anonymous bytes on each node, judging by the largest of the processes."""
    sizes = {}
    for pid in pids:
        if row := pseudofs.read_or_empty(f"/proc/{pid}/statm").split():
            sizes[pid] = int(row[1]) - int(row[2])
    largest = sorted(sizes, key=sizes.__getitem__)[-_MOST_MAPS:]
    scale = sum(sizes.values()) / max(sum(sizes[pid] for pid in largest), 1)
    found = sum((_of_process(pid, anonymous=True) for pid in largest), Counter())
    return {node: round(kib * KIB * scale) for node, kib in found.items()}


def _of_cgroups(pids: Sequence[int]) -> Counter[int]:
    """Prefer these counters: to read numa_maps walks the page tables, and holds their lock."""
    mounted = pseudofs.read_or_empty("/proc/self/mountinfo").splitlines()
    mounts = "\n".join(line for line in mounted if " - cgroup" in line)
    found: Counter[int] = Counter()
    # A slice has one for each unit in it.
    for cgroups in {
        pseudofs.read_or_empty(f"/proc/{p}/cgroup") for p in _some(pids, _MOST_THREADS)
    }:
        hierarchies = parse_hierarchies(mounts, cgroups)
        if hierarchy := hierarchies.get("memory") or hierarchies.get(UNIFIED):
            inside = pseudofs.read_or_empty(f"{hierarchy.own}/cgroup.procs").split()
            if not set(map(int, inside)).issubset(pids):  # It shares the cgroup with strangers.
                return Counter()
            found += counted_by_node(hierarchy.own, _MAPPED)
    return found


def _of_process(pid: int, *, anonymous: bool = False) -> Counter[int]:
    total: Counter[int] = Counter()
    for line in pseudofs.read_or_empty(f"/proc/{pid}/numa_maps").splitlines():
        if anonymous and (" anon=" not in line or " file=" in line):
            continue
        if size := _PAGE_SIZE.search(line):
            total.update(_by_node(line, int(size[1])))
    return total


def _by_node(line: str, unit: int = 1) -> Counter[int]:
    return Counter({int(node): int(count) * unit for node, count in _ON_NODE.findall(line)})


def _some(items: Sequence[int], most: int) -> Sequence[int]:
    return items[:: -(-len(items) // most) or 1]
