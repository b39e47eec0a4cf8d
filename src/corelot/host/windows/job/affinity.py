"""The affinity of processes and threads, for what no job's affinity covers."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from corelot.formats.topology import windows_groups as groups
from corelot.host.enforcer import ProcessId
from corelot.host.windows import processes, win32
from corelot.model.cpuset import EMPTY, CpuSet

_SNAPSHOT_OF_THREADS, _RIGHTS_TO_THREAD = 0x4, 0x20 | 0x40
_THREAD_ENTRY = struct.Struct("<I4xII12x")  # Its own size, the thread, and its process.


class Pinner:
    """For one pass, since it lists the machine's threads at most once."""

    def pin(self, pid: int, process: int, cpus: CpuSet, given: CpuSet) -> bool:
        """Tell whether anything changed. What narrowed the set that it was `given` stays so."""
        if win32.group_count() == 1:
            return _pin_process(process, cpus, given)
        # A process's mask reaches only one group, and a thread is in only one at a time.
        threads = enumerate(self._opened_threads(pid))
        return bool(sum(_pin_thread(thread, turn, cpus, given) for turn, thread in threads))

    def cpus_of(self, process: ProcessId) -> CpuSet:
        """Return where a process may run now; nowhere if it has gone."""
        if (handle := processes.open_process(process)) is None:
            return EMPTY
        with win32.closing(handle):
            if win32.group_count() == 1:
                return _process_affinity(handle)
            return groups.cpus_of(map(_thread_affinity, self._opened_threads(process.pid)))

    def _opened_threads(self, pid: int) -> Iterator[int]:
        for thread in self._threads[pid]:
            if handle := win32.invoke("OpenThread", [_RIGHTS_TO_THREAD, False, thread])[0]:
                with win32.closing(handle):
                    yield handle

    @cached_property
    def _threads(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = defaultdict(list)
        with win32.closing(
            win32.call("CreateToolhelp32Snapshot", _SNAPSHOT_OF_THREADS, 0)
        ) as listed:
            step = "Thread32First"
            entry = win32.buffer(_THREAD_ENTRY.pack(_THREAD_ENTRY.size, 0, 0))
            while win32.invoke(step, [listed, entry])[0]:
                step, (_, thread, pid) = "Thread32Next", _THREAD_ENTRY.unpack(entry.raw)
                found[pid].append(thread)
        return found


def _is_astray(actual: CpuSet, cpus: CpuSet, given: CpuSet) -> bool:
    return actual != cpus and (actual == given or not actual <= cpus)


def _process_affinity(process: int) -> CpuSet:
    win32.call("GetProcessAffinityMask", process, own := win32.buffer(8), win32.buffer(8))
    return CpuSet(win32.number(own))


def _thread_affinity(thread: int) -> tuple[int, int]:
    win32.call("GetThreadGroupAffinity", thread, found := win32.buffer(groups.AFFINITY.size))
    return groups.unpack_affinities(found.raw)[0]


def _pin_process(process: int, cpus: CpuSet, given: CpuSet) -> bool:
    if astray := _is_astray(_process_affinity(process), cpus, given):
        win32.call("SetProcessAffinityMask", process, cpus.mask)
    return astray


def _pin_thread(thread: int, turn: int, cpus: CpuSet, given: CpuSet) -> bool:
    """Threads are dealt out over the groups, and stay in theirs until the groups change."""
    group, mask = _thread_affinity(thread)
    masks, before = groups.group_masks(cpus), groups.group_masks(given)
    if masks.keys() != before.keys() or group not in masks:
        home = list(masks)[turn % len(masks)]
    else:
        home = group
    wanted = CpuSet(masks[home])
    if home == group and not _is_astray(CpuSet(mask), wanted, CpuSet(before.get(group, 0))):
        return False
    affinity = win32.buffer(groups.AFFINITY.pack(wanted.mask, home))
    win32.call("SetThreadGroupAffinity", thread, affinity, None)
    return True
