"""Linux as a `Platform`."""

import asyncio
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from corelot.formats.text.fields import FieldError
from corelot.formats.topology.sysfs import snapshot, topology as sysfs
from corelot.host.checks import CheckResult
from corelot.host.enforcer import ProcessId
from corelot.host.linux import choose_enforcer, cli_platform, cpu_lists, procfs, tsc
from corelot.host.linux.affinity import enforcer
from corelot.host.linux.cgroup import enforcer as cgroup_enforcer
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.host.linux.machine import LiveMachine
from corelot.host.linux.process import inheritance
from corelot.host.linux.process.handles import ProcessHandle
from corelot.host.linux.process.launcher import Launcher
from corelot.host.linux.usage import free_resources, meters
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError, InputError
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc

KIND = OperatingSystem.LINUX
ENDING_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_BACKLOG = 128

read_live = sysfs.read_live
live_machine = LiveMachine
boot_id = procfs.boot_id
unused_seconds = free_resources.unused_seconds
numa_memory = free_resources.numa_memory
discover_tsc = tsc.discover
identify = procfs.identify
is_alive = procfs.is_alive
pipe_readers = procfs.pipe_readers
watch = ProcessHandle
threads_meter = meters.threads_meter
launcher = Launcher
open_enforcer = choose_enforcer.open_enforcer
has_cgroups = choose_enforcer.has_cgroups
has_inherited_limits = inheritance.has_inherited_limits
has_stricter_limits = inheritance.has_stricter_limits
conflicting_daemons = procfs.conflicting_daemons


def permitted() -> tuple[CpuSet, NumaSet]:
    """The fence keeps a shell off the dedicated CPUs, and no agent."""
    cpus, nodes = enforcer.permitted()
    return cpus | cpu_lists.fenced(), nodes


def save_live(destination: Path, tsc: Tsc | None) -> None:
    snapshot.save_snapshot(Path("/"), destination, tsc)


def diagnose(topology: Topology, settings: AgentSettings) -> list[CheckResult]:
    from corelot.host.linux import doctor
    from corelot.host.linux.power import doctor as power_doctor  # Only `doctor` needs them.

    found = doctor.diagnose(topology, settings.cgroup_root)
    return [*found, *power_doctor.diagnose_power(topology)]


def check_settings(settings: AgentSettings) -> None:
    if settings.isolate_host and not settings.observe and os.geteuid() != 0:
        raise FieldError("only root can move other processes; use sudo", "isolate_host")


def is_paused(name: str, process: ProcessId, unit: str, root: CgroupRoot | None) -> bool:
    if unit:
        from corelot.host.linux.units import registry  # Few commands need it.

        with suppress(CorelotError):  # `status` must work while systemd does not answer.
            return registry.is_paused(unit)
        return False
    if root:
        return cgroup_enforcer.is_paused(root, name)
    return procfs.is_stopped(process)


def identify_adoptee(pid: int) -> ProcessId:
    from corelot.host.linux.adoption import processes  # Few commands need it.

    return processes.identify(pid)


def are_related(one: int, other: int) -> bool:
    return one in procfs.descendants(other) or other in procfs.descendants(one)


def detach() -> list[str]:
    # `corelot run` is about to become a workload, and the agent must not be part of its tree.
    if os.fork():
        os._exit(0)
    return inheritance.reset()


def on_ending_signal(callback: Callable[[], None]) -> None:
    for number in ENDING_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, callback)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would discard exit statuses.


@asynccontextmanager
async def listening(address: Path, protocol: Callable[[], asyncio.Protocol]) -> AsyncIterator[None]:
    listener = socket.socket(socket.AF_UNIX)
    address.unlink(missing_ok=True)
    with cli_platform.short_address(address) as short:
        listener.bind(short)
    try:
        address.chmod(0o600)  # Nobody can connect before it listens.
        loop = asyncio.get_running_loop()
        with closing(await loop.create_server(protocol, sock=listener, backlog=_BACKLOG)):
            yield
    finally:
        address.unlink(missing_ok=True)


def caller(transport: asyncio.BaseTransport) -> tuple[int, bool]:
    return cli_platform.peer_of(transport.get_extra_info("socket"))


def check_domains() -> None:
    if os.geteuid():
        raise InputError("only root can follow libvirt's domains; run the agent as root")
    if not shutil.which("virsh"):
        raise InputError("virsh is not on the agent's PATH; install libvirt's clients")
