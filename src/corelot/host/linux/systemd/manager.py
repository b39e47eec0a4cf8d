"""What corelot asks of systemd for itself."""

import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress

from corelot.host.linux import pseudofs
from corelot.host.linux.systemd.bus import Manager
from corelot.model.errors import CorelotError

INFINITY = 2**64 - 1

Properties = list[tuple[str, tuple[str, object]]]
"""Each has a name, a D-Bus signature and a value."""

_TIMEOUT_SECONDS = 30


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def is_unit(cgroup: str) -> bool:
    return is_running() and cgroup.endswith((".scope", ".service"))


def has_delegated(cgroup: str) -> bool:
    for attribute in ("trusted.delegate", "user.delegate"):
        try:
            return os.getxattr(cgroup, attribute) == b"1"
        except OSError:
            continue
    return False


def own_manager() -> Manager:
    return Manager(of_user=os.geteuid() != 0)


def own_cgroup() -> str:
    """Return the path of this process in the hierarchy by which systemd follows its units."""
    lines = pseudofs.read_or_empty("/proc/self/cgroup").splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    return paths.get("name=systemd") or paths.get("", "/")


def unit_around(cgroup: str) -> str | None:
    """Return the service or scope that holds a cgroup, if it is one of `own_manager`."""
    if uid := os.geteuid():
        cgroup = cgroup.partition(f"/user@{uid}.service/")[2]
    return next(filter(is_unit, cgroup.split("/")), None)


def logging_service() -> str:
    """Return the service that started this process, if its standard error goes to the journal."""
    stream = os.fstat(2)
    if os.environ.get("JOURNAL_STREAM") != f"{stream.st_dev}:{stream.st_ino}":
        return ""
    unit = unit_around(own_cgroup()) or ""
    return unit if unit.endswith(".service") else ""


def running_units(manager: Manager, *patterns: str) -> set[str]:
    """Return those that are active, or on their way there or back."""
    listed = manager.call("ListUnitsByPatterns", "asas", [], list(patterns))
    return {unit[0] for unit in listed if unit[3] not in ("inactive", "failed") or unit[7]}


def start_transient(manager: Manager, unit: str, properties: Properties) -> None:
    """Queue its start. Once it has ended, systemd forgets it even if it failed."""
    given = [*properties, ("CollectMode", ("s", "inactive-or-failed"))]
    manager.call("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", given, [])


def start_scope(unit: str, pid: int, properties: Properties) -> None:
    """Move a process into a new scope, and wait until systemd has done all that follows from it."""
    # The default for TasksMax is meant for one service, and here all workloads would share it.
    properties = [*properties, ("PIDs", ("au", [pid])), ("TasksMax", ("t", INFINITY))]
    with closing(own_manager()) as manager:
        start_transient(manager, unit, properties)
        if not wait_until(lambda: f"/{unit}" in pseudofs.read(f"/proc/{pid}/cgroup")):
            raise CorelotError(f"systemd did not start {unit}")
        _drain_queue(manager)


def wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def drain_queue() -> None:
    with suppress(CorelotError), closing(own_manager()) as manager:
        _drain_queue(manager)


def _drain_queue(manager: Manager) -> None:
    """systemd answers only once it has collected ended units and brought its cgroups up to date."""
    manager.get(manager.path, "Manager", "Version")


def attach(unit_cgroup: str, subgroup: str, pid: int) -> None:
    """Have systemd move a process into a delegated unit, from where its owner may not."""
    above, unit = os.path.split(unit_cgroup)
    # A service with `User=` is the system's, though its processes are the user's.
    of_user = f"/user@{os.geteuid()}.service/" in f"{above}/"
    with closing(Manager(of_user=of_user)) as manager:
        manager.call("AttachProcessesToUnit", "ssau", unit, subgroup, [pid])


def announcer() -> Callable[[], None]:
    """Return how a `Type=notify` service says that it is ready. Workloads must not inherit that."""
    address = re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", ""))

    def announce() -> None:
        if address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(b"READY=1", address)

    return announce
