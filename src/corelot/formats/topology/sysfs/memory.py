"""NUMA nodes, memory and huge pages from sysfs and /proc/meminfo."""

import re
from collections.abc import Mapping

from corelot.formats.topology.normalise import parse_number
from corelot.formats.topology.sysfs.files import HUGEPAGES, MEMINFO, NODES, SysfsFiles
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import InputError
from corelot.model.quantity import KIB
from corelot.model.topology import NumaNode

_MEMINFO_LINE = re.compile(r"\b(MemTotal|HugePages_Total|Hugepagesize):[ \t]*(\S*)( kB)?")
_HUGEPAGE_FOLDER = re.compile(r"hugepages-([1-9][0-9]{0,11})kB")


def read_machine_memory(files: SysfsFiles) -> tuple[int | None, dict[int, int]]:
    """Return the whole machine's bytes of memory, and of huge pages by page size."""
    meminfo = _meminfo(files, MEMINFO)
    return meminfo.get("MemTotal"), _hugepages(files, HUGEPAGES, meminfo)


def read_nodes(files: SysfsFiles, online: CpuSet) -> list[NumaNode]:
    ids = files.numbered(NODES, "node")
    default_page_size = _meminfo(files, MEMINFO).get("Hugepagesize", 0)
    nodes = []
    for node in ids:
        folder = f"{NODES}/node{node}"
        meminfo = {"Hugepagesize": default_page_size} | _meminfo(files, f"{folder}/meminfo")
        nodes.append(
            NumaNode(
                id=node,
                cpus=(files.cpuset(folder, "cpulist", "cpumap") or EMPTY) & online,
                memory=meminfo.get("MemTotal"),
                hugepages=_hugepages(files, f"{folder}/hugepages", meminfo),
                distances=_distances(files, f"{folder}/distance", ids),
            )
        )
    return nodes


def _meminfo(files: SysfsFiles, path: str) -> dict[str, int]:
    return files.parsed(path, _parse_meminfo) or {}


def _parse_meminfo(text: str) -> dict[str, int]:
    """Return the lines that matter here, with sizes in bytes."""
    values = {
        key: parse_number(number) * (KIB if unit else 1)
        for key, number, unit in _MEMINFO_LINE.findall(text)
    }
    if "MemTotal" not in values:
        raise InputError("it has no MemTotal line")
    return values


def _hugepages(files: SysfsFiles, folder: str, meminfo: Mapping[str, int]) -> dict[int, int]:
    counts = {
        int(found[1]) * KIB: files.number(f"{folder}/{name}/nr_hugepages")
        for name in files.names(folder)
        if (found := _HUGEPAGE_FOLDER.fullmatch(name))
    }
    if not counts:
        # meminfo counts pages of the default size only, so it is the second choice.
        counts = {meminfo.get("Hugepagesize", 0): meminfo.get("HugePages_Total")}
    return {size: size * count for size, count in sorted(counts.items()) if size and count}


def _distances(files: SysfsFiles, path: str, nodes: NumaSet) -> dict[int, int]:
    row = files.parsed(path, lambda text: [parse_number(word) for word in text.split()]) or []
    # The row names no nodes. It has a column for each one that was online when it was read.
    columns = nodes if len(row) == len(nodes) else files.cpulist(f"{NODES}/possible") or EMPTY
    if len(row) != len(columns):
        return {}
    return {node: distance for node, distance in zip(columns, row, strict=True) if node in nodes}
