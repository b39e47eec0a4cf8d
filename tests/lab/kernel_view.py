"""What the kernel says, read without corelot's own code."""

import os
import re
from collections import Counter
from pathlib import Path

from corelot.model.cpuset import CpuSet
from tests.lab.machine import CGROUPS
from tests.support.live import eventually, proc


def cpus_of(pid):
    """Unlike /proc/PID/status, this leaves out CPUs that are offline."""
    return CpuSet.of(os.sched_getaffinity(pid))


def child_of(pid):
    return int(eventually(lambda: proc(pid, f"task/{pid}/children")).split()[0])


def cgroup_of(pid, controller="cpuset"):
    for line in proc(pid, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            return Path(f"{CGROUPS}/{controllers}{path}")
    raise LookupError(controller)


def setting_of(pid, file):
    return read(cgroup_of(pid, file.partition(".")[0]) / file)


def is_frozen(pid):
    cgroup = cgroup_of(pid, "freezer")
    if (cgroup / "freezer.state").exists():
        # While it is FREEZING, a task that sleeps in the kernel freezes before it returns.
        return read(cgroup / "freezer.state") != "THAWED"
    return "frozen 1" in read(cgroup / "cgroup.events")


def pages_by_node(pid, mapping):
    """Count the pages of the mappings whose line in numa_maps holds this word."""
    pages = Counter()
    for line in proc(pid, "numa_maps").splitlines():
        if mapping in line:
            pages.update({int(n): int(count) for n, count in re.findall(r" N(\d+)=(\d+)", line)})
    return dict(pages)


def cgroup_tree(top=CGROUPS):
    """Return every cgroup, with the controllers that it hands down."""
    controls = {folder: Path(folder, "cgroup.subtree_control") for folder, _, _ in os.walk(top)}
    return {folder: read(file) if file.exists() else "" for folder, file in controls.items()}


def read(path):
    return path.read_text().strip()
