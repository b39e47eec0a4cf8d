"""What starting and stopping a VM takes, beyond what any process does."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from corelot.agent.controller import Controller
from corelot.agent.home import Home
from corelot.agent.process import logs
from corelot.agent.state import vms
from corelot.agent.state.instance import Instance
from corelot.formats.qemu_command import managed_command, read_command
from corelot.host import qmp
from corelot.host.launcher import ProcessHandle
from corelot.host.linux import procfs
from corelot.model.errors import CorelotError
from corelot.model.tsc import format_rate, whole_khz
from corelot.model.workload import Launch

log = logging.getLogger(__name__)

_POLL_SECONDS, _CHECK_SECONDS, _EXIT_SECONDS = 0.2, 2.0, 5.0
_LAST_WORDS = 3


class VmProcess:
    """One run of a VM's QEMU. The agent is connected to it only while it asks something."""

    def __init__(self, core: Controller, home: Home, name: str) -> None:
        self._core, self._name = core, name
        self._socket, self._log = home.monitor_of(name), home.log_of(name)
        self._log_start = logs.size(self._log)
        self._monitor = -1
        # One that the last agent was starting may have got as far as running.
        self._booted = self._instance.process is not None

    @contextmanager
    def inheritance(self) -> Iterator[list[int]]:
        """Give the descriptors that QEMU is to have."""
        with qmp.listener(self._socket) as listener:
            self._monitor = listener.fileno()
            yield [self._monitor]

    def launch(self) -> Launch:
        workload, rate = self._instance.workload, self._instance.tsc_hz
        launch, invtsc = workload.launch, workload.constraints.invtsc
        command = managed_command(launch.command, self._monitor, rate, invtsc=invtsc)
        return replace(launch, command=command)

    async def boot(self, handle: ProcessHandle) -> str:
        """Pin the paused vCPUs and let them run. Else end QEMU, and return why.

        After a crash of the agent at any point, it can be done again.
        """
        backoff = self._instance.workload.guest.start_timeout
        try:
            async with asyncio.timeout(backoff):
                await self._boot()
        except TimeoutError:
            why = f"QEMU did not answer on QMP within its start_timeout of {backoff:g} s"
            if "qemu" not in os.path.basename(self._instance.workload.launch.command[0]):
                why += "; a wrapper has to pass its arguments on"
        except qmp.HungUpError:
            why = "QEMU exited before its guest ran"
            if not await _ends(handle):
                why = "its command closed the QMP socket; it has to pass its descriptors on to QEMU"
        except CorelotError as error:
            why = str(error)
        else:
            return ""
        handle.kill()
        return f"cannot start: {why}"

    async def follow_migrations(self) -> None:
        """Note when the guest has moved away, or runs here again. This never returns."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(CorelotError):
                async with qmp.connect(self._socket) as monitor:
                    away = await monitor.status() == "postmigrate"
                if away != self._instance.migrated:
                    self._core.commit(vms.with_migration(self._core.state, self._name, away=away))

    async def power_down(self, backoff: float) -> bool:
        """Press the power button, and wait for the guest to stop. Tell whether it did in time."""
        try:
            if self._booted:
                async with asyncio.timeout(backoff), qmp.connect(self._socket) as monitor:
                    if await monitor.status() == "running":
                        await monitor.execute("system_powerdown")
                        while await monitor.status() == "running":
                            await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            return False
        except qmp.QmpError:
            pass
        return True

    def log_tail(self) -> str:
        """Return the end of what this run has printed."""
        return logs.last_lines(self._log, self._log_start, _LAST_WORDS)

    def forget(self) -> None:
        with suppress(OSError):
            self._socket.unlink()

    @property
    def _instance(self) -> Instance:
        return self._core.state.instances[self._name]

    async def _boot(self) -> None:
        async with qmp.connect(self._socket) as monitor:
            vcpus = await monitor.vcpus()
            if (rate := self._instance.tsc_hz) and vcpus:
                has = await monitor.execute("qom-get", path=vcpus[0].path, property="tsc-frequency")
                if not isinstance(has, int) or whole_khz(has) != whole_khz(rate):
                    raise CorelotError(
                        f"QEMU took the TSC rate {has} in place of {format_rate(rate)}; "
                        "remove the one in its command, and give it as tsc_hz"
                    )
            if self._instance.workload.request.pins_vcpus:
                self._pin(vcpus)
            # Without it, a source reports success even if the destination has refused the guest.
            with suppress(qmp.QmpError):  # It is being received already.
                capabilities = [{"capability": "return-path", "state": True}]
                await monitor.execute("migrate-set-capabilities", capabilities=capabilities)
            self._booted = True
            stays_paused = read_command(self._instance.workload.launch.command).stays_paused
            # Above all not after a migration away, which an agent's absence may have hidden.
            if not stays_paused and await monitor.status() in ("prelaunch", "inmigrate", "paused"):
                await monitor.execute("cont")

    def _pin(self, vcpus: list[qmp.Vcpu]) -> None:
        core, name = self._core, self._name
        own = {thread for pid in core.enforcer.members(name) for thread in procfs.threads(pid)}
        if not own.issuperset(each.thread for each in vcpus):
            raise CorelotError(
                "its vCPU threads are not among its processes; start QEMU itself, "
                "not in a container or a pid namespace"
            )
        core.commit(vms.with_vcpus(core.state, name, [(each.thread, each.core) for each in vcpus]))
        if problem := core.problems.get(name):
            raise CorelotError(f"its vCPUs cannot be pinned: {problem}")
        if warning := vms.sibling_warning(core.state, name):
            log.warning("%s: %s", name, warning)


async def _ends(handle: ProcessHandle) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):
            await handle.ended()
    return not handle.alive
