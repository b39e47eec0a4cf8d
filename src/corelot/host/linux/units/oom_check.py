"""The settings with which the kernel would kill a running unit for lack of memory."""

import re

from corelot.host.linux import pseudofs
from corelot.host.linux.units.properties import MEMORY, NODES, Properties
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.quantity import KIB, format_bytes

_NODE_FOLDERS = "/sys/devices/system/node"
_HELD = ("anon", "shmem")  # The rest is mostly cache, which the kernel can drop.
_ON_NODE = re.compile(r"\bN([0-9]+)=([0-9]+)")
_OBTAINABLE = re.compile(r" (?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +([0-9]+)")


def fatal(cgroup: str, wanted: Properties, node_folders: str = _NODE_FOLDERS) -> dict[str, str]:
    """Return why, by property."""
    found = {}
    counters = pseudofs.read_counters(f"{cgroup}/memory.stat")
    held = sum(counters.get(kind, 0) for kind in _HELD)
    held += int(pseudofs.read_or_empty(f"{cgroup}/memory.swap.current") or 0)
    if held > wanted.get(MEMORY, held):
        limit = format_bytes(wanted[MEMORY])
        found[MEMORY] = f"it held {format_bytes(held)}, so {limit} would kill it; raise the limit"
    nodes = NumaSet(wanted.get(NODES, 0))
    if nodes and nodes != CpuSet.parse(pseudofs.read_or_empty(f"{cgroup}/cpuset.mems")):
        outside, room = _held_outside(cgroup, nodes), _room_on(nodes, node_folders)
        if outside > room:
            found[NODES] = (
                f"it held {format_bytes(outside)} outside NUMA node {nodes}, which had room for "
                f"{format_bytes(room)}; set `memory` to what it uses, or remove the binding"
            )
    return found


def _held_outside(cgroup: str, nodes: NumaSet) -> int:
    lines = pseudofs.read_or_empty(f"{cgroup}/memory.numa_stat").splitlines()
    held = (line for line in lines if line.partition(" ")[0] in _HELD)
    return sum(int(n) for line in held for at, n in _ON_NODE.findall(line) if int(at) not in nodes)


def _room_on(nodes: NumaSet, folders: str) -> int:
    texts = (pseudofs.read_or_empty(f"{folders}/node{node}/meminfo") for node in nodes)
    return sum(int(size) * KIB for text in texts for size in _OBTAINABLE.findall(text))
