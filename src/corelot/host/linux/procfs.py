"""Facts about processes."""

import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from corelot.host.enforcer import ProcessId
from corelot.host.linux import procfs, pseudofs
from corelot.model.cpuset import MAX_ID, CpuSet

ANY_CPU = range(MAX_ID + 1)
_HIGHEST_OOM_SCORE = 1000

_cpus_in = lru_cache(maxsize=1024)(CpuSet.of)


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that corelot uses."""

    pid: int
    state: str
    parent: int
    session: int
    threads: int
    started: int
    wait_status: int

    @property
    def identity(self) -> ProcessId:
        return ProcessId(self.pid, self.started)

    @property
    def ended(self) -> bool:
        # A first thread that has left shows as a zombie while the others run on.
        return self.state in "ZX" and self.threads <= 1


def stat_fields(pid: int) -> list[str]:
    """Return those after the name, which may itself hold spaces and brackets."""
    return pseudofs.read_or_empty(f"/proc/{pid}/stat").rpartition(")")[2].split()


def stat(pid: int) -> Stat | None:
    if not (fields := stat_fields(pid)):
        return None
    return Stat(pid, fields[0], *(int(fields[column]) for column in (1, 3, 17, 19, 49)))


def stat_of(process: ProcessId) -> Stat | None:
    found = stat(process.pid)
    return found if found and found.started == process.started else None


def is_alive(process: ProcessId) -> bool:
    found = stat_of(process)
    return found is not None and not found.ended


def identify(pid: int) -> ProcessId:
    if (found := stat(pid)) is None:
        raise ProcessLookupError(f"process {pid} has gone")
    return found.identity


def pids() -> set[int]:
    return {int(entry) for entry in os.listdir("/proc") if entry.isdigit()}


def threads(pid: int) -> list[int]:
    try:
        return [int(entry) for entry in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def mask_of(thread: int) -> CpuSet:
    return _cpus_in(frozenset(os.sched_getaffinity(thread)))


def thread_masks(pid: int) -> Iterator[tuple[int, CpuSet]]:
    for thread in threads(pid):
        with suppress(ProcessLookupError):
            yield thread, mask_of(thread)


def descendants(pid: int) -> list[int]:
    """Return a process and all below it, but for orphans."""
    found = [pid]
    for parent in found:
        for thread in threads(parent):
            children = pseudofs.read_or_empty(f"/proc/{parent}/task/{thread}/children")
            found += map(int, children.split())
    return found


def pipe_readers(pids: Collection[int]) -> dict[int, set[int]]:
    def pipe(pid: int, descriptor: int) -> str:
        with suppress(OSError):
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
            return target if target.startswith("pipe:") else ""
        return ""

    writers: dict[str, set[int]] = {}
    for pid in pids:
        for output in filter(None, (pipe(pid, 1), pipe(pid, 2))):
            writers.setdefault(output, set()).add(pid)
    found = {pid: writers.get(pipe(pid, 0), set()) - {pid} for pid in pids if writers}
    return {pid: others for pid, others in found.items() if others}


def has_terminal(pid: int) -> bool:
    fields = stat_fields(pid)
    return bool(fields) and fields[4] != "0"


def status_field(pid: int, key: str) -> str:
    lines = pseudofs.read_or_empty(f"/proc/{pid}/status").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def is_pending(pid: int, number: int) -> bool:
    """Tell whether a process has been sent this signal, and has yet to act on it."""
    lines = pseudofs.read_or_empty(f"/proc/{pid}/status").splitlines()
    masks = (line.split()[1] for line in lines if line.startswith(("SigPnd:", "ShdPnd:")))
    return any(int(mask, 16) >> number - 1 & 1 for mask in masks)


def is_stopped(process: ProcessId) -> bool:
    """One that waits for a stopped child after vfork, as shells do, has only the signal pending."""
    has_signal = is_pending(process.pid, signal.SIGSTOP)  # First, since it may stop in between.
    found = stat_of(process)
    return found is not None and (has_signal or found.state == "T")


def kernel_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", os.uname().release)[:2]))


def boot_id() -> str:
    return pseudofs.read("/proc/sys/kernel/random/boot_id")


def set_idle(thread: int, idle: bool) -> bool:
    """Put a thread in the idle scheduling class or take it out, and tell if that changed it."""
    if (os.sched_getscheduler(thread) & ~os.SCHED_RESET_ON_FORK == os.SCHED_IDLE) == idle:
        return False
    os.sched_setscheduler(thread, os.SCHED_IDLE if idle else os.SCHED_OTHER, os.sched_param(0))
    return True


def prepare_threads(pid: int, cpus: Iterable[int], *, idle: bool) -> list[str]:
    """Replace the affinity and class that a process inherited. Return what could not be."""
    if idle:
        _make_first_victim(pid)
    for thread in threads(pid):
        os.sched_setaffinity(thread, cpus)
        try:
            set_idle(thread, idle)
        except PermissionError:
            if idle:
                raise
            return ["it was started at idle priority, and only root can raise that"]
    return []


def _make_first_victim(pid: int) -> None:
    """Have the kernel kill this tree before any other, should memory run out between samples."""
    with suppress(OSError):
        pseudofs.write(f"/proc/{pid}/oom_score_adj", _HIGHEST_OOM_SCORE)


def send_signal(pid: int, number: int) -> None:
    """Signal a process unless it has gone, or has become another user's."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


# What each does, and what to do about it.
CONFLICTING_DAEMONS = {
    "irqbalance": ("moves interrupts", "it has no socket, so ban the dedicated CPUs in it"),
    "numad": ("moves processes and their memory", "stop it"),
    "tuned": ("may set clocks and affinities", "turn off its cpu and scheduler plugins"),
}


def conflicting_daemons() -> list[str]:
    names = {pseudofs.read_or_empty(f"/proc/{pid}/comm") for pid in procfs.pids()}
    return [name for name in CONFLICTING_DAEMONS if name in names]
