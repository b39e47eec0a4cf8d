"""Spare other processes a side effect of changing cpusets.

When a thread's cpuset changes, the kernel gives it all CPUs of that cpuset, the isolated ones too.
From Linux 6.2 it spares threads that chose an affinity. Earlier kernels spare none, and do it
also when the cpuset controller is turned on or off for a cgroup.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache

from corelot.host.linux import cpu_lists, procfs
from corelot.host.linux.affinity.thread_pins import KERNEL_KEEPS_PINS
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.model.cpuset import CpuSet

_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's wide mask.


def are_at_risk() -> bool:
    return not KERNEL_KEEPS_PINS and UNIFIED in find_hierarchies()


def masks_preserved(meant: Callable[[], Iterable[int]] = tuple) -> AbstractContextManager[None]:
    """Switch the controller inside this. `meant` gives the processes that the change is for."""
    if not are_at_risk():
        return nullcontext()
    return masks_preserved_for(lambda: procfs.pids() - {os.getpid(), *meant()})


@contextmanager
def masks_preserved_for(pids: Callable[[], Iterable[int]]) -> Iterator[None]:
    """Change cpusets inside this, and no thread of these processes gains a CPU."""
    before = {thread: mask for pid in pids() for thread, mask in procfs.thread_masks(pid)}
    try:
        yield
    finally:
        widened: dict[int, CpuSet] = {}
        for _ in range(_MOST_PASSES if before else 0):
            if not _undo_widening(pids(), before, widened):
                break


def keep_off_isolated(pids: Iterable[int]) -> None:
    """Give processes that have left a cpuset the mask with which the kernel starts any."""
    isolated = cpu_lists.isolated()
    for thread, mask in (each for pid in pids for each in procfs.thread_masks(pid)):
        if mask & isolated and mask == cpu_lists.of_cpuset(thread):
            narrow(thread, mask, mask - isolated)


def narrow(thread: int, seen: CpuSet, to: CpuSet) -> bool:
    """Take from a thread the CPUs outside `to`, unless it has chosen others since it was seen."""
    kept = seen & to
    if kept and kept != seen:
        ids, expected = list(to), set(seen)
        with suppress(OSError):
            if os.sched_getaffinity(thread) == expected:
                os.sched_setaffinity(thread, ids)
                return True
    return False


def _undo_widening(
    pids: Iterable[int], before: dict[int, CpuSet], widened: dict[int, CpuSet]
) -> bool:
    """Tell whether any thread was narrowed. `widened` collects the masks that the kernel gave."""
    found, cpus_of = False, cache(cpu_lists.of_cgroup)
    for pid in sorted(pids):
        for thread, mask in procfs.thread_masks(pid):
            if thread not in before:
                stat = procfs.stat(pid)
                parent = stat.parent if stat and thread == pid else pid
                before[thread] = before[parent] if widened.get(parent) == mask else mask
            if not mask <= before[thread] and mask == cpus_of(cpu_lists.cgroup_of(thread)):
                widened[thread] = mask
                found |= narrow(thread, mask, before[thread])
    return found
