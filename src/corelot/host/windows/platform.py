"""Windows as a `Platform`."""

import asyncio
import signal
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from corelot.formats.topology.windows_snapshot import save_capture
from corelot.host.checks import TscDiscovery
from corelot.host.enforcer import Meter, ProcessId
from corelot.host.windows import doctor, machine, pipe_server, processes, security, unsupported
from corelot.host.windows.job import spawn
from corelot.host.windows.job.enforcer import JobEnforcer
from corelot.host.windows.job.launcher import Launcher
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError, InputError
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc

KIND = OperatingSystem.WINDOWS
ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGBREAK")]

live_machine = machine.LiveMachine
boot_id = machine.boot_id
unused_seconds = machine.unused_seconds
diagnose = doctor.diagnose
check_settings = unsupported.check_settings
identify = processes.identify
is_alive = processes.is_alive
watch = processes.ProcessHandle
launcher = Launcher
listening = pipe_server.listening
caller = pipe_server.caller


def read_live() -> Topology:
    return machine.LiveMachine().whole()


def permitted() -> tuple[CpuSet, NumaSet]:
    return machine.LiveMachine().permitted()


def save_live(destination: Path, tsc: Tsc | None) -> None:
    save_capture(machine.capture(), destination)


def numa_memory() -> dict[int, tuple[int, int]]:
    """Windows takes memory from any node, so none can run short by itself."""
    return {}


def discover_tsc() -> TscDiscovery:
    return TscDiscovery(None, "Windows does not tell it")


def conflicting_daemons() -> list[str]:
    """None is known."""
    return []


def pipe_readers(pids: Collection[int]) -> dict[int, set[int]]:
    """A console's keys reach all its processes at once."""
    return {}


def is_paused(name: str, process: ProcessId, unit: str, root: object) -> bool:
    """Windows has no plain way to ask."""
    return False


def has_cgroups(name: str) -> bool:
    return False


def has_inherited_limits() -> bool:
    """An agent is created with normal priority, outside the job of whoever starts it."""
    return False


def has_stricter_limits(pid: int) -> bool:
    return False


def threads_meter(threads: Sequence[int]) -> Meter:
    raise CorelotError("only a VM is metered by thread, and VMs need Linux")


def open_enforcer(name: str, **about_cgroups: object) -> JobEnforcer:
    security.show_to_all_our_logons()  # `corelot down` waits for the agent to end.
    spawn.reset_priorities(idle=False)
    return JobEnforcer(name)


def detach() -> list[str]:
    """It was created apart already."""
    return []


def on_ending_signal(callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))


def identify_adoptee(pid: int) -> ProcessId:
    raise InputError("corelot adopts processes only on Linux; give a `command` instead")


def are_related(one: int, other: int) -> bool:
    """No process is adopted here."""
    return False


def check_domains() -> None:
    raise InputError("libvirt needs Linux")
