"""Who owns what. Users are named by their SIDs, such as S-1-5-18."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from corelot.host.windows import win32
from corelot.host.windows.win32 import Argument, Buffer, Win32Error

ADMINISTRATORS = "S-1-5-18", "S-1-5-32-544"  # The system, and the group.
_CROWDS = "S-1-1-0", "S-1-5-4", "S-1-5-11", "S-1-5-32-545"  # Everyone, and kinds of all users.
_QUERY_TOKEN, _ADJUST_PRIVILEGES, _TOKEN_USER, _ENABLED = 0x8, 0x20, 1, 0x2
_ACCESS, _OWNER_AND_ACCESS = 0x4, 0x1 | 0x4
_TOKEN_INTEGRITY, _HIGH_INTEGRITY, _LABEL, _A_FILE = 25, 0x3000, 0x10, 1
_READ_AND_RELABEL, _SHARED, _OPEN_EXISTING, _ALSO_A_FOLDER = 0x800A0000, 0x7, 3, 0x2000000
_RIGHTS_TO_CHANGE = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_DESCRIPTOR = struct.Struct("<4xI8xI")  # Where its owner and its access list start.
_LIST, _ENTRY, _ALLOWS = struct.Struct("<4xH2x"), struct.Struct("<BxHI"), 0
_ATTRIBUTES = struct.Struct("<I4xQ8x")


class FileAccess(NamedTuple):
    """Who owns a file, and whether all users may write it."""

    owner: str
    open_to_all: bool


@cache
def own_user() -> str:
    return user_of(win32.OWN_PROCESS)


def user_of(process: int) -> str:
    return _sid_in_token(process, _TOKEN_USER)


def is_elevated() -> bool:
    return int(_own_integrity().rpartition("-")[2]) >= _HIGH_INTEGRITY


def enable_privilege(name: str) -> None:
    identifier = win32.fetch("LookupPrivilegeValueW", None, name)
    one = win32.buffer(struct.pack("<IQI", 1, identifier, _ENABLED))
    token = win32.fetch("OpenProcessToken", win32.OWN_PROCESS, _ADJUST_PRIVILEGES)
    with win32.closing(token):
        win32.call("AdjustTokenPrivileges", token, False, one, 0, None, None)


def only_for_us(*others: str, inherited: bool = False) -> Buffer:
    """Return the SECURITY_ATTRIBUTES of an object that we own, and that nobody else may open.

    If we are elevated, our own user may not write it without that.
    """
    entries = (f"(A;{'OICI' * inherited};FA;;;{user})" for user in (own_user(), *others))
    descriptor = _parsed(f"O:{own_user()}D:P{''.join(entries)}{_label(inherited=inherited)}")
    return win32.buffer(_ATTRIBUTES.pack(_ATTRIBUTES.size, descriptor))


def keep_from_lower_integrity(folder: str) -> None:
    """Let no program that is less privileged than we are write the folder, or anything in it."""
    present, label, defaulted = win32.buffer(4), win32.buffer(8), win32.buffer(4)
    descriptor = _parsed(_label(inherited=True))
    win32.call("GetSecurityDescriptorSacl", descriptor, present, label, defaulted)
    how = _READ_AND_RELABEL, _SHARED, None, _OPEN_EXISTING, _ALSO_A_FOLDER, 0
    with win32.closing(win32.call("CreateFileW", folder, *how)) as handle:
        what = handle, _A_FILE, _LABEL, None, None, None, win32.number(label)
        if error := win32.invoke("SetSecurityInfo", what)[0]:
            raise Win32Error("SetSecurityInfo", error)


def show_to_all_our_logons() -> None:
    """Or this process, if elevated, would seem to have gone. Its label still forbids changes."""
    with suppress(Win32Error):
        win32.call("SetKernelObjectSecurity", win32.OWN_PROCESS, _ACCESS, _parsed(_our_logons()))


def of_file(path: str) -> FileAccess:
    return ownership(_sized("GetFileSecurityW", path, _OWNER_AND_ACCESS).raw)


def of_object(handle: int) -> FileAccess:
    return ownership(_sized("GetKernelObjectSecurity", handle, _OWNER_AND_ACCESS).raw)


def ownership(descriptor: bytes) -> FileAccess:
    """Read a self-relative security descriptor. One without an access list allows everything."""
    owner, access = _DESCRIPTOR.unpack_from(descriptor)
    is_open = not access or any(user in _CROWDS for user in _writers(descriptor, access))
    return FileAccess(_sid(descriptor, owner) if owner else "", is_open)


def _our_logons() -> str:
    return "D:" + "".join(f"(A;;GA;;;{user})" for user in (own_user(), *ADMINISTRATORS))


def _label(*, inherited: bool) -> str:
    return f"S:(ML;{'OICI' * inherited};NW;;;{_own_integrity()})"


def _own_integrity() -> str:
    return _sid_in_token(win32.OWN_PROCESS, _TOKEN_INTEGRITY)


def _sid_in_token(process: int, kind: int) -> str:
    with win32.closing(win32.fetch("OpenProcessToken", process, _QUERY_TOKEN)) as token:
        found = _sized("GetTokenInformation", token, kind)
    [address] = struct.unpack_from("<Q", found.raw)
    return _sid(found.raw, address - ctypes.addressof(found))


@cache
def _parsed(text: str) -> int:
    """Return the address of a security descriptor, which is never freed."""
    descriptor = win32.buffer(8)
    win32.call("ConvertStringSecurityDescriptorToSecurityDescriptorW", text, 1, descriptor, None)
    return win32.number(descriptor)


def _writers(descriptor: bytes, start: int) -> Iterator[str]:
    [count] = _LIST.unpack_from(descriptor, start)
    start += _LIST.size
    for _ in range(count):
        kind, size, rights = _ENTRY.unpack_from(descriptor, start)
        if kind == _ALLOWS and rights & _RIGHTS_TO_CHANGE:
            yield _sid(descriptor, start + _ENTRY.size)
        start += size


def _sid(data: bytes, start: int) -> str:
    revision, count, authority = struct.unpack_from("BB6s", data, start)
    parts = struct.unpack_from(f"<{count}I", data, start + 8)
    return "-".join(map(str, ("S", revision, int.from_bytes(authority, "big"), *parts)))


def _sized(function: str, *arguments: Argument) -> Buffer:
    """Call a function that ends in a buffer, its size, and the size that it needs."""
    _, error = win32.invoke(function, [*arguments, None, 0, size := win32.buffer(4)])
    if error != win32.INSUFFICIENT_BUFFER:
        raise Win32Error(function, error)
    found = win32.buffer(win32.number(size))
    win32.call(function, *arguments, found, len(found), size)
    return found
