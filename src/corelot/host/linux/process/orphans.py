"""Find the workloads of a lost state where no cgroup tells of them: they are a shim's children."""

import os
from contextlib import suppress

from corelot.host.enforcer import ProcessId
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.process import shim


def find(name: str) -> dict[str, ProcessId]:
    """Return the main processes by instance. `name` is that of the home's runtime folder."""
    found = {}
    for parent in filter(lambda pid: _is_shim(pid, name), procfs.pids()):
        for child in pseudofs.read_or_empty(f"/proc/{parent}/task/{parent}/children").split():
            if (instance := _instance_of(child)) and (stat := procfs.stat(int(child))):
                found[instance] = stat.identity
    return found


def _is_shim(pid: int, name: str) -> bool:
    command = pseudofs.read_or_empty(f"/proc/{pid}/cmdline")
    if shim.__name__ not in command or f"/{name}" not in command:
        return False
    return procfs.status_field(pid, "Uid").split()[1:2] == [str(os.geteuid())]


def _instance_of(pid: str) -> str:
    """A process may have redirected its output, or written its title over its environment."""
    with suppress(OSError):
        folder, pipe = os.path.split(os.readlink(f"/proc/{pid}/fd/1"))
        if folder.endswith(f"/{shim.PIPES}"):
            return pipe.removesuffix(" (deleted)")
    environment = "\0" + pseudofs.read_or_empty(f"/proc/{pid}/environ")
    return environment.partition("\0CORELOT_INSTANCE=")[2].partition("\0")[0]
