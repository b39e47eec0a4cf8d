"""Undo the resets of affinity that come with the cpuset controller, which corelot keeps on.

A thread can get all CPUs of its cpuset when it enters a cgroup, when systemd switches the
controller for a slice, and when a CPU comes or goes. So a new unit would get the isolated CPUs.
Where the operator has set a cpuset, that happens without corelot too, and is left alone.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.affinity.thread_pins import KERNEL_KEEPS_PINS
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.systemd.bus import Manager
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError

_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's wide mask.
_NOTICE_SECONDS = 1.5


class Seen(NamedTuple):
    """Where a thread last was."""

    cgroup: str
    mask: CpuSet


class AffinityResets:
    """Remembers the masks of threads. One that it does not know gets that of process 1."""

    def __init__(self, manager: Manager, own_cpus: Callable[[str], CpuSet]) -> None:
        """`own_cpus` gives the CPUs to which the operator confines a cgroup, if to any."""
        self._manager, self._own_cpus = manager, own_cpus
        self._seen: dict[int, Seen] = {}
        self._wider_since: dict[int, float] = {}
        self._inherited = procfs.mask_of(1) if self._passes_mask_on() else cpu_lists.possible()

    def read_masks(self, folders: Iterable[str]) -> dict[int, Seen]:
        """Return what `remember` takes, once the resets that came meanwhile have been undone."""
        offline, isolated = cpu_lists.offline(), cpu_lists.isolated()
        if KERNEL_KEEPS_PINS and cpu_lists.of_cpuset(1) <= procfs.mask_of(1):
            return {1: Seen("", procfs.mask_of(1) | offline)}  # Nobody can gain a CPU.
        found: dict[int, Seen] = {}
        for folder in folders:
            masks = {} if folder == CGROUPS else dict(_masks_in(folder))
            if not masks or self._own_cpus(folder):
                continue
            cpus = offline and cpu_lists.of_cgroup(folder)
            for thread, mask in masks.items():
                if offline:
                    last = self._seen[thread].mask if thread in self._seen else EMPTY
                    mask = _with_offline(mask, last, cpus, offline, isolated)
                found[thread] = Seen(folder, mask)
        return found

    def remember(self, found: dict[int, Seen], *, but: Collection[int] = ()) -> None:
        """A wider mask counts once it has lasted: a reset is announced only after it is done."""
        now, seen = time.monotonic(), self._seen
        wider = (t for t in found.keys() & seen.keys() if not found[t].mask <= seen[t].mask)
        self._wider_since = {t: self._wider_since.get(t, now) for t in wider if t not in but}
        recent = (t for t, since in self._wider_since.items() if now - since < _NOTICE_SECONDS)
        kept = {thread: seen[thread] for thread in (*but, *recent) if thread in seen}
        self._keep({thread: each for thread, each in found.items() if thread not in but} | kept)

    def accept(self, masks: Mapping[int, CpuSet]) -> None:
        """These have been given on purpose."""
        self._keep(self._seen | {thread: Seen("", mask) for thread, mask in masks.items()})

    def undo(self, entered: Collection[str], reset: Collection[str]) -> set[int]:
        """Return the threads that had been reset. In `entered` cgroups only the new ones count."""
        folders = {*entered, *reset} - {CGROUPS}
        narrowed = {each: self._undo_in(each, only_new=each not in reset) for each in folders}
        # Last, since systemd may be busy.
        for folder, threads in narrowed.items():
            if new := threads - self._seen.keys():
                self._apply_unit_affinity(folder, new)
        return {thread for threads in narrowed.values() for thread in threads}

    def _keep(self, seen: dict[int, Seen]) -> None:
        self._seen = seen
        if not self._passes_mask_on():
            self._inherited = cpu_lists.possible()
        elif 1 in seen:
            self._inherited = seen[1].mask

    def _passes_mask_on(self) -> bool:
        """A cpuset that the operator gave to process 1 is not meant for the units."""
        return not self._own_cpus(cpu_lists.cgroup_of(1))

    def _undo_in(self, folder: str, *, only_new: bool) -> set[int]:
        narrowed: set[int] = set()
        unknown = Seen("", self._inherited)
        for _ in range(_MOST_PASSES):
            wider = [
                (thread, mask, last.mask)
                for thread, mask in _masks_in(folder)
                for last in [self._seen.get(thread, unknown)]
                if not mask <= last.mask and not (only_new and last.cgroup == folder)
            ]
            if not wider or self._own_cpus(folder):
                break
            cpus = cpu_lists.of_cgroup(folder)
            done = {
                t for t, mask, had in wider if mask == cpus and preserve_masks.narrow(t, mask, had)
            }
            if not done:
                break
            narrowed |= done
        return narrowed

    def _apply_unit_affinity(self, folder: str, threads: Iterable[int]) -> None:
        """A service's `CPUAffinity=` can look like a reset, or be set just before it is undone."""
        if not folder.endswith(".service") or "/user@" in os.path.dirname(folder):
            return
        with suppress(CorelotError):
            path = self._manager.call("GetUnit", "s", os.path.basename(folder).removeprefix("_"))
            cpus = self._manager.get(path, "Service", "CPUAffinity")
            for thread in threads if any(cpus) else ():
                with suppress(OSError):
                    if procfs.mask_of(thread) <= self._inherited:
                        os.sched_setaffinity(thread, CpuSet(int.from_bytes(cpus, "little")))


def _with_offline(
    mask: CpuSet, last: CpuSet, cpuset: CpuSet, offline: CpuSet, isolated: CpuSet
) -> CpuSet:
    """Add the offline CPUs that a thread had, or that one without a pin would have."""
    if last - offline == mask:
        return last
    return mask | offline - isolated if cpuset - isolated <= mask else mask


def _masks_in(folder: str) -> Iterator[tuple[int, CpuSet]]:
    for thread in map(int, pseudofs.read_or_empty(f"{folder}/cgroup.threads").split()):
        if thread:  # 0 stands for one in a pid namespace that we cannot see.
            with suppress(ProcessLookupError):
                yield thread, procfs.mask_of(thread)
