"""The CPU affinity that a unit inherits from systemd, which Linux 6.2 keeps inside a cpuset."""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.host.linux.affinity.thread_pins import KERNEL_KEEPS_PINS
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.systemd import daemon_reload
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError

_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old mask.
_REMEMBERED_MASKS = 8
_SETTING = re.compile(r"^[ \t]*CPUAffinity[ \t]*=(.*)$", re.MULTILINE)


class SystemdAffinity:
    """The masks that systemd passes on, or did lately: fencing the host changes them."""

    def __init__(self, *, of_user: bool) -> None:
        files = daemon_reload.configuration_files
        of_system = configured(files(of_user=False))
        self._configured = (of_user and configured(files(of_user=True))) or of_system
        self._seen: deque[CpuSet] = deque(maxlen=_REMEMBERED_MASKS)
        self._first = _mask_of_process_1()

    def look(self) -> None:
        if (mask := _mask_of_process_1()) and mask not in self._seen:
            self._seen.append(mask)

    def lately(self) -> set[CpuSet]:
        self.look()
        return {self._configured, self._first, *self._seen} - {EMPTY}

    def now(self) -> CpuSet:
        """A cpuset can hide a part of the mask of process 1, so its settings count first."""
        return self._configured or _mask_of_process_1()


class InheritedAffinity:
    """Widens the threads of one unit that have a mask of systemd's, and not a pin of their own."""

    def __init__(self, systemd: SystemdAffinity, before_widening: Callable[[], None]) -> None:
        self._systemd, self._before_widening = systemd, before_widening
        self._known: set[int] = set()
        """Processes that have been looked at. What they start inherits nothing from systemd."""

    @contextmanager
    def widened(self, unit: str) -> Iterator[None]:
        """Change the cpuset of this cgroup inside: afterwards a pin can look like such a mask."""
        masks = self._systemd.lately()
        # Older kernels drop the mask of a process that enters a cpuset.
        if not (unit and masks) or (not KERNEL_KEEPS_PINS and _has_cpuset(unit)):
            yield
            return
        seen: set[int] = set()
        due, pids = self._inheritors(unit, masks, seen)
        yield
        for _ in range(_MOST_PASSES):
            if not due:
                break
            self._before_widening()
            _set_affinity(due, procfs.ANY_CPU)
            due, pids = self._inheritors(unit, masks, seen)
        self._known = pids

    def _inheritors(
        self, unit: str, masks: Collection[CpuSet], seen: set[int]
    ) -> tuple[list[int], set[int]]:
        """Return those of the threads that are not yet `seen`, and all processes."""
        threads, everyone = [], set()
        for cpus, pids in _processes(unit):
            everyone.update(pids)
            # A mask that does not show now would narrow the unit once its CPUs change.
            shown = {mask & cpus or cpus for mask in masks}
            for pid in pids - self._known:
                if (found := procfs.stat(pid)) and found.parent not in self._known:
                    new = {t: mask for t, mask in procfs.thread_masks(pid) if t not in seen}
                    threads += [thread for thread, mask in new.items() if mask in shown]
                    seen.update(new)
        return threads, everyone


def give_back(unit: str, mask: CpuSet) -> None:
    """Give this mask to the threads in a cgroup that have no pin."""
    for _ in range(_MOST_PASSES if mask else 0):
        for cpus, pids in _processes(unit):
            found = (each for pid in pids for each in procfs.thread_masks(pid))
            _set_affinity([thread for thread, now in found if now == cpus], mask)


def configured(files: Iterable[str]) -> CpuSet:
    """Return `CPUAffinity=` from a manager's settings. Lines add up, and an empty one resets."""
    mask = EMPTY
    for value in (v for file in files for v in _SETTING.findall(pseudofs.read_or_empty(file))):
        with suppress(InputError):  # systemd skips such a line too.
            listed = CpuSet.parse(",".join(re.findall(r"""[^\s,"']+""", value)))
            mask = mask | listed if listed else EMPTY
    return mask


def _mask_of_process_1() -> CpuSet:
    """It is empty unless it is narrower than its cpuset, or the fence has narrowed both."""
    with suppress(OSError):
        mask = CpuSet.of(os.sched_getaffinity(1))
        if mask != cpu_lists.of_cgroup(f"{CGROUPS}/init.scope") or cpu_lists.fenced():
            return mask
    return EMPTY


def _has_cpuset(cgroup: str) -> bool:
    return bool(pseudofs.read_or_empty(f"{cgroup}/cpuset.cpus"))


def _processes(unit: str) -> Iterator[tuple[CpuSet, set[int]]]:
    """Yield the CPUs and the processes of each cgroup in a unit."""
    for cgroup, _, _ in os.walk(unit):
        if pids := set(map(int, pseudofs.read_or_empty(f"{cgroup}/cgroup.procs").split())) - {0}:
            yield cpu_lists.of_cgroup(cgroup), pids


def _set_affinity(threads: Iterable[int], cpus: Iterable[int]) -> None:
    for thread in threads:
        with suppress(OSError):  # It may have gone, or be a kernel thread that cannot move.
            os.sched_setaffinity(thread, cpus)
