"""Named events by which an agent finds running instances, even if its whole home was lost.

A shim holds its marker, so the name lasts exactly as long as the instance.
"""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from corelot.host.enforcer import ProcessId
from corelot.host.environment import tree_mark
from corelot.host.windows import security, win32
from corelot.host.windows.win32 import Win32Error

_QUERY_DIRECTORY, _READ_CONTROL, _SYNCHRONIZE = 0x1, 0x20000, 0x100000
_ENTRY = struct.Struct("<H6xQ16x")  # The length and the address of its name.
_LONGEST_ENTRY = 1 << 17


def leave(agent: str, instance: str, shim: ProcessId, handle: int) -> None:
    """`handle` is that of the shim."""
    name = f"Global\\{agent}-shim-{tree_mark(shim)}-{instance}"
    with win32.closing(win32.call("CreateEventW", None, True, False, name)) as event:
        win32.give(event, handle, _SYNCHRONIZE)


def find(agent: str) -> dict[str, ProcessId]:
    """Return the shim of each instance. Anyone can take a name, so the owner has to be ours."""
    found, pattern = {}, re.compile(rf"{re.escape(agent)}-shim-([0-9]+)-([0-9]+)-(.+)")
    name = f"{agent}-of-{os.getpid()}"  # An event without a name would have no owner.
    with win32.closing(win32.call("CreateEventW", None, True, False, name)) as own:
        owner = security.of_object(own).owner
    for marker in filter(None, map(pattern.fullmatch, _global_names())):
        with suppress(Win32Error):
            event = win32.call("OpenEventW", _READ_CONTROL, False, f"Global\\{marker[0]}")
            with win32.closing(event):
                if security.of_object(event).owner == owner:
                    found[marker[3]] = ProcessId(int(marker[1]), int(marker[2]))
    return found


def _global_names() -> Iterator[str]:
    entry, position = win32.buffer(_LONGEST_ENTRY), win32.buffer(4)
    folder = win32.open_native("NtOpenDirectoryObject", _QUERY_DIRECTORY, "\\BaseNamedObjects")
    with win32.closing(folder):
        one = folder, entry, len(entry), True, False, position, None
        while not win32.invoke("NtQueryDirectoryObject", one)[0]:
            length, address = _ENTRY.unpack_from(entry)
            yield ctypes.string_at(address, length).decode("utf-16-le", "replace")
