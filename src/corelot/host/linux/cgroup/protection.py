"""Keep the memory of services in RAM, and put reclaimed work last on the disk. Version 2 only."""

import mmap
from contextlib import suppress

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import Setting
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.model.quantity import MIB

_FOR_THE_HOST = 0.05
_GROWTH, _LEAST_GROWTH = 1.25, 256 * MIB
_MOST_RECLAIMED = 128 * MIB  # Whoever lowers the limit waits while the kernel reclaims.


def protect(root: CgroupRoot, requested: int, total: int | None) -> None:
    """`requested` is the memory of all services. Without `total`, batch gets no `memory.high`."""
    # A leaf is protected only as far as its parents are.
    for group in filter(None, (root.scope_around(root.cpuset), root.cpuset)):
        _apply(group, cgroup_files.memory_protection(requested))
    for group in filter(None, (root.scope_around(root.idle), root.idle)):
        for file in ("io.weight", "io.bfq.weight"):
            _apply(group, Setting("io", file, "default 1"))
    high = str(_memory_high(root.idle, requested, total)) if requested and total else "max"
    _apply(root.idle, Setting("memory", "memory.high", high))


def _memory_high(idle: str, requested: int, total: int) -> int:
    """It squeezes only page cache. Without swap, other memory past it would stall a job."""
    counters = pseudofs.read_counters(f"{idle}/memory.stat")
    cache = counters.get("active_file", 0) + counters.get("inactive_file", 0)
    current = int(pseudofs.read_or_empty(f"{idle}/memory.current") or 0)
    least = max((current - cache) * _GROWTH + _LEAST_GROWTH, current - _MOST_RECLAIMED)
    high = max(total * (1 - _FOR_THE_HOST) - requested, least)
    return int(high) // mmap.PAGESIZE * mmap.PAGESIZE


def _apply(group: str, setting: Setting) -> None:
    with suppress(FileNotFoundError):  # The kernel lacks it, or the controller is not delegated.
        cgroup_files.apply(group, setting)
