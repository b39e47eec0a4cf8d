"""Where the cgroup hierarchies are mounted, and where a process is in each."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from corelot.host.linux import pseudofs

UNIFIED = ""  # How /proc/PID/cgroup names the hierarchy of version 2.
V1_CONTROLLERS = ("cpuset", "cpu", "cpuacct", "memory", "freezer")
BLKIO, PRESSURE = "blkio", "pressure"  # The second is version 2, where that lies beside version 1.


@dataclass(frozen=True)
class Hierarchy:
    """A mounted cgroup tree, and this process's cgroup in it."""

    mount: str
    own: str
    """The folder of the cgroup that this process is in."""


def find_hierarchies() -> dict[str, Hierarchy]:
    """Return the hierarchies that go with cpusets: `UNIFIED`, those of version 1, or none."""
    found = _mounted()
    if "cpuset" in found:
        return {name: found[name] for name in V1_CONTROLLERS if name in found}
    return {UNIFIED: found[UNIFIED]} if UNIFIED in found else {}


def optional_hierarchies() -> dict[str, Hierarchy]:
    """Return those beside version 1's cpusets that throttle disks and count stalls."""
    found = _mounted()
    names = {BLKIO: BLKIO, PRESSURE: UNIFIED} if "cpuset" in found else {}
    return {ours: found[name] for ours, name in names.items() if name in found}


def cgroups_of(pid: int) -> dict[str, str]:
    """Return the folders of a process's cgroups, in all the hierarchies that corelot uses."""
    theirs = parse_hierarchies(
        pseudofs.read_or_empty("/proc/self/mountinfo"),
        pseudofs.read_or_empty(f"/proc/{pid}/cgroup"),
    )
    names = {key: key for key in find_hierarchies()}
    names |= {key: UNIFIED if key == PRESSURE else key for key in optional_hierarchies()}
    return {key: theirs[name].own for key, name in names.items() if name in theirs}


def _mounted() -> dict[str, Hierarchy]:
    return parse_hierarchies(
        pseudofs.read_or_empty("/proc/self/mountinfo"), pseudofs.read_or_empty("/proc/self/cgroup")
    )


def parse_hierarchies(mountinfo: str, membership: str) -> dict[str, Hierarchy]:
    own: dict[str, PurePosixPath] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    found = {}
    for line in mountinfo.splitlines():
        before, _, after = line.partition(" - ")
        kind, *_, options = after.split(" ")
        if kind not in ("cgroup", "cgroup2"):
            continue
        # In a container only a part of the hierarchy may be mounted.
        top, mount = map(_unescape, before.split(" ")[3:5])
        for name in [UNIFIED] if kind == "cgroup2" else options.split(","):
            if name in own and own[name].is_relative_to(top) and ".." not in own[name].parts:
                found[name] = Hierarchy(mount, str(mount / own[name].relative_to(top)))
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)
