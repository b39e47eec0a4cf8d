"""The kernel's lists of CPUs: the machine's, and those of a cgroup or a thread."""

import os
from functools import cache

from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.model.cpuset import EMPTY, CpuSet

CGROUPS = "/sys/fs/cgroup"  # systemd mounts version 2 nowhere else.
FENCED = "/run/corelot-fenced"


def online() -> CpuSet:
    return _listed("online")


def offline() -> CpuSet:
    """Unlike the kernel's list of that name, this leaves out empty sockets."""
    return _listed("present") - online()


def possible() -> CpuSet:
    return _listed("possible")


def isolated() -> CpuSet:
    return _listed("isolated")


def tickless() -> CpuSet:
    return _listed("nohz_full")


def fenced() -> CpuSet:
    """Those that an agent has taken out of the host's cpusets, and so out of any shell's."""
    return CpuSet.parse(pseudofs.read_or_empty(FENCED))


def of_cgroup(folder: str) -> CpuSet:
    """One without the cpuset controller has the CPUs of the nearest above it that has it."""
    while folder != "/":
        for file in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if listed := pseudofs.read_or_empty(f"{folder}/{file}"):
                return CpuSet.parse(listed)
        folder = os.path.dirname(folder)
    return online()


def cgroup_of(thread: int) -> str:
    """Return the folder of a thread's cgroup, in the hierarchy that has cpusets."""
    hierarchy, mount = _cpuset_hierarchy()
    for line in pseudofs.read_or_empty(f"/proc/{thread}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if mount and hierarchy in controllers.split(","):
            return os.path.normpath(mount + path)
    return "/"


def of_cpuset(thread: int) -> CpuSet:
    """Return the most CPUs that a thread could have where it is."""
    return of_cgroup(cgroup_of(thread))


def affinity_with_offline(thread: int) -> CpuSet:
    """The system call hides offline CPUs. The set is empty if the thread has gone."""
    return CpuSet.parse(procfs.status_field(thread, "Cpus_allowed_list")) & _listed("present")


def _listed(name: str) -> CpuSet:
    listed = pseudofs.read_or_empty(f"/sys/devices/system/cpu/{name}")
    return EMPTY if listed == "(null)" else CpuSet.parse(listed)


@cache
def _cpuset_hierarchy() -> tuple[str, str]:
    found = find_hierarchies()
    name = UNIFIED if UNIFIED in found else "cpuset"
    return name, found[name].mount if name in found else ""
