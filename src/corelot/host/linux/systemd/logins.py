"""Whether an agent outlives the login that started it."""

import os
import pwd
import re
from contextlib import closing, suppress

from corelot.host.linux import pseudofs
from corelot.host.linux.systemd import manager as systemd, shutdown_unit
from corelot.host.linux.systemd.bus import LOGIND, Manager
from corelot.model.errors import CorelotError

_SESSION = re.compile(r"/session-[^/\n]+\.scope\b")


def leave_session(name: str) -> None:
    """Without cgroups of its own, an agent would stay in the scope that logind ends."""
    if systemd.is_running() and _SESSION.search(_own_cgroups()) and _manager_stays():
        properties = shutdown_unit.dependencies_of_scopes(name)
        properties.append(("Description", ("s", "corelot and its workloads")))
        # Delegated, it is not stopped when one process in it runs out of memory.
        properties.append(("DelegateControllers", ("as", [])))
        with suppress(CorelotError):  # It can run where it is.
            systemd.start_scope(f"{name}-{os.getpid()}.scope", os.getpid(), properties)


def foreseen_danger(*, takes_scope: bool) -> str:
    """Say what would end an agent that is started from here when its user logs out, if anything."""
    if _manager_stays():
        return ""
    if takes_scope or f"/user@{os.geteuid()}.service/" in _own_cgroups():
        return "the user's systemd stops at the last logout"
    if _SESSION.search(_own_cgroups()) and _kills_sessions():
        return "logind has KillUserProcesses=yes"
    return ""


def _own_cgroups() -> str:
    return pseudofs.read_or_empty("/proc/self/cgroup")


def _manager_stays() -> bool:
    """Tell whether the systemd that would make our scope runs with nobody logged in."""
    if os.geteuid() == 0:
        return True
    try:
        return os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(os.geteuid()).pw_name}")
    except KeyError:
        return False


def _kills_sessions() -> bool:
    with suppress(CorelotError), closing(Manager(of_user=False, service=LOGIND)) as logind:
        return bool(logind.get(logind.path, "Manager", "KillUserProcesses"))
    return False
