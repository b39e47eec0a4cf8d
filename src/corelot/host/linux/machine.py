"""The part of this machine that workloads can be given."""

import dataclasses
import glob
import os
from pathlib import Path

from msgspec.structs import replace

from corelot.formats.topology.sysfs.devices import read_devices
from corelot.formats.topology.sysfs.file_tree import FolderTree
from corelot.formats.topology.sysfs.files import SysfsFiles
from corelot.formats.topology.sysfs.topology import read_sysfs
from corelot.host.linux import pseudofs
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.topology import Topology

_SYSTEM = "sys/devices/system"
_POLICY_SIGNS = ("scaling_available_governors", "cpuinfo_max_freq")


class LiveMachine:
    """Reading a large topology is slow, so a few files tell whether it is worth it."""

    def __init__(self, root: Path = Path("/")) -> None:
        """`root` holds sys/ and proc/."""
        self._root, self._system = root, str(root / _SYSTEM)
        self._meminfo = str(root / "proc/meminfo")
        self._watched = [
            f"{self._system}/cpu/online",
            f"{self._system}/node/has_memory",
            f"{self._system}/cpu/intel_uncore_frequency/package_00_die_00/initial_max_freq_khz",
            *glob.glob(f"{self._system}/node/node*/hugepages/*/nr_hugepages"),
        ]
        self._event_count, self._events = str(root / "sys/kernel/uevent_seqnum"), ""
        self._last: tuple[object, Topology] | None = None

    def topology(self, cpus: CpuSet, nodes: NumaSet) -> Topology:
        """Return the machine within a cpuset: the very same object while nothing changes."""
        total_memory = pseudofs.read_or_empty(self._meminfo).partition("\n")[0]
        # A driver or a governor can be loaded at any time, and turbo turned off.
        policy = f"{self._system}/cpu/cpu{cpus.first}/cpufreq"
        watched = [*self._watched, *(f"{policy}/{name}" for name in _POLICY_SIGNS)]
        signs = cpus, nodes, total_memory, [pseudofs.read_or_empty(path) for path in watched]
        events = pseudofs.read_or_empty(self._event_count)
        if self._last is None or self._last[0] != signs:
            found = read_sysfs(FolderTree(self._root)).restricted_to(cpus, nodes)
            self._last = signs, with_our_rights(found, self._system)
        elif events != self._events:  # Most are of containers' interfaces, and change nothing.
            devices = read_devices(SysfsFiles(FolderTree(self._root)))
            if devices != self._last[1].devices:
                self._last = signs, dataclasses.replace(self._last[1], devices=devices)
        self._events = events
        return self._last[1]


def with_our_rights(topology: Topology, system: str = f"/{_SYSTEM}") -> Topology:
    """Note if this process may not set clocks: it is not root, or sysfs is read-only."""
    cpu = f"{system}/cpu/cpu{topology.cpus.first}"
    files = filter(
        os.path.exists, (f"{cpu}/cpufreq/scaling_max_freq", f"{cpu}/cpuidle/state0/disable")
    )
    if all(os.access(file, os.W_OK) for file in files):
        return topology
    return dataclasses.replace(topology, clocks=replace(topology.controls, writable=False))
