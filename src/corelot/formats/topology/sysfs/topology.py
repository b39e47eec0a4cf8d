"""Read a topology from Linux's sysfs, live or captured."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from corelot.formats.topology import normalise
from corelot.formats.topology.core_types import find_core_types
from corelot.formats.topology.normalise import errors_at, parse_number
from corelot.formats.topology.sysfs.clocks import read_clocks
from corelot.formats.topology.sysfs.devices import read_devices
from corelot.formats.topology.sysfs.file_tree import FileTree, FolderTree
from corelot.formats.topology.sysfs.files import CORE_KINDS, CPUS, NODES, RECAPTURE, TSC, SysfsFiles
from corelot.formats.topology.sysfs.memory import read_machine_memory, read_nodes
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import KHZ_PER_MHZ, Topology
from corelot.model.tsc import RATES, Tsc

MAX_REREADS = 3

# The present names, then the older ones. Despite its name, `core_siblings` is the socket.
_CORE_FILES = ("core_cpus_list", "thread_siblings_list", "core_cpus", "thread_siblings")
_SOCKET_FILES = ("package_cpus_list", "core_siblings_list", "package_cpus", "core_siblings")


def read_live() -> Topology:
    """Return the topology of this machine, whatever cpuset or affinity the caller has."""
    return read_sysfs(FolderTree(Path("/")))


def read_sysfs(tree: FileTree) -> Topology:
    """Return the topology in a tree that holds sys/ and perhaps proc/.

    If CPUs come or go during the read, it starts again. If they never settle, the result may
    be out of date, but its groups are still consistent.
    """
    files = SysfsFiles(tree)
    topology = _read(files, _online_cpus(files), live=tree.live)
    for _ in range(MAX_REREADS if tree.live else 0):
        online = _online_cpus(files)
        if online == topology.cpus:
            break
        topology = _read(files, online, live=True)
    return topology


def _parse_tsc(text: str) -> Tsc | None:
    hz, _, kind = text.partition(" ")
    return Tsc(rate, kind == "scalable") if (rate := parse_number(hz)) in RATES else None


def _read(files: SysfsFiles, online: CpuSet, *, live: bool) -> Topology:
    listed_cores = _siblings(files, online, _CORE_FILES, ("physical_package_id", "core_id"))
    listed_sockets = _siblings(files, online, _SOCKET_FILES, ("physical_package_id",))
    nodes = read_nodes(files, online)
    if not live:
        # In a copy this is damage. Live, it is two lists from before and after a change.
        with errors_at(files.describe(CPUS), RECAPTURE):
            normalise.refuse_crossing(listed_cores, "cores")
            normalise.refuse_crossing(listed_sockets, "sockets")
        with errors_at(files.describe(NODES), RECAPTURE):
            normalise.refuse_crossing((node.cpus for node in nodes), "NUMA nodes")

    cores = normalise.covering_cores(listed_cores, online)
    min_khz = _per_cpu(files, online, "cpufreq/cpuinfo_min_freq")
    max_khz = _per_cpu(files, online, "cpufreq/cpuinfo_max_freq")
    memory, hugepages = read_machine_memory(files)
    return Topology(
        cpus=online,
        cores=cores,
        sockets=normalise.covering_sockets(listed_sockets, online),
        llcs=normalise.last_level(_outer_caches(files, online)),
        # With `numa=fake`, several nodes list the same CPUs.
        numa=normalise.disjoint_nodes(sorted(nodes, key=lambda node: len(node.cpus))),
        core_types=find_core_types(
            cores,
            labelled=[files.cpulist(f"{kind}/cpus") or EMPTY for kind in CORE_KINDS],
            speeds=[_per_cpu(files, online, "cpu_capacity"), max_khz],
        ),
        offline=(files.cpulist(f"{CPUS}/present") or files.numbered(CPUS, "cpu")) - online,
        tsc=files.parsed(TSC, _parse_tsc),
        isolated=(files.cpulist(f"{CPUS}/isolated") or EMPTY) & online,
        memory=memory,
        hugepages=hugepages,
        mhz=(min(min_khz.values()) // KHZ_PER_MHZ, max(max_khz.values()) // KHZ_PER_MHZ)
        if min_khz and max_khz
        else None,
        clocks=read_clocks(files, online, min_khz, max_khz),
        devices=read_devices(files),
    )


def _online_cpus(files: SysfsFiles) -> CpuSet:
    listed = files.cpulist(f"{CPUS}/online") or files.numbered(CPUS, "cpu")
    online = CpuSet.of(cpu for cpu in listed if files.text(f"{CPUS}/cpu{cpu}/online") != "0")
    if not online:
        raise InputError(f"{files.describe(CPUS)}: no CPU is online; {RECAPTURE}")
    # A CPU on its way down loses its topology folder before it leaves the list. Some sandboxes
    # show that folder for no CPU at all.
    return CpuSet.of(cpu for cpu in online if files.names(f"{CPUS}/cpu{cpu}/topology")) or online


def _siblings(
    files: SysfsFiles, online: CpuSet, set_files: Sequence[str], id_files: Sequence[str]
) -> list[CpuSet]:
    """Return the core or the socket of each CPU that tells it."""
    listed, ids = [], {}
    for cpu in online:
        folder = f"{CPUS}/cpu{cpu}/topology"
        if siblings := files.cpuset(folder, *set_files):
            listed.append(siblings & online | CpuSet.of([cpu]))
            continue
        # Ids are the last resort: they can repeat within a socket, or all be -1.
        key = tuple(files.text(f"{folder}/{name}") for name in id_files)
        if key[-1] not in (None, "-1"):
            ids[cpu] = key
    return [*listed, *normalise.grouped_by(ids).values()]


def _outer_caches(files: SysfsFiles, online: CpuSet) -> Iterator[tuple[int, CpuSet]]:
    """Yield the level and the CPUs of each cache that is some CPU's last."""
    covered = EMPTY
    for cpu in online:
        if cpu in covered:
            continue  # Caches are most of the files, and its neighbour's said the same.
        caches = f"{CPUS}/cpu{cpu}/cache"
        folders = [f"{caches}/index{index}" for index in files.numbered(caches, "index")]
        by_level = {
            level: folder
            for folder in folders
            if files.text(f"{folder}/type") != "Instruction"
            and (level := files.number(f"{folder}/level"))
        }
        if not by_level:
            continue
        level = max(by_level)
        if sharers := files.cpuset(by_level[level], "shared_cpu_list", "shared_cpu_map"):
            covered |= sharers
            yield level, sharers & online


def _per_cpu(files: SysfsFiles, online: CpuSet, name: str) -> dict[int, int]:
    values = {cpu: files.number(f"{CPUS}/cpu{cpu}/{name}") for cpu in online}
    return {cpu: value for cpu, value in values.items() if value is not None}
