"""Linux as a `CliPlatform`: file modes, a Unix socket, and exec."""

import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from corelot.formats.config.supported_keys import LINUX
from corelot.formats.config.workloads import keys_set_in
from corelot.formats.text.fields import FieldError
from corelot.host.enforcer import ProcessId
from corelot.host.environment import own_variables
from corelot.host.linux import procfs
from corelot.host.linux.process import exec_spec, pre_exec
from corelot.model.workload import Qos, Workload

_CREDENTIALS, _TIMEVAL = struct.Struct("iII"), struct.Struct("ll")
_CHUNK = 1 << 16

login_variables = exec_spec.login_variables
is_alive = procfs.is_alive


def default_home() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/corelot")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "corelot")


def runtime_folder(name: str) -> Path | None:
    # Not a user's folder under /run: that comes and goes with their logins.
    uid = os.geteuid()
    path = Path(f"/tmp/{name}-{uid}" if uid else f"/run/{name}")
    try:
        return path if is_ours(path, alone=True) else None
    except FileNotFoundError:
        return path if os.access(path.parent, os.W_OK, effective_ids=True) else None
    except OSError:
        return None


def is_stopped(process: ProcessId) -> bool:
    found = procfs.stat_of(process)
    return found is not None and found.state in "Tt"


def make_private_folder(path: Path) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)


def is_ours(path: Path, *, alone: bool) -> bool:
    if not alone:
        return path.stat().st_uid in (0, os.geteuid())
    found = path.lstat()
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def protect_home(path: Path) -> None:
    """Privilege goes by the user here."""


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)


def lock(descriptor: int, *, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_name(name: str) -> Callable[[], None] | None:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_abstract(name))
        listener.listen(socket.SOMAXCONN)  # Only so that the kernel tells others who we are.
    except OSError:
        listener.close()
        # Any user can take any such name, and that must keep out no agent.
        return None if name_lock_holder(name) else listener.close
    return listener.close


def name_lock_holder(name: str) -> ProcessId | None:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.setblocking(False)
        probe.connect(_abstract(name))
        pid, is_ours = peer_of(probe)
        if is_ours and procfs.is_alive(holder := procfs.identify(pid)):
            return holder
    return None


def _abstract(name: str) -> str:
    return f"\0{name}-{os.geteuid()}"


def is_missing(workload: Workload) -> bool:
    launch = workload.launch
    program = launch.command[0]
    folders = [""] if "/" in program else os.get_exec_path({**os.environ, **launch.env})
    paths = (os.path.join(launch.cwd or "", folder, program) for folder in folders)
    has_folder = not launch.cwd or os.path.isdir(launch.cwd)
    return has_folder and "$(" not in program and not any(map(os.path.exists, paths))


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """An address holds only 107 bytes, so reach the socket through a descriptor."""
    folder = os.open(path.parent, os.O_PATH | os.O_CLOEXEC)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def peer_of(connection: socket.socket) -> tuple[int, bool]:
    """Return the pid at the other end, and whether its user is ours."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid == os.geteuid()


class _Connection(socket.socket):
    def exchange(self, request: bytes, seconds: float, on_silence: Callable[[], None]) -> bytes:
        self.settimeout(seconds)
        unsent, chunks = memoryview(request), []
        while True:
            try:
                if unsent:
                    unsent = unsent[self.send(unsent) :]
                elif chunk := self.recv(_CHUNK):
                    chunks.append(chunk)
                else:
                    return b"".join(chunks)
            except TimeoutError:
                on_silence()


def connect(address: Path, seconds: int) -> _Connection:
    connection = _Connection(socket.AF_UNIX)
    try:
        # With Python's own timeout, a full backlog would be refused at once.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL.pack(seconds, 0))
        with short_address(address) as short:
            connection.connect(short)
        if not peer_of(connection)[1]:
            raise PermissionError
    except OSError as error:
        connection.close()
        raise TimeoutError if isinstance(error, BlockingIOError) else error from None
    return connection


def start_detached(command: Sequence[str], given: bytes, log: int, env: Mapping[str, str]) -> bytes:
    import subprocess  # It would slow every `run`.

    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, stderr=log, env=env, start_new_session=True
    ).stdout


def check_workload(workload: Workload) -> None:
    LINUX.check(keys_set_in(workload))
    if workload.launch.pid and workload.request.qos is Qos.RECLAIMED and os.geteuid():
        raise FieldError("only root could give a process its priority back; use sudo", "qos")


def check_user(name: str) -> None:
    exec_spec.find_user(name)


def exec_command(workload: Workload, placed: Mapping[str, str]) -> tuple[int, str]:
    process = procfs.identify(os.getpid())
    where = placed["instance"], placed["cpus"], placed["numa"]
    own = own_variables(*where, process, placed.get("policy", ""))
    spec = exec_spec.prepare(workload, _environment_as_given(), own)
    try:
        pre_exec.exec_command(**spec)
    except pre_exec.StartError as error:
        return error.status, str(error)
    return pre_exec.CANNOT_RUN, ""


def _environment_as_given() -> dict[str, str]:
    """Python adds LC_CTYPE to its own environment under the C locale."""
    with open("/proc/self/environ", "rb") as stream:
        entries = os.fsdecode(stream.read()).split("\0")
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}
