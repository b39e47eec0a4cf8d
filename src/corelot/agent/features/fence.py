"""Fence the dedicated CPUs from the rest of the machine, and keep the fence up to date."""

import asyncio
import time
from contextlib import suppress

from corelot.agent.controller import Controller
from corelot.agent.features.host import FenceStatus
from corelot.agent.home import Home
from corelot.agent.state.agent_state import State
from corelot.agent.store.state_store import Store
from corelot.allocate.fence.cpuset_plan import Fence, host_cpus
from corelot.allocate.fence.mask_plan import OriginalMasks
from corelot.host.enforcer import NOBODY, ProcessId
from corelot.host.linux import cpu_lists
from corelot.host.linux.affinity.restore_after_reset import AffinityResets
from corelot.host.linux.cgroup.events import CgroupEvents, inode
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.fence import host_fence
from corelot.host.linux.fence.cpusets import HostCpusets
from corelot.host.linux.fence.host_fence import HostFence
from corelot.host.linux.owner_file import OwnerFile
from corelot.host.linux.systemd.bus import Manager
from corelot.host.linux.units.registry import UnitRegistry
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import Qos

_OWNER_FILE = "/run/corelot-isolate_host"
_SUBJECT, _EVENTS = "isolate_host", "other cgroups"
_TICK_SECONDS, _LONGEST_PAUSE = 2.0, 10.0
_PAUSE_PER_SECOND_OF_WORK = 400  # So that a machine with many threads pays about 0.25% of a CPU.


class FenceFeature(FenceStatus):
    """Moves the fence with the agent's state, with the cgroup tree, and every few seconds."""

    _controller: Controller

    def __init__(self, home: Home, store: Store, boot: str, units: UnitRegistry) -> None:
        journal = store.undo_journal("isolation", boot, OriginalMasks)
        self._host_fence = HostFence(journal, OwnerFile(_OWNER_FILE, str(home.path)))
        self._name, self._has_started = home.name, False
        self._manager = Manager(of_user=False)
        self._paths: dict[tuple[str, ProcessId | None], str] = {}
        self._failure, self._in_use = "", asyncio.Event()
        self._is_lifted = False
        self._events: CgroupEvents | None = None
        if host_fence.can_use_cpusets():
            self._host_fence.cpusets = HostCpusets(units, self._manager, home.name)

    def start(self, controller: Controller) -> None:
        self._controller, self._has_started = controller, True
        if self._host_fence.cpusets and not self._controller.state.settings.observe:
            self._watch_cgroups()
        self._controller.listeners.append(lambda _old, _new: self._update())
        self._update(sweep=True)

    async def run(self) -> None:
        """The fence outlives the agent only for dedicated work that does."""
        try:
            await self._keep_up()
        finally:
            state = self._controller.state
            allocations = state.allocations.items()
            holders = (state.instances[name] for name, each in allocations if each.cpus)
            self._is_lifted = not any(each.process or each.unit for each in holders)
            self._update()

    async def _keep_up(self) -> None:
        await self._in_use.wait()
        due = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if time.monotonic() >= due:
                began = time.process_time()
                self._update(sweep=True)
                pause = (time.process_time() - began) * _PAUSE_PER_SECOND_OF_WORK
                due = time.monotonic() + min(pause, _LONGEST_PAUSE - _TICK_SECONDS)
            elif self._host_fence.fence.avoid:  # One that has restarted acts after ten seconds.
                self._host_fence.find_irqbalance()

    def widen_slices(self) -> None:
        """Widen slices first, since the kernel gives a unit only CPUs that its slice has."""
        standing = self._host_fence.fence
        if standing.avoid and standing.managed:
            with suppress(OSError, CorelotError):  # The update that follows reports it.
                if (opened := standing.opened_for(self._wanted())) is not standing:
                    self._sweep(opened)

    def why_unfenced(self, cpus: CpuSet) -> str:
        state = self._controller.state
        if off := host_fence.why_off(state.settings):
            return off.cause
        self._react()
        if shared := cpus - state.dedicated:
            return f"it runs on CPUs {shared} in place of its own"
        if (
            problem := self._host_fence.other_owner()
            or self._failure
            or "".join(self._host_fence.problems(cpus))
        ):
            return problem
        if cpus <= _kept_for_domains(state):
            return "its domain is not running"
        if kept := cpus - self._host_fence.fence.avoid:
            return f"the host keeps CPU {kept}, since it has no other; set reserved_cpus"
        return "processes outside the container are out of reach" * host_fence.in_container()

    def restore(self) -> list[str]:
        if not self._has_started:  # Without the state, it cannot tell our threads from others.
            return []
        self._failure = ""
        try:
            self._sweep(Fence())
        except (OSError, CorelotError) as error:
            self._failure = explain(error)
        if events := self._events:
            self._events = None
            for descriptor in events.descriptors:
                asyncio.get_running_loop().remove_reader(descriptor)
            events.close()
        self._manager.close()
        problems = [*filter(None, [self._failure]), *self._host_fence.problems()]
        if awaited := self._host_fence.awaited:
            problems.append(
                f"this kernel gives threads CPUs {awaited} back only once those are online"
            )
        return [f"{_SUBJECT}: {problem}" for problem in problems]

    def close(self) -> None:
        self._host_fence.release()  # The last agent may have died before it recorded anything.

    def return_offline_cpus(self) -> None:
        fence = self._host_fence
        if self._has_started and (
            fence.journal or (fence.cpusets and self._controller.enforcer.root)
        ):
            with suppress(OSError, CorelotError):  # The next agent finds what is left stored.
                self._host_fence.add_offline_cpus()

    def _update(self, *, sweep: bool = False) -> None:
        try:
            wanted = self._wanted()
            if sweep or wanted != self._host_fence.fence:
                self._failure = ""
                self._sweep(wanted)
        except (OSError, CorelotError) as error:
            self._failure = explain(error)
            self._in_use.set()
        state = self._controller.state
        problems = [self._failure, *self._host_fence.problems()]
        if state.settings.isolate_host and state.dedicated and not state.settings.observe:
            problems.append(self._host_fence.other_owner())
        elif state.dedicated:  # Nobody asked for the fence, so each instance says what it lacks.
            problems = []
        self._controller.problems.set(_SUBJECT, "; ".join(filter(None, problems)))

    def _wanted(self) -> Fence:
        state = self._controller.state
        dedicated = state.dedicated - _kept_for_domains(state)
        if not dedicated or self._is_lifted or host_fence.why_off(state.settings):
            return Fence()
        self._in_use.set()
        if self._host_fence.other_owner():
            return Fence()
        housekeeping = host_cpus(
            state.node_state, dedicated, cpu_lists.online() - cpu_lists.isolated()
        )
        return Fence(dedicated - housekeeping, housekeeping, self._managed())

    def _managed(self) -> dict[str, CpuSet] | None:
        """Without cgroups, workloads lie among other processes, and cpusets would take them too."""
        controller, cpusets = self._controller, self._host_fence.cpusets
        if not cpusets or not controller.enforcer.root:
            return None
        state = controller.state
        found = {controller.enforcer.root.removeprefix(CGROUPS): cpu_lists.possible()}
        keys = {name: (unit, state.instances[name].process) for name, unit in state.units.items()}
        self._paths = {k: self._paths.get(k) or cpusets.path_of(k[0]) for k in keys.values()}
        paths = {name: self._paths[key] for name, key in keys.items()}
        for name in (name for name, each in controller.wanted.items() if each.container):
            if folder := controller.enforcer.cgroup_folders(name).get(UNIFIED):
                paths[name] = folder.removeprefix(CGROUPS)
        for name, path in paths.items():
            allocation = state.allocations[name]
            is_reclaimed = allocation.request.qos is Qos.RECLAIMED
            found[path] = state.node_state.lent if is_reclaimed else allocation.cpus
        return found

    def _sweep(self, fence: Fence) -> None:
        self._react()
        try:
            self._host_fence.sweep(fence, self._our_pids)
        finally:
            if self._host_fence.journal:
                self._in_use.set()
            self._remember_masks()

    def _watch_cgroups(self) -> None:
        try:
            self._events = events = CgroupEvents(self._name)
        except OSError as error:
            self._controller.problems.set(_EVENTS, f"cannot watch them: {explain(error)}")
            return
        self._resets = AffinityResets(self._manager, self._host_fence.own_cpus)
        if root := self._controller.enforcer.root:
            first = inode(root)  # Later cgroups came while the controller was on.
            self._resets.undo((), {each for each in events.watched if inode(each) > first})
        self._resets.remember(self._resets.read_masks(events.watched))
        for descriptor in events.descriptors:
            asyncio.get_running_loop().add_reader(descriptor, self._react)
        self._in_use.set()

    def _react(self) -> set[int]:
        """Return the threads whose affinity the kernel had reset."""
        reset: set[int] = set()
        if self._events:
            with self._controller.problems.recording(_EVENTS):
                changes, managed = self._events.read(), self._host_fence.fence.managed or ()
                reset = self._resets.undo(changes.entered, changes.reset)
                reshaped = (f"{folder}/".removeprefix(CGROUPS) for folder in changes.reshaped)
                if any(path.startswith(each) for each in reshaped for path in managed):
                    self._host_fence.fence_new_cgroups()
        return reset

    def _remember_masks(self) -> None:
        if self._events:
            self._resets.accept(self._host_fence.moved)
            masks = self._resets.read_masks(self._events.watched)
            self._resets.remember(masks, but=self._react())

    def _our_pids(self) -> set[int]:
        controller = self._controller
        # A unit has its CPUs before it is confined, and a sweep would undo its threads' pins.
        units = controller.state.units
        awaited = {name: unit for name, unit in units.items() if name not in controller.wanted}
        for name, unit in awaited.items():
            if controller.units:
                controller.units.follow(name, unit)
        names = (*controller.wanted, *awaited)
        trees = (pid for name in names for pid in controller.enforcer.members(name))
        return {*trees, *(each.process.pid for each in controller.wanted.values())}


def _kept_for_domains(state: State) -> CpuSet:
    """libvirt could not start a domain whose own pins name fenced CPUs."""
    return CpuSet.union(
        state.node_state.kept_for(allocation)
        for name, allocation in state.allocations.items()
        if (instance := state.instances[name]).workload.launch.domain
        and instance.process in (None, NOBODY)
    )
