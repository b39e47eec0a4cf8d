"""Start, watch and stop the processes that the state calls for: one coroutine per instance."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from msgspec.structs import replace

from corelot.agent.controller import Controller
from corelot.agent.home import Home
from corelot.agent.loops.units import follow_unit
from corelot.agent.process.environment import Environment
from corelot.agent.process.stop import (
    count_left_behind,
    exit_cause,
    kill_and_release,
    signal_and_wait,
    until_empty,
)
from corelot.agent.process.vm import VmProcess
from corelot.agent.state import transitions, vms
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Exit, Instance, Phase, StopReason
from corelot.agent.store.database import StoreError
from corelot.daemon.loops import first_of
from corelot.host.enforcer import ProcessId, ResourceSpec
from corelot.host.environment import own_variables
from corelot.host.launcher import HeldProcess, Launcher, ProcessHandle
from corelot.host.platform import platform
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import Workload, WorkloadType

log = logging.getLogger(__name__)

_MOST_STARTS = 4  # Each is a starting interpreter, on the few CPUs that the agent has.
_RETRY_SECONDS = 1.0
_FLUSH_SECONDS = 5.0  # For QEMU to write its disks out, once the guest has had its time.
_MOST_KILLED = 10_000
_ADOPTED = "adopted after the state was lost; it runs the command that it had then"


class Supervisor:
    """Has a `_InstanceRunner` for each instance that is placed."""

    def __init__(
        self, controller: Controller, home: Home, launcher: Launcher, environment: Environment
    ) -> None:
        self.controller = controller
        self.home = home
        self.launcher = launcher
        self.environment = environment
        self.start_slots, self.exit_records = asyncio.Semaphore(_MOST_STARTS), launcher.exit_records
        self.killed: dict[str, str] = {}
        """The last instances that did not stop in time, until someone asks."""
        self._runners: dict[str, _InstanceRunner] = {}

    async def run(self) -> None:
        """Cancelling this lets go of the processes, and leaves them running."""
        self.exit_records.keep_only(
            each.process for each in self.controller.state.instances.values()
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.launcher.run())
            while True:
                for name in [
                    n for n in self.controller.state.allocations if n not in self._runners
                ]:
                    self._runners[name] = _InstanceRunner(self, name)
                    tasks.create_task(self._mind(name))
                for runner in self._runners.values():
                    runner.check()
                await self.controller.next_change()

    async def stop_unknown(self, name: str, process: ProcessId) -> None:
        """Stop what a lost state left in its cgroup, in the default way."""
        self.controller.enforcer.adopt(
            name, ResourceSpec(process=process, cpus=EMPTY, numa_nodes=EMPTY)
        )
        usual = Workload(name=name)
        with closing(platform.watch(process)) as handle:
            await signal_and_wait(
                self.controller, name, handle, usual.stop_signal, usual.stop_timeout
            )
        await kill_and_release(self.controller, name)
        self.controller.problems.set(name, None)

    async def _mind(self, name: str) -> None:
        try:
            await self._runners[name].run()
        finally:
            del self._runners[name]


class _InstanceRunner:
    """Looks after one instance for as long as it has an allocation."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self._supervisor, self._controller, self._name = supervisor, supervisor.controller, name
        self._guest: VmProcess | None = None
        self._waiting: tuple[Callable[[], bool], asyncio.Event] | None = None

    async def run(self) -> None:
        while self._placed:
            if self._instance.is_adopted:  # A feature of the host follows those.
                await self._until(lambda: not self._placed or not self._instance.is_adopted)
            elif self._instance.unit and (units := self._controller.units):
                await follow_unit(self._controller, units, self._name)
            elif process := self._instance.process:
                self._meet_guest()
                with closing(platform.watch(process)) as handle:
                    await self._adopt(handle)
            elif await self._may_start():
                with suppress(StoreError):
                    if not self._adopt_unknown():
                        await self._start()
                await self._wait_for_disk()

    def check(self) -> None:
        if self._waiting and self._waiting[0]():
            self._waiting[1].set()

    @property
    def _placed(self) -> bool:
        return self._name in self._controller.state.allocations

    @property
    def _instance(self) -> Instance:
        return self._controller.state.instances[self._name]

    @property
    def _has_cpus(self) -> bool:
        placement = self._controller.state.placement(self._name)
        return bool(placement and placement.cpus)

    @property
    def _is_startable(self) -> bool:
        is_due = self._has_cpus and not self._instance.process and not self._instance.is_external
        return is_due and self._controller.may_start

    def _meet_guest(self) -> None:
        is_vm = self._instance.workload.type is WorkloadType.VM
        self._guest = (
            VmProcess(self._controller, self._supervisor.home, self._name) if is_vm else None
        )

    async def _may_start(self) -> bool:
        waiting = self._instance
        if waiting.phase is Phase.BACKOFF:
            with suppress(TimeoutError):
                async with asyncio.timeout(waiting.backoff_seconds):
                    await self._until(lambda: not self._placed or self._instance is not waiting)

        def is_due() -> bool:
            return (self._has_cpus and self._controller.may_start) or self._instance.attached

        await self._until(lambda: not self._placed or is_due())
        return self._is_startable

    def _adopt_unknown(self) -> bool:
        """Take what runs under its name for it, since the state may have been lost."""
        controller, name = self._controller, self._name
        if process := controller.enforcer.unknown().get(name):
            adopted = replace(self._instance.started(process).running(), message=_ADOPTED)
            controller.commit(controller.state.with_instance(adopted))
            controller.enforcer.adopt(name, controller.wanted[name])
            controller.converge([name])
            log.warning("%s: %s", name, _ADOPTED)
        return bool(process)

    async def _start(self) -> None:
        workload = self._instance.workload
        self._meet_guest()
        try:
            rate = vms.rate_for(self._controller.state, self._name) if self._guest else None
            async with self._supervisor.start_slots:
                held = await self._start_held()
        except (OSError, CorelotError) as error:
            if self._placed and not self._instance.process:
                self._controller.commit(
                    transitions.ended(self._controller.state, self._name, _failure(error))
                )
            return
        with closing(held):
            if not self._record_start(workload, held.handle.process, rate):
                await self._dismiss(held)
                return
            problem = await self._open(held)
            if not problem:
                log.info("%s: started as process %d", self._name, held.handle.process.pid)
                problem = await self._bring_up(held.handle)
            await self._wait_and_reap(held.handle, problem)

    def _record_start(self, workload: Workload, process: ProcessId, rate: int | None) -> bool:
        """Tell whether the process is to go on. Much may have changed while it was created."""
        if self._is_startable and self._instance.workload == workload:
            started = self._instance.started(
                process, ramping=self._controller.state.ramps_up(workload)
            )
            with suppress(StoreError):
                self._controller.commit(
                    self._controller.state.with_instance(replace(started, tsc_hz=rate))
                )
                return True
        return False

    async def _start_held(self) -> HeldProcess:
        with ExitStack() as stack:
            passed = stack.enter_context(self._guest.inheritance()) if self._guest else ()
            return await self._supervisor.launcher.start_held(self._name, passed)

    async def _dismiss(self, held: HeldProcess) -> None:
        """Or it would leave a note, and nobody would come for that."""
        held.handle.kill()
        await held.handle.ended()
        await self._supervisor.launcher.flush(self._name)
        self._supervisor.exit_records.discard(held.handle.process)

    async def _open(self, held: HeldProcess) -> str:
        """Confine the process, then let it run its command. Return why it could not."""
        state, wanted = self._controller.state, self._controller.wanted[self._name]
        cpus = state.allocations[self._name].cpus or wanted.cpus
        placed = state.placement(self._name)
        nodes, policy = placed.numa_nodes if placed else EMPTY, state.memory_policy(self._name)
        own = own_variables(self._name, str(cpus), str(nodes), wanted.process, policy)
        workload = self._instance.workload
        if self._guest:
            workload = replace(workload, launch=self._guest.launch())
        try:
            inherited = self._supervisor.environment.inherited(self._instance.inherited)
            spec = self._supervisor.launcher.prepare(workload, inherited, own)
            for warning in await self._controller.enforcer.enter(self._name, wanted):
                log.warning("%s: %s", self._name, warning)
            return await held.open(spec)
        except (OSError, CorelotError) as error:
            held.handle.kill()
            return _failure(error).problem

    async def _adopt(self, handle: ProcessHandle) -> None:
        unfinished = handle.alive and self._instance.phase is Phase.STARTING
        await self._wait_and_reap(handle, await self._bring_up(handle) if unfinished else "")

    async def _bring_up(self, handle: ProcessHandle) -> str:
        """Record that it runs, which a VM does once it is pinned. Return why it could not."""
        problem = ""

        async def boot(guest: VmProcess) -> None:
            nonlocal problem
            problem = await guest.boot(handle)

        if self._guest:
            await first_of(boot(self._guest), self._until(lambda: bool(self._instance.ending)))
        if not problem:
            await self._record_running()
        return problem

    async def _wait_and_reap(self, handle: ProcessHandle, problem: str = "") -> None:
        """Wait for the process to end or to be unwanted, clear its tree away, and record that."""
        began = time.monotonic()
        waits = [self._work_is_over(handle), self._until(lambda: bool(self._instance.ending))]
        await first_of(*waits, *([self._guest.follow_migrations()] if self._guest else []))
        seconds, name, records = time.monotonic() - began, self._name, self._supervisor.exit_records
        left_behind = (
            0 if self._instance.ending else await count_left_behind(self._controller, name)
        )
        is_due = (self._instance.ending or left_behind) and not self._controller.wanted[name].paused
        timed_out = bool(is_due) and not await self._ask_to_stop(handle)
        oom_kills = self._controller.enforcer.oom_kills(name)
        handle.kill()
        await kill_and_release(self._controller, name)
        await handle.ended()
        await self._supervisor.launcher.flush(name)
        if (status := handle.exit_status()) is None:
            status = records.exit_status(handle.process)
        cause = (
            "" if problem else exit_cause(self._instance, status, left_behind, timed_out, oom_kills)
        )
        log_tail = self._guest.log_tail() if self._guest else ""
        how = Exit(status, seconds, not records.never_ran(handle.process), problem, log_tail, cause)
        log.info(
            "%s: %s", name, problem or (cause and f"it {cause}") or f"ended with status {status}"
        )
        if timed_out and self._instance.ending in (StopReason.REMOVE, StopReason.SHUTDOWN):
            last = list(self._supervisor.killed.items())[-_MOST_KILLED:]
            self._supervisor.killed = {**dict(last), name: f"it {cause}"}
        await self._record(lambda state: transitions.ended(state, self._name, how))
        self._supervisor.exit_records.discard(handle.process)
        if self._guest:
            self._guest.forget()

    async def _work_is_over(self, handle: ProcessHandle) -> None:
        await handle.ended()
        if self._instance.attached:  # As under taskset, what the command leaves running stays.
            await until_empty(self._controller, self._name)

    async def _ask_to_stop(self, handle: ProcessHandle) -> bool:
        """Tell whether it stopped in time."""
        workload, in_time = self._instance.workload, True
        timeout = _FLUSH_SECONDS if self._guest else workload.stop_timeout
        if self._guest and self._instance.ending:
            in_time = await self._guest.power_down(workload.stop_timeout)
        stopped = await signal_and_wait(
            self._controller, self._name, handle, workload.stop_signal, timeout
        )
        return in_time and stopped

    async def _record_running(self) -> None:
        await self._record(lambda state: state.with_instance(self._instance.running()))

    async def _record(self, change: Callable[[State], State]) -> None:
        """Store a fact, however long the disk takes to accept it."""
        while True:
            try:
                return self._controller.commit(change(self._controller.state))
            except StoreError:
                await self._wait_for_disk()

    async def _wait_for_disk(self) -> None:
        while self._controller.store.problem:
            await asyncio.sleep(_RETRY_SECONDS)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._waiting = holds, (event := asyncio.Event())
            try:
                await event.wait()
            finally:
                self._waiting = None


def _failure(error: OSError | CorelotError) -> Exit:
    return Exit(None, problem=f"cannot start: {explain(error)}")
