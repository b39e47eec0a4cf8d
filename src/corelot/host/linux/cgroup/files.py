"""The file and the value for each setting, in the two versions of cgroups."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from corelot.host.enforcer import ResourceSpec
from corelot.host.linux import pseudofs
from corelot.model.quantity import MILLI

DEFAULT_PERIOD, LEAST_QUOTA, NO_QUOTA = 100_000, 1000, -1  # In microseconds.
_LONGEST_PERIOD = 1_000_000
LEAST_SHARES = 2
# Work that requests nothing must still outweigh the idle class, whose weight is about 3m.
_LEAST_WEIGHED_MILLICORES = 100
_PAGE = mmap.PAGESIZE
_V1_NO_MEMORY_LIMIT = (2**63 - 1) // _PAGE * _PAGE


class Setting(NamedTuple):
    """A value for one file of a cgroup."""

    controller: str
    file: str
    value: str
    """Exactly as the kernel prints it back."""


def shares_of(millicores: int) -> int:
    return min(max(millicores * 1024 // MILLI, LEAST_SHARES), 262_144)


def quota_of(millicores: int | None, period: int = DEFAULT_PERIOD) -> int:
    return max(millicores * period // MILLI, LEAST_QUOTA) if millicores else NO_QUOTA


def quota(millicores: int | None, period: int = DEFAULT_PERIOD, *, unified: bool) -> Setting:
    value = quota_of(millicores, period)
    if unified:
        return Setting("cpu", "cpu.max", f"{value if millicores else 'max'} {period}")
    return Setting("cpu", "cpu.cfs_quota_us", str(value))


def weight(millicores: int, *, unified: bool) -> Setting:
    """One CPU requested weighs as much as a cgroup with the default weight."""
    if unified:
        return Setting("cpu", "cpu.weight", str(min(max(millicores * 100 // MILLI, 1), 10_000)))
    return Setting("cpu", "cpu.shares", str(shares_of(millicores)))


def share_of(wanted: ResourceSpec, *, unified: bool) -> Setting:
    return weight(max(wanted.millicores, _LEAST_WEIGHED_MILLICORES), unified=unified)


def idle(group: str, *, unified: bool) -> Setting:
    """Linux has idle cgroups since 5.15. Before that, the lowest weight has to do."""
    if os.path.exists(f"{group}/cpu.idle"):
        return Setting("cpu", "cpu.idle", "1")
    return weight(0, unified=unified)


def limit_cpu(millicores: int | None, *, unified: bool) -> list[Setting]:
    """A quota that would be below the least one gets a longer period."""
    is_tiny = millicores and millicores * DEFAULT_PERIOD < LEAST_QUOTA * MILLI
    period = _LONGEST_PERIOD if is_tiny else DEFAULT_PERIOD
    settings = [quota(millicores, period, unified=unified)]
    if millicores and not unified:
        settings.append(Setting("cpu", "cpu.cfs_period_us", str(period)))
    return settings


def memory_limits(limit: int | None, *, unified: bool) -> tuple[Setting, Setting]:
    """Return the limit on memory, and the one that keeps memory and swap together within it."""
    limit = limit and limit // _PAGE * _PAGE
    if unified:
        return (
            Setting("memory", "memory.max", str(limit or "max")),
            Setting("memory", "memory.swap.max", "0" if limit else "max"),
        )
    value = str(limit or _V1_NO_MEMORY_LIMIT)
    return (
        Setting("memory", "memory.limit_in_bytes", value),
        Setting("memory", "memory.memsw.limit_in_bytes", value),
    )


def memory_protection(requested: int) -> Setting:
    return Setting("memory", "memory.low", str(requested // _PAGE * _PAGE))


def frozen(paused: bool, *, unified: bool) -> Setting:
    if unified:
        return Setting("freezer", "cgroup.freeze", str(int(paused)))
    return Setting("freezer", "freezer.state", "FROZEN" if paused else "THAWED")


def effective(kind: str, *, unified: bool) -> str:
    """Return the file with the `cpus` or `mems` that a cgroup really has."""
    return f"cpuset.{kind}.effective" if unified else f"cpuset.effective_{kind}"


def apply(folder: str, setting: Setting) -> bool:
    """Tell whether the cgroup had another value."""
    path = f"{folder}/{setting.file}"
    if pseudofs.read(path) == setting.value:
        return False
    pseudofs.write(path, setting.value)
    return True


def is_populated(cgroup: str) -> bool:
    return "populated 1" in pseudofs.read_or_empty(f"{cgroup}/cgroup.events")


def listed(folder: str, file: str) -> list[int]:
    """Return the ids in that file of a cgroup, and of those beneath it."""
    # A folder with no others inside it has two links.
    groups = [folder] if os.stat(folder).st_nlink == 2 else [each for each, _, _ in os.walk(folder)]
    return [int(n) for group in groups for n in pseudofs.read_or_empty(f"{group}/{file}").split()]


def members(folders: Iterable[str]) -> list[int]:
    """Return the processes in these cgroups and beneath them."""
    found: set[int] = set()
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            found.update(listed(folder, "cgroup.procs"))
    return sorted(found - {0})  # 0 stands for a process in a pid namespace that we cannot see.
