"""The one way into Windows' libraries. Structures travel as bytes, laid out for 64 bits."""

import ctypes
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from corelot.model.errors import CorelotError

Buffer: TypeAlias = "ctypes.Array[ctypes.c_char]"
Argument: TypeAlias = "int | str | Buffer | None"

FILE_NOT_FOUND, ACCESS_DENIED, INVALID_PARAMETER = 2, 5, 87
INSUFFICIENT_BUFFER, ALREADY_EXISTS, MORE_DATA = 122, 183, 234
OWN_PROCESS = (1 << 64) - 1  # As a result, the same value is INVALID_HANDLE_VALUE.
FOR_EVER, TIMED_OUT = 0xFFFFFFFF, 258
TICKS_PER_SECOND = 10_000_000

_NO_SUCH_FUNCTION = 127
_UNICODE_STRING, _OBJECT_ATTRIBUTES = struct.Struct("<HH4xQ"), struct.Struct("<I12xQ24x")
# All others return 32 bits, and leave the rest of the register undefined.
_GIVE_HANDLES = (
    *("CreateEventW", "CreateFileW", "CreateJobObjectW", "CreateNamedPipeW", "GetStdHandle"),
    *("CreateToolhelp32Snapshot", "OpenEventW", "OpenJobObjectW", "OpenProcess", "OpenThread"),
)


class Win32Error(OSError):
    """A call into Windows has failed."""

    def __init__(self, function: str, code: int) -> None:
        self.code = code
        super().__init__(0, f"{function}: {_meaning(code)}")

    def __str__(self) -> str:
        return str(self.strerror)


def invoke(function: str, arguments: Sequence[Argument]) -> tuple[int, int]:
    """Return the result and the last error, whatever they mean."""
    if (found := _find(function)) is None:
        return 0, _NO_SUCH_FUNCTION
    _windows.set_last_error(0)
    result = found(*(ctypes.c_void_p(a) if isinstance(a, int) else a for a in arguments))
    return result, _windows.get_last_error()


def call(function: str, *arguments: Argument) -> int:
    """Call a function that fails with zero, or with an invalid handle."""
    result, error = invoke(function, arguments)
    if result in (0, OWN_PROCESS):
        raise Win32Error(function, error)
    return result


def call_native(function: str, *arguments: Argument) -> None:
    """Call one of ntdll's, which return a status."""
    status, error = invoke(function, arguments)
    if status >> 31:
        raise Win32Error(function, invoke("RtlNtStatusToDosError", [status])[0])
    if error == _NO_SUCH_FUNCTION:
        raise Win32Error(function, error)


def open_native(function: str, rights: int, path: str) -> int:
    """Open an object by its path in the kernel's namespace, which Win32's names cannot reach."""
    text = buffer(path.encode("utf-16-le"))
    string = buffer(_UNICODE_STRING.pack(len(text), len(text), ctypes.addressof(text)))
    attributes = buffer(_OBJECT_ATTRIBUTES.pack(_OBJECT_ATTRIBUTES.size, ctypes.addressof(string)))
    call_native(function, handle := buffer(8), rights, attributes)
    return number(handle)


def give(handle: int, process: int, rights: int) -> None:
    """Give a process a handle of its own, which keeps the object and its name alive."""
    call("DuplicateHandle", OWN_PROCESS, handle, process, buffer(8), rights, False, 0)


def buffer(content: int | bytes) -> Buffer:
    """Return so many zeros, or exactly these bytes."""
    size = content if isinstance(content, int) else len(content)
    return ctypes.create_string_buffer(content if isinstance(content, bytes) else b"", size)


def number(filled: Buffer) -> int:
    return int.from_bytes(filled.raw, "little")


def fetch(function: str, *arguments: Argument) -> int:
    """Return the number that a function writes through its last argument."""
    call(function, *arguments, found := buffer(8))
    return number(found)


def wait(handles: Sequence[int], milliseconds: int = FOR_EVER) -> int | None:
    """Return the index of the first that is signalled, or None if the time runs out."""
    listed = buffer(struct.pack(f"<{len(handles)}Q", *handles))
    result, error = invoke("WaitForMultipleObjects", [len(handles), listed, False, milliseconds])
    if result == TIMED_OUT:
        return None
    if result >= len(handles):
        raise Win32Error("WaitForMultipleObjects", error)
    return result


def close(handle: int) -> None:
    call("CloseHandle", handle)


@contextmanager
def closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        close(handle)


def group_count() -> int:
    return call("GetActiveProcessorGroupCount") & 0xFFFF  # It returns only 16 bits.


def handle_of(descriptor: int) -> int:
    return int(_runtime().get_osfhandle(descriptor))


def descriptor_of(handle: int, flags: int) -> int:
    """The descriptor takes the handle over."""
    return int(_runtime().open_osfhandle(handle, flags))


_windows: Any = ctypes  # Only on Windows does it have what is used here.


def _runtime() -> Any:
    import msvcrt

    return msvcrt


@cache
def _find(function: str) -> Any:
    """Look each up when it is first used, since not every Windows has them all."""
    if struct.calcsize("P") != 8:
        raise CorelotError("corelot needs a 64-bit Python on Windows; install one")
    for library in ("kernel32", "advapi32", "ntdll"):
        if found := getattr(_windows.WinDLL(library, use_last_error=True), function, None):
            found.restype = ctypes.c_uint64 if function in _GIVE_HANDLES else ctypes.c_uint32
            return found
    return None


def _meaning(code: int) -> str:
    words = _windows.FormatError(code).rstrip(". ") if sys.platform == "win32" else "it failed"
    return f"{words} (error {code})"
