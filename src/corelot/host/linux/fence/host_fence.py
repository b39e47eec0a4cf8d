"""Keep other processes and interrupts off the dedicated CPUs, and let them back."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from corelot.allocate.fence.cpuset_plan import Fence
from corelot.allocate.fence.mask_plan import MaskChange, OriginalMasks, plan_masks
from corelot.host.conflicts import ConflictBackoff, conflict_message
from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.host.linux.affinity.thread_pins import KERNEL_KEEPS_PINS
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.fence import irqbalance
from corelot.host.linux.fence.cpusets import HostCpusets
from corelot.host.linux.fence.foreign_tasks import ForeignTasks, Interrupts, Threads
from corelot.host.linux.owner_file import OwnerFile
from corelot.host.linux.systemd import manager as systemd
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError, explain
from corelot.model.node import AgentSettings

THREADS, INTERRUPTS, CPUSETS, IRQBALANCE = "threads", "interrupts", "cpusets", "irqbalance"
DEFAULT_VARIABLE = "CORELOT_ISOLATE_HOST"
_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old CPUs.
_MASKS_TAKE_OFFLINE_CPUS = procfs.kernel_release() >= (6, 3)

Ours = Callable[[], Collection[int]]
_Ban = Callable[[CpuSet, OriginalMasks, Callable[[OriginalMasks], None]], None]


class FenceOff(NamedTuple):
    """Why the host is not fenced."""

    cause: str
    remedy: str


def why_off(settings: AgentSettings) -> FenceOff | None:
    opt_in = "set isolate_host: true to move the other processes here"
    if settings.observe:
        return FenceOff("the agent only observes", "remove observe")
    if settings.isolate_host is False:
        return FenceOff("isolate_host is false", "remove that setting")
    if os.geteuid() != 0:
        return FenceOff("only root can move other processes", "run as root")
    if settings.isolate_host:
        return None
    if not systemd.is_running():
        return FenceOff("isolate_host is off without systemd", opt_in)
    if in_container():
        return FenceOff("isolate_host is off in a container", opt_in)
    if os.environ.get(DEFAULT_VARIABLE) == "false":
        return FenceOff(f"{DEFAULT_VARIABLE} is false", "unset it")
    return None


def in_container() -> bool:
    """Only the host's own top cgroup has no type."""
    return any(map(os.path.exists, ("/run/systemd/container", f"{CGROUPS}/cgroup.type")))


def can_use_cpusets() -> bool:
    return os.geteuid() == 0 and systemd.is_running() and UNIFIED in find_hierarchies()


class HostFence:
    """Moves threads and interrupts, narrows cpusets and tells irqbalance, in a safe order."""

    def __init__(
        self,
        journal: UndoJournal[OriginalMasks],
        owner_file: OwnerFile,
        foreign_tasks: Mapping[str, ForeignTasks] | None = None,
        ban: _Ban = irqbalance.ban,
    ) -> None:
        """The journal has the original masks by kind. Only the holder of the file may fill it."""
        self.journal, self._owner_file, self._ban = journal, owner_file, ban
        self._foreign_tasks = foreign_tasks or {THREADS: Threads(), INTERRUPTS: Interrupts()}
        self.cpusets: HostCpusets | None = None
        self.fence = Fence()
        self._conflicts = ConflictBackoff()
        self._seen: set[str] = set()
        self._written: dict[str, CpuSet] = {}
        self.moved: dict[int, CpuSet] = {}
        """The masks that the last sweep gave to threads."""
        self._immovable: set[str] = set()
        """Those that the kernel never allows to be moved."""
        self._obstacles: dict[str, tuple[CpuSet, str]] = {}
        self.awaited = EMPTY
        """Offline CPUs that masks can get back only once they are online."""

    def sweep(self, fence: Fence, ours: Ours) -> None:
        """`ours` gives the pids to leave alone. With nothing to avoid, all is put back."""
        if fence.avoid != self.fence.avoid:
            self._conflicts, self._immovable = ConflictBackoff(), set()
        known = self._seen if fence == self.fence else set()
        self.fence, self._obstacles, self.moved, self.awaited = fence, {}, {}, EMPTY
        if not fence.avoid and not self.journal:
            return
        self._attempt(CPUSETS, partial(self._change_cpusets, ours))
        self._attempt(IRQBALANCE, self._tell_irqbalance)
        seen: set[str] = set()
        for kind in self._foreign_tasks:
            seen.update(self._clear(kind, fence.avoid, ours, known=known))
        if KERNEL_KEEPS_PINS and CPUSETS in self.journal:
            self._unpin_confined()
        self._seen, self._immovable = seen, self._immovable & seen
        self._written = {key: cpus for key, cpus in self._written.items() if key in seen}

    def add_offline_cpus(self) -> None:
        """Call this once corelot's cgroups are gone: outside a cpuset, no CPU returns by itself."""
        is_fenced = self.fence.avoid or CPUSETS in self.journal
        if not is_fenced and _MASKS_TAKE_OFFLINE_CPUS and cpu_lists.offline() and _may_return():
            self._written = {}
            self._clear(THREADS, EMPTY, set, is_last=True)
            self._keep(THREADS, OriginalMasks())

    def fence_new_cgroups(self) -> None:
        self._attempt(CPUSETS, self._change_cpusets)

    def find_irqbalance(self) -> None:
        if IRQBALANCE not in self._obstacles:  # One that hangs holds the agent up.
            self._attempt(IRQBALANCE, self._tell_irqbalance)

    def problems(self, cpus: CpuSet | None = None) -> list[str]:
        """Say what has failed; with `cpus`, only what may still run on those."""
        found = [text for on, text in self._obstacles.values() if cpus is None or on & cpus]
        return [found[0] + f" (and {len(found) - 1} more)" * (len(found) > 1)] if found else []

    def other_owner(self) -> str:
        """Say which other agent fences the host, if one does."""
        holder = self._owner_file.other_holder
        return holder and (
            f"the agent of {holder} isolates the host, and only one can. "
            f"If its state is lost, remove {self._owner_file.path}"
        )

    def release(self) -> None:
        """Let another agent fence the host, once nothing is left to undo."""
        if not self.journal:
            self._owner_file.drop()

    def own_cpus(self, folder: str) -> CpuSet:
        """Return the CPUs to which the operator confines a cgroup, or none if to all."""
        return self.cpusets.own_cpus(self._record(CPUSETS), folder) if self.cpusets else EMPTY

    def _attempt(self, kind: str, step: Callable[[], None]) -> None:
        self._obstacles.pop(kind, None)
        try:
            step()
        except (OSError, CorelotError) as error:
            self._obstacles[kind] = self.fence.avoid, explain(error)

    def _tell_irqbalance(self) -> None:
        self._ban(self.fence.avoid, self._record(IRQBALANCE), partial(self._keep, IRQBALANCE))

    def _change_cpusets(self, ours: Ours | None = None) -> None:
        if not self.cpusets:
            return
        change = self.cpusets.plan(self._record(CPUSETS), self.fence)
        if ours and (writes := change.writes):
            # Threads first get masks that fit both the old cpusets and the new. What the kernel
            # will make of those is stored too, in case the agent dies before it has undone that.
            # systemd would then write the old cpusets again.
            online = cpu_lists.online()
            cpusets = [*writes.values(), *map(change.actual.get, writes)]
            resets = {(cpus or change.everything) & online for cpus in cpusets}
            self._clear(THREADS, self.fence.avoid | change.returned, ours, resets=resets)
            self._obstacles = {}  # Those that could not move may be able to afterwards.
        self.cpusets.apply(change, self._record(CPUSETS), partial(self._keep, CPUSETS))

    def _clear(
        self,
        kind: str,
        avoid: CpuSet,
        ours: Ours,
        *,
        resets: Collection[CpuSet] = (),
        known: Collection[str] = (),
        is_last: bool = False,
    ) -> Collection[str]:
        """Return all tasks of this kind. Moving one that was `known` counts as a repair."""
        foreign_tasks, offline = self._foreign_tasks[kind], cpu_lists.offline()
        tried = set(self._immovable)
        housekeeping = self.fence.housekeeping - avoid
        for _ in range(_MOST_PASSES):
            actual = foreign_tasks.masks(ours())
            record, moves = plan_masks(
                self._record(kind),
                actual,
                avoid=avoid,
                housekeeping=lambda key: foreign_tasks.within(key, housekeeping) or housekeeping,
                offline=offline,
                resets=resets,
                parents=foreign_tasks.parents(),
                presumed=self._presumer(kind, offline if avoid or is_last else EMPTY),
            )
            waiting = {
                key
                for key, move in moves.items()
                if actual[key] == move.cpus - offline and self._written.get(key) == move.cpus
            }
            due = moves.keys() - tried - waiting
            is_waiting = bool(waiting) and _may_return()
            if is_waiting and not avoid and not _MASKS_TAKE_OFFLINE_CPUS:
                self.awaited = offline
            failed = moves.keys() & self._obstacles.keys()
            # What has become a workload's thread needs its record again once it is let go.
            earlier = self._record(kind).exceptions
            for key in filter(foreign_tasks.exists, earlier.keys() - actual.keys()):
                record.exceptions[key] = earlier[key]
            # A cpuset that is still narrow hides whether a thread has its own mask back.
            is_needed = avoid or due or is_waiting or failed or CPUSETS in self.journal
            self._keep(kind, record if is_needed else OriginalMasks())
            if not due:
                break
            for key in due:
                self._move(foreign_tasks, key, moves[key], actual[key], is_repair=key in known)
            tried |= due
        return actual

    def _unpin_confined(self) -> None:
        """A mask that only mirrors the operator's cpuset would follow children out of it."""
        own_cpus, cpus_of = cache(self.own_cpus), cache(cpu_lists.of_cgroup)
        for thread, mask in self.moved.items():
            folder = cpu_lists.cgroup_of(thread)
            if own_cpus(folder) and mask == cpus_of(folder):
                with suppress(OSError):
                    os.sched_setaffinity(thread, procfs.ANY_CPU)

    def _presumer(self, kind: str, offline: CpuSet) -> Callable[[str, CpuSet], CpuSet]:
        """A thread can lack CPUs that it would have had, had they not been offline or fenced."""
        if kind != THREADS:
            return lambda _, mask: mask
        isolated, online = cpu_lists.isolated(), cpu_lists.online()
        is_fenced = bool(self._seen and self._record(CPUSETS))

        def presumed(key: str, mask: CpuSet) -> CpuSet:
            if offline and online - isolated <= mask:
                return mask | offline - isolated
            if is_fenced and key not in self._seen:
                folder = cpu_lists.cgroup_of(int(key))
                fenced = cpu_lists.of_cgroup(folder)
                if mask & online in (fenced, fenced - isolated):
                    whole = self.own_cpus(folder) or cpu_lists.of_cgroup(CGROUPS) | offline
                    return mask | (whole if mask & isolated else whole - isolated)
            return mask

        return presumed

    def _move(
        self,
        foreign_tasks: ForeignTasks,
        key: str,
        move: MaskChange,
        mask: CpuSet,
        *,
        is_repair: bool,
    ) -> None:
        if key in self._conflicts.yielded():
            what = f"the CPUs of {foreign_tasks.describe(key)}"
            self._obstacles[key] = mask, conflict_message(what, procfs.conflicting_daemons())
            return
        try:
            if not foreign_tasks.move(key, move):
                self._immovable.add(key)
                return
        except OSError as error:
            cause = f"cannot move {foreign_tasks.describe(key)}: {error.strerror}"
            self._obstacles[key] = mask, cause
            return
        self._written[key] = move.cpus
        if key.isdigit():
            self.moved[int(key)] = move.cpus
        if is_repair and mask & self.fence.avoid:
            self._conflicts.repaired(key)

    def _record(self, kind: str) -> OriginalMasks:
        return self.journal.get(kind, OriginalMasks())

    def _keep(self, kind: str, record: OriginalMasks) -> None:
        if (record or None) == self.journal.get(kind):
            return
        if record and not self._owner_file.take():
            raise CorelotError(self.other_owner())
        self.journal.record({kind: record or None})
        self.release()


def _may_return() -> bool:
    """CPUs that were turned off at boot are not expected back."""
    return "nosmt" not in pseudofs.read_or_empty("/proc/cmdline")
