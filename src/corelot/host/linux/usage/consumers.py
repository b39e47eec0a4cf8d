"""Who uses the CPUs, the disks and the memory, among all processes and interrupts."""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from corelot.host.linux import procfs, pseudofs
from corelot.model.cpuset import CpuSet

_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
_USER, _SYSTEM, _RESIDENT, _POLICY = 11, 12, 21, 38  # Among the fields of stat after the name.
_IRQ, _SOFTIRQ = 6, 7
_LOOK_SECONDS, _MOST_THREADS = 0.01, 64


class ProcessUse(NamedTuple):
    """That of one process, over a survey."""

    name: str
    cpu: float
    """In CPUs, or 0 if it cannot delay work on the CPUs in question."""
    disk: float
    """In bytes a second."""
    memory: int


class Survey(NamedTuple):
    """What the machine did for a moment, as one service sees it."""

    processes: dict[int, ProcessUse]
    interrupts: float
    """The CPUs that interrupts used, of the service's."""
    busiest_interrupt: str
    uninterruptible: float
    """The share of the time in which one of the service's threads waited in state D."""


def disk_bytes(pids: Iterable[int]) -> int:
    """Return what they, and their reaped children, have read from and written to disks.

    Buffered writes count at once, on either version of cgroups and without any.
    """
    counters = (pseudofs.read_counters(f"/proc/{pid}/io") for pid in pids)
    return sum(each.get("read_bytes:", 0) + each.get("write_bytes:", 0) for each in counters)


def survey(own_pids: Collection[int], cpus: CpuSet, seconds: float) -> Survey:
    """This takes that long, so it belongs in a thread."""
    began, before = time.monotonic(), _totals()
    irq_seconds, irqs = _interrupt_seconds(cpus), _interrupt_counts(cpus)
    uninterruptible = _uninterruptible(own_pids, seconds)
    after, elapsed = _totals(), time.monotonic() - began
    processes = {}
    for pid in before.keys() & after.keys():
        (old, old_disk), (new, new_disk) = before[pid], after[pid]
        ticks = sum(int(new[column]) - int(old[column]) for column in (_USER, _SYSTEM))
        competes = ticks > 0 and int(new[_POLICY]) != os.SCHED_IDLE and _may_run_on(pid, cpus)
        name = pseudofs.read_or_empty(f"/proc/{pid}/comm")
        cpu, disk = ticks * competes / _TICKS / elapsed, max(new_disk - old_disk, 0) / elapsed
        processes[pid] = ProcessUse(name, cpu, disk, int(new[_RESIDENT]) * _PAGE)
    busiest = "".join(name for name, _ in (_interrupt_counts(cpus) - irqs).most_common(1))
    interrupts = (_interrupt_seconds(cpus) - irq_seconds) / elapsed
    return Survey(processes, interrupts, busiest, uninterruptible)


def _totals() -> dict[int, tuple[list[str], int]]:
    stats = ((pid, procfs.stat_fields(pid)) for pid in procfs.pids())
    return {pid: (fields, disk_bytes([pid])) for pid, fields in stats if fields}


def _may_run_on(pid: int, cpus: CpuSet) -> bool:
    return any(mask & cpus for _, mask in procfs.thread_masks(pid))


def _uninterruptible(pids: Collection[int], seconds: float) -> float:
    """Without a cgroup there is no pressure file, so this samples the states of the threads."""
    threads = [thread for pid in pids for thread in procfs.threads(pid)][-_MOST_THREADS:]
    looks, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        states = (pseudofs.read_or_empty(f"/proc/{t}/task/{t}/stat") for t in threads)
        looks.append(any(each.rpartition(") ")[2].startswith("D") for each in states))
        time.sleep(_LOOK_SECONDS)
    return sum(looks) / max(len(looks), 1)


def _interrupt_seconds(cpus: CpuSet) -> float:
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = map(str.split, pseudofs.read_or_empty("/proc/stat").splitlines())
    return sum(int(row[_IRQ]) + int(row[_SOFTIRQ]) for row in rows if row[0] in names) / _TICKS


def _interrupt_counts(cpus: CpuSet) -> Counter[str]:
    """Return those of devices, by name."""
    heading, *rows = pseudofs.read_or_empty("/proc/interrupts").splitlines() or [""]
    columns = [n for n, name in enumerate(heading.split(), 1) if int(name[3:]) in cpus]
    counts: Counter[str] = Counter()
    for words in map(str.split, rows):
        if words[0].removesuffix(":").isdigit():
            with suppress(IndexError, ValueError):
                counts[words[-1]] += sum(int(words[column]) for column in columns)
    return counts
