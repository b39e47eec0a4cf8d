"""Follow the processes, containers and domains that workloads name, and give them back."""

import asyncio
import logging
import time
from contextlib import closing, suppress

from msgspec.structs import replace

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.features.domains import DomainPins
from corelot.agent.state import transitions
from corelot.agent.state.instance import Exit, Instance, Phase
from corelot.agent.store.state_store import Store
from corelot.daemon.loops import first_of
from corelot.host.enforcer import NOBODY, ProcessId
from corelot.host.linux import procfs
from corelot.host.linux.adoption import containers, processes
from corelot.host.linux.adoption.container_cgroups import ContainerCgroups, OriginalContainer
from corelot.host.linux.adoption.processes import OriginalProcess
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.process.handles import ProcessHandle
from corelot.host.linux.units.registry import UnitRegistry
from corelot.model.backoff import Backoff
from corelot.model.errors import CorelotError, explain

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 10.0  # A container or domain that is back within this keeps its CPUs.
_ASK_AGAIN = Backoff(0.5, 300.0)  # A runtime lists a container only a while after its start.


class AdoptionFeature(HostFeature[Controller]):
    """What fills a systemd unit is confined as that unit, so that it stays systemd's.

    Any other container or domain stays in its own cgroup, and any other process moves to corelot's.
    """

    _controller: Controller

    def __init__(self, store: Store, boot: str, units: UnitRegistry, *, observe: bool) -> None:
        journal = store.undo_journal("containers", boot, OriginalContainer)
        self.containers = ContainerCgroups(journal, observe=observe)
        self._processes = store.undo_journal("processes", boot, OriginalProcess)
        self._units, self._observe = units, observe
        self.domains = DomainPins(store, boot, observe=observe)
        self._directory = _ContainerDirectory()

    def start(self, controller: Controller) -> None:
        self._controller = controller
        with controller.problems.recording("adopted work"):
            for name in {*self._processes, *self.containers.journal} - controller.wanted.keys():
                self._give_back(name)

    async def run(self) -> None:
        controller = self._controller
        following: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                following = {name: task for name, task in following.items() if not task.done()}
                for name, instance in controller.state.instances.items():
                    if instance.is_adopted and name not in following:
                        following[name] = tasks.create_task(self._follow(name))
                await controller.next_change()

    def restore(self) -> list[str]:
        left = []
        for name in list(self.containers.journal):
            try:
                self.containers.release(name)
            except (OSError, CorelotError) as error:
                left.append(f"the container of {name} cannot be restored ({explain(error)})")
        return left

    def _instance(self, name: str) -> Instance | None:
        instance = self._controller.state.instances.get(name)
        return instance if instance and instance.is_adopted else None

    async def _follow(self, name: str) -> None:
        controller, subject, kept_until = self._controller, f"what {name} adopts", 0.0
        while instance := self._instance(name):
            with controller.problems.recording(subject):
                if instance.ending:
                    await self._let_go(name, Exit(None, ran=False))
                elif instance.process and instance.process != NOBODY:
                    await self._hold(name, instance.process)
                    kept_until = time.monotonic() + _GRACE_SECONDS
                else:
                    await self._look_for(instance, kept_until)
            if subject in controller.problems:
                await asyncio.sleep(_POLL_SECONDS)
        controller.problems.set(subject, None)

    async def _look_for(self, instance: Instance, kept_until: float) -> None:
        controller, name, launch = self._controller, instance.name, instance.workload.launch
        has_ended = instance.phase is Phase.GONE and not launch.container_or_domain
        if instance.phase is Phase.QUEUED or has_ended or not controller.may_start:
            await self._until_changed(instance, None)
            return
        if launch.container:
            process, missing = await self._directory.find(launch.container)
        elif launch.domain:
            process, missing = await self.domains.find(launch.domain)
        else:
            process, missing = instance.adoptee, f"process {launch.pid} has ended"
        if self._instance(name) is not instance:
            return
        is_kept = launch.container_or_domain and time.monotonic() < kept_until
        if process and procfs.is_alive(process):
            if instance.phase is Phase.GONE:
                self._update(instance.anew(instance.wanted))
            else:
                await self._take(instance, process)
        elif instance.phase is (Phase.INACTIVE if is_kept else Phase.GONE):
            await self._until_changed(instance, _POLL_SECONDS)
        elif is_kept:
            self._update(instance.inactive(f"{missing}; its place is kept for a moment"))
        else:
            controller.commit(transitions.gone(controller.state, name, missing))

    def _update(self, instance: Instance) -> None:
        self._controller.commit(self._controller.state.with_instance(instance))

    async def _take(self, instance: Instance, process: ProcessId) -> None:
        """Store the way back, and then the process. `_hold` confines it."""
        controller, name = self._controller, instance.name
        if any(
            each.ending and each.process == process for each in controller.state.instances.values()
        ):
            await controller.next_change()  # It has been renamed, and is let go first.
            return
        try:
            if instance.workload.launch.domain:
                await self.domains.check(name)
                if self._instance(name) is not instance:
                    return
            unit = self._prepare(instance, process)
        except (OSError, CorelotError) as error:
            await self._fail(name, error)
            return
        started = instance.started(process, ramping=controller.state.ramps_up(instance.workload))
        self._update(replace(started, found_unit=unit))

    def _prepare(self, instance: Instance, process: ProcessId) -> str:
        """Return the unit as which it is to be confined, if there is one."""
        controller, name = self._controller, instance.name
        if instance.workload.launch.container_or_domain:
            folder = containers.cgroup_folders(process.pid).get(UNIFIED)
            pids = cgroup_files.members(filter(None, [folder]))
            unit = self._units.unit_that_is(pids) if folder and folder.endswith(".scope") else ""
        else:
            pids = processes.tree_of(process.pid, self._others(name))
            if process.pid not in pids:
                raise CorelotError("it belongs to another workload")
            unit = self._units.unit_that_is(pids)
        if unit:
            units = {**controller.state.units, name: unit}
            self._units.check(units, [name], controller.enforcer.root)
        elif instance.workload.launch.container_or_domain:
            self.containers.follow(name, process.pid)
        elif not self._observe:
            original = processes.as_found(process, pids)
            if controller.enforcer.root:
                processes.check_way_back(original)
            self._processes.record({name: original})
        return unit

    async def _hold(self, name: str, process: ProcessId) -> None:
        """Return when the process has ended, or is to be let go."""
        controller = self._controller
        if controller.state.instances[name].phase is Phase.STARTING and procfs.is_alive(process):
            try:
                await self._confine(name)
            except (OSError, CorelotError) as error:
                await self._fail(name, error)
                return
            self._update(controller.state.instances[name].running())
            log.info("%s: adopted process %d", name, process.pid)
        with closing(ProcessHandle(process)) as handle:
            unwanted = controller.until(lambda state: bool(state.instances[name].ending))
            pins = [self.domains.keep(name)] if self._is_domain(name) else []
            await first_of(handle.ended(), unwanted, *pins)
        await self._let_go(name, Exit(None, ran=False))

    async def _confine(self, name: str) -> None:
        controller, wanted = self._controller, self._controller.wanted[name]
        if original := self._processes.get(name):
            await controller.enforcer.enter(name, wanted)
            if leaf := controller.enforcer.cgroup_folders(name):
                processes.move_descendants(original, leaf, self._others(name), idle=wanted.idle)
        controller.enforcer.adopt(name, wanted)
        controller.converge([name])
        if self._is_domain(name):
            await self.domains.apply(name)

    def _is_domain(self, name: str) -> bool:
        return bool(self._controller.state.instances[name].workload.launch.domain)

    async def _fail(self, name: str, error: OSError | CorelotError) -> None:
        await self._let_go(name, Exit(None, problem=f"cannot adopt it: {explain(error)}"))
        if instance := self._instance(name):
            await self._until_changed(instance, instance.backoff_seconds)

    async def _let_go(self, name: str, how: Exit) -> None:
        await self.domains.release(name)
        self._give_back(name)
        self._controller.commit(transitions.ended(self._controller.state, name, how))

    def _give_back(self, name: str) -> None:
        controller, enforcer = self._controller, self._controller.enforcer
        if original := self._processes.get(name):
            wanted = controller.wanted.get(name)
            stopped = not enforcer.root and bool(wanted and (wanted.idle or wanted.paused))
            processes.restore(original, lambda: enforcer.members(name), stopped=stopped)
        enforcer.release(name)
        self._processes.record({name: None})

    def _others(self, name: str) -> set[int]:
        """A shell that is adopted may have started the agent, or other workloads."""
        controller = self._controller
        others = {n: each for n, each in controller.wanted.items() if n != name}
        members = {pid for other in others for pid in controller.enforcer.members(other)}
        return members | {each.process.pid for each in others.values()}

    async def _until_changed(self, instance: Instance, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._controller.until(
                    lambda s: s.instances.get(instance.name) is not instance
                )


class _ContainerDirectory:
    """Finds containers by name, and asks the runtimes seldom unless a new one has appeared."""

    def __init__(self) -> None:
        self._lock, self._new = asyncio.Lock(), containers.NewContainers()
        self._found: dict[str, ProcessId] = {}
        self._failure, self._asked, self._due = "", 0, 0.0

    async def find(self, name: str) -> tuple[ProcessId | None, str]:
        """Return its first process, and what to say if that does not run."""
        async with self._lock:
            if self._new.have_appeared():
                self._asked, self._due = 0, 0.0
            if time.monotonic() >= self._due:
                await self._ask()
        return self._found.get(name), self._failure or f"no container called {name} is running"

    async def _ask(self) -> None:
        try:
            pids, self._failure = await asyncio.to_thread(containers.running), ""
        except CorelotError as error:
            pids, self._failure = {}, f"its container cannot be found: {error}"
        self._found = {
            name: found.identity for name, pid in pids.items() if (found := procfs.stat(pid))
        }
        self._asked += 1
        self._due = time.monotonic() + _ASK_AGAIN.after(self._asked)
