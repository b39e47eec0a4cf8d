"""The operating system that we run on. Each has a module `platform` that is a `Platform`.

Features that only Linux has are refused elsewhere by `check_settings` and `check_workload`,
so their code uses `host.linux` directly. What the agent imports for them must load everywhere.
"""

import asyncio
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from corelot.host.checks import CheckResult, TscDiscovery
from corelot.host.enforcer import Enforcer, Meter, ProcessId
from corelot.host.launcher import Folders, Launcher, ProcessHandle
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc
from corelot.model.workload import Workload, WorkloadType


class Machine(Protocol):
    """The machine that we run on, which may change."""

    def topology(self, cpus: CpuSet, nodes: NumaSet) -> Topology:
        """Return that part of the machine: the very same object while nothing changes."""


class Platform(Protocol):
    """What the agent needs of an operating system."""

    @property
    def KIND(self) -> OperatingSystem: ...  # noqa: N802

    @property
    def ENDING_SIGNALS(self) -> Sequence[int]: ...  # noqa: N802

    # The machine.

    def read_live(self) -> Topology:
        """Return all of it, whatever the caller is confined to."""

    def permitted(self) -> tuple[CpuSet, NumaSet]: ...

    def live_machine(self) -> Machine: ...

    def save_live(self, destination: Path, tsc: Tsc | None) -> None:
        """Capture a snapshot that `read_machine` reads on any system."""

    def boot_id(self) -> str: ...

    def unused_seconds(self) -> dict[int, float]:
        """Return for how long each CPU has been idle."""

    def numa_memory(self) -> dict[int, tuple[int, int]]:
        """Return the bytes that are available on each NUMA node, and of how many."""

    def discover_tsc(self) -> TscDiscovery: ...

    def diagnose(self, topology: Topology, settings: AgentSettings) -> list[CheckResult]: ...

    def conflicting_daemons(self) -> list[str]:
        """Return the running programs that are known to write what corelot writes."""

    def check_settings(self, settings: AgentSettings) -> None:
        """Raise `FieldError` for a key under `agent` that this system has no means for."""

    # Processes.

    def identify(self, pid: int) -> ProcessId:
        """Raise `ProcessLookupError` if it has gone."""

    def identify_adoptee(self, pid: int) -> ProcessId:
        """Raise `InputError` unless the agent could confine this process, and restore it."""

    def check_domains(self) -> None:
        """Raise `InputError` unless the agent could follow and pin libvirt's domains."""

    def are_related(self, one: int, other: int) -> bool:
        """Tell whether one of two processes that are to be adopted descends from the other."""

    def is_alive(self, process: ProcessId) -> bool: ...

    def watch(self, process: ProcessId) -> ProcessHandle: ...

    def pipe_readers(self, pids: Collection[int]) -> dict[int, set[int]]:
        """Return those whose input is the output of others of them, each with those others."""

    def is_paused(self, name: str, process: ProcessId, unit: str, root: CgroupRoot | None) -> bool:
        """Tell whether an instance is paused now. This takes no agent, and changes nothing."""

    def has_cgroups(self, name: str) -> bool:
        """Tell whether an agent of this name has left any."""

    def threads_meter(self, threads: Sequence[int]) -> Meter: ...

    def launcher(self, folders: Folders) -> Launcher: ...

    def open_enforcer(
        self,
        name: str,
        *,
        stored: CgroupRoot | None,
        setting: str | None,
        ours: Collection[int],
        adopting: bool,
        rebooted: bool,
        remember: Callable[[CgroupRoot | None], None],
        on_shutdown: Sequence[str],
    ) -> Enforcer:
        """The system is to run `on_shutdown` before it stops the workloads itself."""

    # The agent's own process.

    def detach(self) -> list[str]:
        """Part from the command that called `start_detached`, and from what it passed on.

        Return what this process may not get rid of.
        """

    def has_inherited_limits(self) -> bool:
        """Tell whether this process has limits that it cannot lift, and that others may lack."""

    def has_stricter_limits(self, pid: int) -> bool:
        """Tell whether a process may do less than this one in some way, and more in none."""

    def on_ending_signal(self, callback: Callable[[], None]) -> None:
        """Have the running loop call it."""

    def listening(
        self, address: Path, protocol: Callable[[], asyncio.Protocol]
    ) -> AbstractAsyncContextManager[None]:
        """Serve those who `cli_platform.connect`."""

    def caller(self, transport: asyncio.BaseTransport) -> tuple[int, bool]:
        """Return the pid at the other end, and whether its user is ours, as the kernel knows."""


def _choose() -> Platform:
    if os.name == "nt":  # Unlike `sys.platform`, this has mypy check both on any system.
        from corelot.host.windows import platform as windows

        return windows
    from corelot.host.linux import platform as linux

    return linux


platform = _choose()


def tsc_needed_by(workloads: Iterable[Workload]) -> Tsc | None:
    """Asking creates a VM for a moment, so only a machine that is to run VMs is asked."""
    has_vms = any(each.type is WorkloadType.VM for each in workloads)
    return platform.discover_tsc().tsc if has_vms else None
