"""Facts about processes, and how one is stopped."""

import asyncio
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from corelot.host.enforcer import ProcessId
from corelot.host.environment import tree_mark
from corelot.host.windows import win32
from corelot.host.windows.job.job_object import KILLED, object_name
from corelot.host.windows.job.shim import CONSOLE_EVENTS
from corelot.host.windows.win32 import Win32Error

TERMINATE, DUPLICATE, SET, SUSPEND, QUERY = 0x1, 0x40, 0x200, 0x800, 0x1000
_SYNCHRONIZE, _SET_EVENT = 0x100000, 0x2
_SNAPSHOT_OF_MODULES = 0x8 | 0x10  # Of 64 and of 32 bits.
_MODULE_ENTRY = struct.Struct("<I44x512s520x")  # Its own size, and the name.
_MEMORY_COUNTERS = struct.Struct("<I12xQ48xQ")  # Its own size, the working set, the private bytes.


def identify(pid: int) -> ProcessId:
    try:
        with win32.closing(win32.call("OpenProcess", QUERY, False, pid)) as handle:
            return ProcessId(pid, _started(handle))
    except Win32Error:
        raise ProcessLookupError(f"process {pid} has gone") from None


def open_process(process: ProcessId, rights: int = 0) -> int | None:
    """Return a handle of this very process, which may have ended."""
    try:
        handle = win32.call("OpenProcess", rights | QUERY | _SYNCHRONIZE, False, process.pid)
    except Win32Error:
        return None
    if _started(handle) == process.started:
        return handle
    win32.close(handle)
    return None


def is_alive(process: ProcessId) -> bool:
    if (handle := open_process(process)) is None:
        return False
    with win32.closing(handle):
        return win32.wait([handle], 0) is None


def kill(process: ProcessId) -> None:
    if handle := open_process(process, TERMINATE):
        with win32.closing(handle), suppress(Win32Error):  # One that is ending refuses.
            win32.call("TerminateProcess", handle, KILLED)


def ask_to_stop(process: ProcessId, stop_signal: str) -> None:
    """Have its shim press the keys. Any other process has no console to itself, and is killed."""
    if stop_signal in CONSOLE_EVENTS:
        name = object_name(tree_mark(process), stop_signal)
        with (
            suppress(Win32Error),
            win32.closing(win32.call("OpenEventW", _SET_EVENT, False, name)) as event,
        ):
            win32.call("SetEvent", event)
            return
    kill(process)


def has_module(pid: int, name: str) -> bool:
    """Tell whether a process has loaded a DLL. `name` is in lower case."""
    with (
        suppress(Win32Error),
        win32.closing(win32.call("CreateToolhelp32Snapshot", _SNAPSHOT_OF_MODULES, pid)) as listed,
    ):
        step, entry = "Module32FirstW", win32.buffer(_MODULE_ENTRY.pack(_MODULE_ENTRY.size, b""))
        while win32.invoke(step, [listed, entry])[0]:
            step, (_, found) = "Module32NextW", _MODULE_ENTRY.unpack(entry.raw)
            if found.decode("utf-16-le", "replace").partition("\0")[0].lower() == name:
                return True
    return False


def private_memory(handle: int) -> int:
    """Return about how many bytes of its own a process has in memory."""
    counters = win32.buffer(_MEMORY_COUNTERS.pack(_MEMORY_COUNTERS.size, 0, 0))
    win32.call("K32GetProcessMemoryInfo", handle, counters, _MEMORY_COUNTERS.size)
    _, resident, committed = _MEMORY_COUNTERS.unpack(counters.raw)
    return int(min(resident, committed))


def _started(handle: int) -> int:
    created, *others = (win32.buffer(8) for _ in range(4))
    win32.call("GetProcessTimes", handle, created, *others)
    return win32.number(created)


class ProcessHandle:
    """One process, followed until it ends. A handle tells the status to anyone, parent or not."""

    def __init__(self, process: ProcessId) -> None:
        self.process, self._handle = process, open_process(process)

    @property
    def alive(self) -> bool:
        return self._handle is not None and win32.wait([self._handle], 0) is None

    def ask_to_stop(self, stop_signal: str, pids: Collection[int]) -> None:
        """The keys reach all that share the shim's console. Without it, none can be asked."""
        if self.alive and stop_signal in CONSOLE_EVENTS:
            # Java answers Ctrl-Break with a thread dump, and goes on.
            is_java = any(has_module(pid, "jvm.dll") for pid in pids)
            ask_to_stop(self.process, "INT" if is_java else stop_signal)
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                kill(identify(pid))

    def kill(self) -> None:
        kill(self.process)

    async def ended(self) -> None:
        if self.alive:
            loop: Any = asyncio.get_running_loop()  # It has no public way to wait for a handle.
            await loop._proactor.wait_for_handle(self._handle)

    def exit_status(self) -> int | None:
        return None if self._handle is None else win32.fetch("GetExitCodeProcess", self._handle)

    def close(self) -> None:
        if self._handle is not None:
            win32.close(self._handle)
            self._handle = None
