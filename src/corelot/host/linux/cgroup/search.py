"""Find the cgroups of a home by their name, when no state says where they are."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.hierarchies import find_hierarchies, optional_hierarchies
from corelot.host.linux.cgroup.root import BATCH


def find(name: str) -> tuple[dict[str, list[str]], list[str]]:
    """Return the roots by hierarchy, and the idle groups. Those with processes come first."""
    pattern = re.compile(rf"{re.escape(name)}(-[0-9]+)?(\.{BATCH})?")
    mounts = {
        key: each.mount for key, each in (find_hierarchies() | optional_hierarchies()).items()
    }
    found = {
        mount: sorted(
            filter(_is_ours, _named(mount, pattern)),
            key=lambda folder: (not cgroup_files.members([folder]), folder),
        )
        for mount in set(mounts.values())
    }
    idle = [each for folders in found.values() for each in folders if each.endswith(f".{BATCH}")]
    roots = {key: [f for f in found[mount] if f not in idle] for key, mount in mounts.items()}
    return {key: folders for key, folders in roots.items() if folders}, idle


def _named(group: str, pattern: re.Pattern[str]) -> Iterator[str]:
    with suppress(OSError):  # It has just gone, or is another user's.
        for entry in [each for each in os.scandir(group) if each.is_dir()]:
            with suppress(OSError):
                if pattern.fullmatch(entry.name):
                    yield entry.path
                elif entry.stat().st_nlink > 2:  # Most cgroups have no children, and many files.
                    yield from _named(entry.path, pattern)


def _is_ours(folder: str) -> bool:
    """Another user can make a cgroup of any name, and a container can have a home of our path."""
    namespaces = set()
    for pid in cgroup_files.members([folder]):
        with suppress(OSError):
            namespaces.add(os.readlink(f"/proc/{pid}/ns/pid"))
    with suppress(OSError):
        is_here = not namespaces or os.readlink("/proc/self/ns/pid") in namespaces
        return is_here and os.stat(folder).st_uid == os.geteuid()
    return False
