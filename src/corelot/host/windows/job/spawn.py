"""Create a command's process inside its job, so that it never runs outside."""

import ctypes
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import TypedDict

from corelot.host.windows import win32
from corelot.host.windows.job.job_object import IDLE_PRIORITY, NORMAL_PRIORITY, Job
from corelot.host.windows.win32 import Buffer, Win32Error

CANNOT_RUN, NOT_FOUND = 126, 127

_ENDINGS = ".exe", ".bat", ".cmd", ""  # Beside gradlew.bat lies gradlew, which is for Linux.
_JOB_LIST, _PREFERRED_NODE = 0x2000D, 0x20004
_UNICODE_ENVIRONMENT, _EXTENDED_STARTUP, _USE_STANDARD_HANDLES = 0x400, 0x80000, 0x100
# STARTUPINFOEXW: its own size, flags, the three standard handles, the attributes.
_STARTUP = struct.Struct("<I56xI16x3QQ")
_CREATED = struct.Struct("<QQ8x")  # The process and its first thread.
_DISK_PRIORITY, _MEMORY_PRIORITY, _BELOW_NORMAL_PRIORITY = 33, 39, 0x4000
_PRIORITIES = {_DISK_PRIORITY: (1, 2), _MEMORY_PRIORITY: (2, 5)}  # Low, and normal.
_STANDARD_HANDLES, _INHERIT = (-10, -11, -12), 0x1


class ExecSpec(TypedDict):
    """All that it takes to start a command."""

    command: list[str]
    env: dict[str, str]
    cwd: str | None
    tree: str
    """It names the job."""
    idle: bool
    node: int | None
    """The NUMA node whose memory it should prefer."""


class StartError(Exception):
    """The command could not be run."""

    def __init__(self, problem: str, status: int = CANNOT_RUN) -> None:
        super().__init__(f"cannot {problem}")
        self.status = status


def spawn(spec: ExecSpec) -> int:
    """Start the command with our standard handles, and return its handle. Or raise `StartError`."""
    program, *arguments = spec["command"]
    doing = f"enter {spec['cwd']!r}"
    try:
        if spec["cwd"]:
            os.chdir(spec["cwd"])
        doing = f"run {program!r}"
        if not (found := _find(program, spec["env"])):
            raise StartError(f"{doing}: there is no such program", NOT_FOUND)
        reset_priorities(idle=spec["idle"])
        with closing(Job.open(spec["tree"])) as job:
            process = _create(subprocess.list2cmdline([found, *arguments]), spec, job)
            with suppress(Win32Error):  # It has ended already.
                job.anchor_in(process)  # For the next agent, should we be killed.
    except (OSError, ValueError) as error:
        raise StartError(f"{doing}: {getattr(error, 'strerror', None) or error}") from None
    return process


def reset_priorities(*, idle: bool) -> None:
    """A scheduled task has low disk and memory priority, and all that we start inherits ours."""
    for kind, (low, normal) in _PRIORITIES.items():
        value = win32.buffer(struct.pack("<I", low if idle else normal))
        win32.invoke("NtSetInformationProcess", [win32.OWN_PROCESS, kind, value, len(value)])
    if win32.invoke("GetPriorityClass", [win32.OWN_PROCESS])[0] == _BELOW_NORMAL_PRIORITY:
        win32.invoke("SetPriorityClass", [win32.OWN_PROCESS, NORMAL_PRIORITY])


def check(spec: ExecSpec) -> str:
    """Return why `spawn` would not find the folder or the program, if so."""
    program, folder = spec["command"][0], spec["cwd"] or ""
    if folder and not os.path.isdir(folder):
        return f"cannot enter {folder!r}: there is no such folder"
    in_path = not os.path.dirname(program) and _find(program, spec["env"])
    if not in_path and not _find(os.path.join(folder or os.curdir, program), spec["env"]):
        return f"cannot run {program!r}: there is no such program"
    return ""


def exit_status(process: int) -> int:
    """Return it with a sign, which is how `sys.exit` takes all 32 bits."""
    return ctypes.c_int32(win32.fetch("GetExitCodeProcess", process)).value


def _find(program: str, env: Mapping[str, str]) -> str | None:
    """Windows would search our PATH rather than the command's, and Python's folder before it."""
    if os.path.dirname(program):
        found = next(filter(os.path.isfile, (program + ending for ending in _ENDINGS)), None)
    else:
        path = next((value for name, value in env.items() if name.upper() == "PATH"), "")
        found = shutil.which(program, path=path)
    return found and os.path.abspath(found)


def _create(command_line: str, spec: ExecSpec, job: Job) -> int:
    variables = sorted(spec["env"].items(), key=lambda pair: pair[0].upper())
    block = "".join(f"{name}={value}\0" for name, value in variables) + "\0"
    environment = win32.buffer(block.encode("utf-16-le", "surrogatepass"))
    priority = IDLE_PRIORITY if spec["idle"] else NORMAL_PRIORITY
    flags = priority | _UNICODE_ENVIRONMENT | _EXTENDED_STARTUP
    created = win32.buffer(_CREATED.size)
    with _attributes(job, spec["node"]) as attributes:
        fields = _USE_STANDARD_HANDLES, *_standard_handles(), ctypes.addressof(attributes)
        startup = win32.buffer(_STARTUP.pack(_STARTUP.size, *fields))
        what = None, command_line, None, None, True, flags
        try:
            win32.call("CreateProcessW", *what, environment, None, startup, created)
        except Win32Error as error:
            if error.code != win32.INVALID_PARAMETER or spec["node"] is None:
                raise
            # Only this call looks at which node it is.
            return _create(command_line, {**spec, "node": None}, job)
    process, thread = _CREATED.unpack(created.raw)
    win32.close(thread)
    return int(process)


def _standard_handles() -> Iterator[int]:
    for which in _STANDARD_HANDLES:
        handle = win32.invoke("GetStdHandle", [which])[0]
        win32.invoke("SetHandleInformation", [handle, _INHERIT, _INHERIT])  # It may be closed.
        yield handle


@contextmanager
def _attributes(job: Job, node: int | None) -> Iterator[Buffer]:
    """The list only points to its values, so they have to live as long as it does."""
    win32.invoke("InitializeProcThreadAttributeList", [None, 2, 0, size := win32.buffer(8)])
    listed = win32.buffer(win32.number(size))
    win32.call("InitializeProcThreadAttributeList", listed, 2, 0, size)
    jobs = win32.buffer(struct.pack("<Q", job.handle))
    preferred = win32.buffer(struct.pack("<H", node or 0))
    try:
        win32.call("UpdateProcThreadAttribute", listed, 0, _JOB_LIST, jobs, 8, None, None)
        if node is not None:  # It is only a hint, so a Windows that refuses it is no failure.
            hint = listed, 0, _PREFERRED_NODE, preferred, 2, None, None
            win32.invoke("UpdateProcThreadAttribute", hint)
        yield listed
    finally:
        win32.invoke("DeleteProcThreadAttributeList", [listed])
