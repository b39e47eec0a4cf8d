"""Move a running process and its descendants into corelot's cgroups, and put them back."""

import os
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from corelot.host.enforcer import ProcessId
from corelot.host.linux import autogroup, cpu_lists, procfs, pseudofs
from corelot.host.linux.adoption import containers
from corelot.host.linux.cgroup import root as cgroup_root
from corelot.host.linux.cgroup.hierarchies import cgroups_of
from corelot.host.linux.units.priorities import ATTRIBUTES
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError

_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_OF_AN_AGENT = re.compile(r"/corelot-[0-9a-f]{10}[./]")
_OUR_MODULES = re.compile(r"\0-m\0corelot\.agent|import corelot\.host\.")
_MOST_PASSES = 4  # A process that is born during a pass inherits from its parent.


class OriginalProcess(Struct, frozen=True):
    """A process and its descendants as they were found. Those born later get what it had."""

    process: ProcessId
    cgroups: dict[str, str]
    masks: dict[int, CpuSet]
    """By thread. An empty one stands for all the CPUs of its cgroup."""
    priorities: dict[str, dict[int, int]]
    """By attribute, and then by thread or process."""
    family: tuple[ProcessId, ...] = ()
    session: int = 0
    session_nice: int | None = None


def identify(pid: int) -> ProcessId:
    """Raise `InputError` unless this agent could confine the process, and restore it."""
    if not (found := procfs.stat(pid)) or found.ended:
        raise InputError(f"there is no process {pid}")
    if (leader := procfs.status_field(pid, "Tgid:")) != str(pid):
        raise InputError(f"{pid} is a thread; name its process, {leader}")
    if int(procfs.stat_fields(pid)[6]) & _KERNEL_THREAD:
        raise InputError(f"{pid} is a thread of the kernel")
    cgroups, command = (pseudofs.read_or_empty(f"/proc/{pid}/{f}") for f in ("cgroup", "cmdline"))
    if pid == os.getpid() or _OF_AN_AGENT.search(cgroups) or _OUR_MODULES.search(command):
        raise InputError(f"process {pid} is corelot's already")
    if found.state == "T":
        raise InputError(f"process {pid} is stopped; run `kill -CONT {pid}` first")
    if containers.cgroup_folders(pid):
        raise InputError(f"process {pid} is in a container; name that with `container`")
    if (uid := os.geteuid()) and str(uid) not in procfs.status_field(pid, "Uid:").split()[:2]:
        raise InputError(f"process {pid} is another user's; use sudo")
    return found.identity


def tree_of(pid: int, others: Collection[int]) -> list[int]:
    """Return it, and those of its descendants that nobody has put elsewhere."""
    own = pseudofs.read_or_empty(f"/proc/{pid}/cgroup")
    found = (each for each in procfs.descendants(pid) if each not in others)
    return [each for each in found if pseudofs.read_or_empty(f"/proc/{each}/cgroup") == own]


def as_found(process: ProcessId, pids: Collection[int]) -> OriginalProcess:
    everything = cpu_lists.of_cpuset(process.pid)
    masks = {t: mask for pid in pids for t, mask in procfs.thread_masks(pid)}
    priorities: dict[str, dict[int, int]] = {name: {} for name in ATTRIBUTES}
    for name, attribute in ATTRIBUTES.items():
        for task in (task for pid in pids for task in attribute.tasks(pid)):
            with suppress(ProcessLookupError, FileNotFoundError):
                priorities[name][task] = attribute.read(task)
    return OriginalProcess(
        process,
        cgroups_of(process.pid),
        {thread: EMPTY if mask == everything else mask for thread, mask in masks.items()},
        priorities,
        tuple(each.identity for each in map(procfs.stat, pids) if each),
        os.getsid(process.pid),
        autogroup.nice_of(process.pid),
    )


def check_way_back(original: OriginalProcess) -> None:
    for folder in original.cgroups.values() if os.geteuid() else ():
        if not os.access(f"{folder}/cgroup.procs", os.W_OK):
            raise InputError(f"only root could move it back to {folder}; use sudo")


def move_descendants(
    original: OriginalProcess, leaf: Mapping[str, str], others: Collection[int], *, idle: bool
) -> None:
    """Have them follow the process, which is in its new cgroup already."""
    for _ in range(_MOST_PASSES):
        found = (each for each in procfs.descendants(original.process.pid) if each not in others)
        if not (due := [pid for pid in found if cgroups_of(pid) == original.cgroups]):
            return
        for pid in due:
            with suppress(ProcessLookupError):
                for folder in set(leaf.values()):
                    cgroup_root.move(folder, pid)
                procfs.prepare_threads(pid, procfs.ANY_CPU, idle=idle)


def restore(
    original: OriginalProcess, members: Callable[[], Iterable[int]], *, stopped: bool
) -> None:
    """`stopped` says that corelot may have paused them by a signal."""
    done: set[int] = set()
    known = {each.pid for each in original.family if procfs.is_alive(each)}
    for _ in range(_MOST_PASSES):
        if not (due := known.union(members()) - done):
            break
        for pid in due:
            with suppress(ProcessLookupError, FileNotFoundError):
                _restore(original, pid)
            if stopped:
                procfs.send_signal(pid, signal.SIGCONT)
        done |= due
    for found in filter(None, map(procfs.stat, done)):
        if original.session_nice is not None and found.session == original.session:
            with suppress(OSError):
                autogroup.set_nice(found.pid, original.session_nice)


def _restore(original: OriginalProcess, pid: int) -> None:
    main = original.process.pid
    for hierarchy, folder in cgroups_of(pid).items():
        if _OF_AN_AGENT.search(folder):
            _move_back(pid, original.cgroups[hierarchy])
    for thread in procfs.threads(pid):
        mask = original.masks.get(thread, original.masks.get(main, EMPTY))
        with suppress(ProcessLookupError):
            allowed = mask & cpu_lists.of_cpuset(thread)
            os.sched_setaffinity(thread, mask if allowed else procfs.ANY_CPU)
    for name, own in original.priorities.items():
        attribute = ATTRIBUTES[name]
        for task in attribute.tasks(pid):
            if (value := own.get(task, own.get(main))) is None:
                continue
            with suppress(ProcessLookupError, PermissionError):
                # corelot sets its value on reclaimed work, and takes it from all other work.
                if (now := attribute.read(task)) != value and attribute.ours in (now, value):
                    attribute.write(task, value)


def _move_back(pid: int, origin: str) -> None:
    """If its cgroup has gone, the nearest one above that takes processes will do."""
    *nearer, top = (
        each for each in (Path(origin), *Path(origin).parents) if (each / "cgroup.procs").exists()
    )
    for folder in nearer:
        with suppress(OSError):
            pseudofs.write(f"{folder}/cgroup.procs", pid)
            return
    pseudofs.write(f"{top}/cgroup.procs", pid)
