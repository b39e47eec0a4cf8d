"""The CPU masks of what is not corelot's: other processes, kernel threads and interrupts."""

import errno
import os
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from corelot.allocate.fence.mask_plan import MaskChange
from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.model.cpuset import CpuSet

_DEFAULT_FOR_INTERRUPTS = "/proc/irq/default_smp_affinity"
_UNBOUND_WORKQUEUES = "/sys/devices/virtual/workqueue/cpumask"
_BOUND_BY_THE_KERNEL = 0x04000000  # PF_NO_SETAFFINITY
_CACHE_SECONDS = 30.0  # After a longer time without a fence, pids may have new owners.
_WORD = 8  # Hexadecimal digits between the commas of a mask.


class ForeignTasks(Protocol):
    """All of one kind, by a key that lasts as long as each does."""

    def masks(self, ours: Collection[int]) -> dict[str, CpuSet]: ...

    def parents(self) -> Mapping[str, str]:
        """Return from whom each of the last `masks` has inherited its mask."""

    def exists(self, key: str) -> bool: ...

    def move(self, key: str, move: MaskChange) -> bool:
        """Tell whether the kernel allows it. Raise `OSError` for any other obstacle."""

    def within(self, key: str, cpus: CpuSet) -> CpuSet:
        """Return those of these CPUs that it could be given."""

    def describe(self, key: str) -> str: ...


class _Process(NamedTuple):
    parent: int
    is_fixed: bool
    """The kernel binds it to its CPUs."""


class Threads:
    """Those of processes and of the kernel, but for the ones that the kernel binds to CPUs."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        self._parents: dict[str, str] = {}
        self._last_read = 0.0
        self._masks: dict[int, CpuSet] = {}
        """As last read or written."""
        self._whole: dict[tuple[int, CpuSet], CpuSet] = {}
        """Masks with their offline CPUs, which are slow to read, by thread and online part."""

    def masks(self, ours: Collection[int]) -> dict[str, CpuSet]:
        if time.monotonic() - self._last_read > _CACHE_SECONDS:
            self._processes, self._masks = {}, {}
        known = self._processes
        self._processes = {pid: known.get(pid) or _read_process(pid) for pid in procfs.pids()}
        self._last_read, self._parents, found = time.monotonic(), {}, []
        for pid, process in self._processes.items():
            for thread, mask in () if process.is_fixed or pid in ours else procfs.thread_masks(pid):
                self._parents[str(thread)] = str(process.parent if thread == pid else pid)
                found.append((thread, mask))
        offline, last, read = cpu_lists.offline(), self._whole, cpu_lists.affinity_with_offline
        self._whole = {k: last.get(k) or read(k[0]) or k[1] for k in found} if offline else {}
        if offline:
            found = [(thread, mask) for (thread, _), mask in self._whole.items()]
        self._masks = {thread: self._before_cpuset(thread, mask, offline) for thread, mask in found}
        return {str(thread): mask for thread, mask in self._masks.items()}

    def _before_cpuset(self, thread: int, mask: CpuSet, offline: CpuSet) -> CpuSet:
        """A thread that has lost only what its cpuset has lost did not choose a new mask."""
        last = self._masks.get(thread, mask)
        if last == mask or not last - mask - offline:
            return mask
        allowed = cpu_lists.of_cgroup(cpu_lists.cgroup_of(thread))
        return last if mask - offline == last & allowed else mask

    def parents(self) -> Mapping[str, str]:
        return self._parents

    def exists(self, key: str) -> bool:
        return os.path.exists(f"/proc/{key}")

    def move(self, key: str, move: MaskChange) -> bool:
        thread = int(key)
        if self._whole:
            self._whole.pop((thread, move.cpus & cpu_lists.online()), None)
        # Since Linux 6.2 a list is kept as the thread's own choice, though it made none.
        is_unpinned = move.home and cpu_lists.of_cpuset(thread) <= move.cpus
        is_unpinned = is_unpinned and cpu_lists.offline() <= move.cpus
        try:
            os.sched_setaffinity(thread, procfs.ANY_CPU if is_unpinned else move.cpus)
            self._masks[thread] = move.cpus
            if move.home:  # Only the kernel can tell whether that has worked.
                del self._masks[thread]
        except ProcessLookupError:
            pass
        except OSError:
            if _read_process(thread).is_fixed:  # Such as a worker of io_uring.
                return False
            raise
        return True

    def within(self, key: str, cpus: CpuSet) -> CpuSet:
        return cpus & cpu_lists.of_cpuset(int(key))

    def describe(self, key: str) -> str:
        name = pseudofs.read_or_empty(f"/proc/{key}/comm")
        return f"thread {key} ({name if name.isprintable() else ascii(name)})"


class Interrupts:
    """Also the kernel's unbound workqueues, whose mask is written the same way."""

    def masks(self, ours: Collection[int]) -> dict[str, CpuSet]:
        read = {
            path: pseudofs.read_or_empty(path).replace(",", "")
            for path in (_DEFAULT_FOR_INTERRUPTS, _UNBOUND_WORKQUEUES, *self.parents())
        }
        return {path: CpuSet(int(text, 16)) for path, text in read.items() if text.strip("0")}

    def parents(self) -> Mapping[str, str]:
        numbers = filter(str.isdigit, os.listdir("/proc/irq") if os.path.isdir("/proc/irq") else ())
        return {f"/proc/irq/{number}/smp_affinity": _DEFAULT_FOR_INTERRUPTS for number in numbers}

    def exists(self, key: str) -> bool:
        return os.path.exists(key)

    def move(self, key: str, move: MaskChange) -> bool:
        digits = f"{move.cpus.mask:x}"
        digits = digits.zfill(-(-len(digits) // _WORD) * _WORD)
        words = (digits[start : start + _WORD] for start in range(0, len(digits), _WORD))
        try:
            pseudofs.write(key, ",".join(words))
        except FileNotFoundError:
            pass
        except OSError as error:
            # That of a timer, or of a queue that the kernel has given to one CPU.
            if error.errno not in (errno.EIO, errno.EPERM):
                raise
            return False
        return True

    def within(self, key: str, cpus: CpuSet) -> CpuSet:
        return cpus

    def describe(self, key: str) -> str:
        return key


def _read_process(pid: int) -> _Process:
    if not (fields := procfs.stat_fields(pid)):
        return _Process(0, is_fixed=False)
    return _Process(int(fields[1]), is_fixed=bool(int(fields[6]) & _BOUND_BY_THE_KERNEL))
