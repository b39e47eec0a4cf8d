"""Which containers Docker and Podman run, and in which cgroups."""

import re
import shutil
import subprocess

from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup.hierarchies import cgroups_of
from corelot.model.errors import CorelotError

_RUNTIMES = "docker", "podman"
_TIMEOUT_SECONDS = 30
_UP_TO_THE_ID = re.compile(r".*?[0-9a-f]{64}[^/]*")
DOMAIN_CGROUP = re.compile(r".*?/(machine-qemu[^/]*\.scope|[^/]*\.libvirt-qemu)")
"""The cgroup of one of libvirt's domains, with systemd and without."""


def has_runtime() -> bool:
    return any(map(shutil.which, _RUNTIMES))


def running() -> dict[str, int]:
    """Return the pid of each container's first process, by name. This waits for the runtimes."""
    runtimes, failures = [each for each in _RUNTIMES if shutil.which(each)], []
    if not runtimes:
        raise CorelotError("neither docker nor podman is on the agent's PATH")
    found: dict[str, int] = {}
    for runtime in runtimes:
        try:
            found = _running_under(runtime) | found
        except CorelotError as error:
            failures.append(str(error))
    if len(failures) == len(runtimes):
        raise CorelotError("; ".join(failures))
    return found


def cgroup_folders(pid: int) -> dict[str, str]:
    """Return those of the container or domain that a process is in, unless we are in it too."""
    own = pseudofs.read_or_empty("/proc/self/cgroup")
    # The runtime may keep the processes in a cgroup below the container's own.
    matches = {
        key: DOMAIN_CGROUP.match(folder) or _UP_TO_THE_ID.match(folder)
        for key, folder in cgroups_of(pid).items()
    }
    return {k: m[0] for k, m in matches.items() if m and m[0].rpartition("/")[2] not in own}


class NewContainers:
    """Notices containers by their processes, which costs far less than asking a runtime."""

    def __init__(self) -> None:
        self._cgroups: dict[int, str] = {}

    def have_appeared(self) -> bool:
        before = self._cgroups
        self._cgroups = {
            pid: before.get(pid) or pseudofs.read_or_empty(f"/proc/{pid}/cgroup")
            for pid in procfs.pids()
        }
        return any(map(_UP_TO_THE_ID.search, set(self._cgroups.values()) - set(before.values())))


def _running_under(runtime: str) -> dict[str, int]:
    if not (ids := _ask(runtime, "ps", "--quiet", "--no-trunc").split()):
        return {}
    # One that has gone meanwhile makes this fail, and the others are printed all the same.
    lines = _ask(runtime, "container", "inspect", "--format={{.Name}} {{.State.Pid}}", *ids)
    found = re.findall(r"^/?(\S+) ([1-9][0-9]*)$", lines, re.MULTILINE)
    return {name: int(pid) for name, pid in found}


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CorelotError(f"{command[0]} does not answer: {error}") from None
    if done.returncode and not done.stdout.strip():
        cause = done.stderr.strip().rpartition("\n")[2][:200]
        raise CorelotError(f"`{' '.join(command[:2])}` fails: {cause}")
    return done.stdout
