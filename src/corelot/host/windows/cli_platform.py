"""Windows as a `CliPlatform`: access lists, a named pipe, and a parent in place of exec."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from corelot.formats.config.supported_keys import WINDOWS
from corelot.host.enforcer import ProcessId
from corelot.host.environment import own_variables
from corelot.host.windows import pipe_client, processes, security, unsupported, win32
from corelot.host.windows.detach import start_apart
from corelot.host.windows.job import exec_spec, shim, spawn
from corelot.host.windows.win32 import Win32Error
from corelot.model.errors import CorelotError, InputError
from corelot.model.workload import Workload

_READ, _WRITE, _APPEND_ONLY = 0x80000000, 0x40000000, 0x4 | 0x80 | 0x100000
_SHARED, _CREATE_ALWAYS, _OPEN_ALWAYS, _NO_LINKS = 0x7, 2, 4, 0x200000
_EXCLUSIVE, _WITHOUT_WAITING, _LOCK_IS_HELD = 0x2, 0x1, 33
_LOGIN_VARIABLES = re.compile(
    r"ALLUSERSPROFILE|(LOCAL)?APPDATA|(COMMON)?PROGRAM(FILES.*|W6432|DATA)|COMPUTERNAME|COMSPEC"
    r"|HOME(DRIVE|PATH)|NUMBER_OF_PROCESSORS|OS|PATHEXT|PROCESSOR_.+|PSMODULEPATH|PUBLIC"
    r"|SYSTEM(DRIVE|ROOT)|TE?MP|USER(DOMAIN|NAME|PROFILE)|WINDIR"
)

connect = pipe_client.Connection
is_alive = processes.is_alive
check_workload = unsupported.check_workload


def default_home() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", "corelot")


def runtime_folder(name: str) -> None:
    """The home will do, since Windows does not let an agent's open files be deleted."""


def login_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _LOGIN_VARIABLES.fullmatch(name)}


def is_stopped(process: ProcessId) -> bool:
    """Windows has no plain way to ask."""
    return False


def make_private_folder(path: Path) -> None:
    if path.is_dir():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    private = security.only_for_us(*security.ADMINISTRATORS, inherited=True)
    try:
        win32.call("CreateDirectoryW", str(path), private)
    except Win32Error:
        if not path.is_dir():
            raise


def is_ours(path: Path, *, alone: bool) -> bool:
    """Files inherit who may write them, so even the home itself must not be open to all."""
    try:
        owner, open_to_all = security.of_file(str(path))
    except Win32Error:
        path.lstat()  # If it has gone, that is the error to raise.
        raise
    return owner in (security.own_user(), *security.ADMINISTRATORS) and not open_to_all


@cache
def protect_home(path: Path) -> None:
    """What is stored there is run, so an elevated agent must not share it with anything less."""
    try:
        (new := path / f"{os.getpid()}.new").touch()
    except PermissionError:
        raise CorelotError(f"{path} is an elevated agent's; {pipe_client.ELEVATE}") from None
    owner = security.of_file(str(new)).owner
    new.unlink()
    if not security.is_elevated():
        return
    # Only with elevation can a file be given to the administrators.
    owners = {security.of_file(str(each)).owner for each in path.glob("*.db*")}
    if owner in security.ADMINISTRATORS and not owners.issubset(security.ADMINISTRATORS):
        raise CorelotError(
            f"{path} was written without elevation, so an elevated agent does not run what it "
            "holds; set CORELOT_HOME, or run `corelot down` without elevation and delete it"
        )
    security.keep_from_lower_integrity(str(path))


def open_private(path: Path, flags: int) -> int:
    # The C library only pretends to append, which a command that inherits the handle would not.
    if flags & os.O_APPEND:
        rights = _APPEND_ONLY
    else:
        rights = _READ | _WRITE if flags & (os.O_WRONLY | os.O_RDWR) else _READ
    how = _CREATE_ALWAYS if flags & os.O_TRUNC else _OPEN_ALWAYS
    try:
        handle = win32.call("CreateFileW", str(path), rights, _SHARED, None, how, _NO_LINKS, 0)
    except Win32Error as error:
        raise OSError(0, error.strerror, str(path)) from None
    return win32.descriptor_of(handle, flags & os.O_APPEND)


def lock(descriptor: int, *, wait: bool) -> bool:
    flags, first_byte = _EXCLUSIVE if wait else _EXCLUSIVE | _WITHOUT_WAITING, win32.buffer(32)
    try:
        win32.call("LockFileEx", win32.handle_of(descriptor), flags, 0, 1, 0, first_byte)
    except Win32Error as error:
        if error.code != _LOCK_IS_HELD:
            raise
        return False
    return True


def lock_name(name: str) -> Callable[[], None]:
    """The lock in the home will do."""
    return lambda: None


def name_lock_holder(name: str) -> None:
    pass


def is_missing(workload: Workload) -> bool:
    own = own_variables("", "", "", ProcessId(0, 0))
    spec = exec_spec.prepare(workload, os.environ, own)
    has_folder = not spec["cwd"] or os.path.isdir(spec["cwd"])
    return has_folder and "$(" not in workload.launch.command[0] and bool(spawn.check(spec))


def start_detached(command: Sequence[str], given: bytes, log: int, env: Mapping[str, str]) -> bytes:
    agent = start_apart(command, log, env)
    with agent.output:
        with suppress(OSError), agent.input:  # If it has ended, there is no answer either.
            agent.input.write(given)
        # One line, since a virtual environment's python.exe keeps the pipe open.
        return agent.output.readline()


def check_user(name: str) -> None:
    raise InputError(WINDOWS.refusals["user"])


def exec_command(workload: Workload, placed: Mapping[str, str]) -> tuple[int, str]:
    """Be the shim of a command that shares our console."""
    process = processes.identify(os.getpid())
    where = placed["instance"], placed["cpus"], placed["numa"]
    own = own_variables(*where, process, placed.get("policy", ""))
    security.show_to_all_our_logons()
    shim.leave_keys_to_the_command()
    try:
        command = spawn.spawn(exec_spec.prepare(workload, os.environ, own))
    except spawn.StartError as error:
        return error.status, str(error)
    with win32.closing(command):
        win32.wait([command])
        return spawn.exit_status(command), ""
