"""A command's end of the agent's named pipe."""

import hashlib
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

from corelot.host.windows import security, win32
from corelot.host.windows.win32 import Buffer, Win32Error
from corelot.model.errors import CorelotError

OVERLAPPED, CHUNK = 0x40000000, 65536
ELEVATE = "run this as an administrator, or set CORELOT_HOME"

_READ_AND_WRITE, _OPEN_EXISTING = 0xC0000000, 3
_NO_IMPERSONATION = 0x100000 | 0x10000  # Whoever listens may learn who we are, and no more.
_BROKEN_PIPE, _PIPE_BUSY, _PENDING = 109, 231, 997
_SLICE_MILLISECONDS = 100
_OPERATION = struct.Struct("<24xQ")  # OVERLAPPED, which ends in its event.


def pipe_name(address: Path) -> str:
    """Pipes are not in the file system, so the path of the socket only tells homes apart."""
    # The Store's Python redirects AppData, which shows only once the home has been made.
    digest = hashlib.sha256(os.fsencode(os.path.normcase(address.resolve()))).hexdigest()
    return rf"\\.\pipe\corelot-{digest[:20]}"


class Connection:
    """A command's end of the agent's named pipe."""

    def __init__(self, address: Path, seconds: int) -> None:
        self._pipe = _open(pipe_name(address), seconds)
        # Anyone can create a pipe of that name, but not with us as its owner.
        if security.of_object(self._pipe).owner != security.own_user():
            self.close()
            raise PermissionError

    def exchange(self, request: bytes, seconds: float, on_silence: Callable[[], None]) -> bytes:
        self._transfer("WriteFile", win32.buffer(request), seconds, on_silence)
        answer, chunk = b"", win32.buffer(CHUNK)
        try:
            while True:
                count = self._transfer("ReadFile", chunk, seconds, on_silence)
                answer += chunk.raw[:count]
        except Win32Error as error:
            if error.code != _BROKEN_PIPE:
                raise
        return answer

    def close(self) -> None:
        win32.close(self._pipe)

    def _transfer(
        self, function: str, data: Buffer, seconds: float, on_silence: Callable[[], None]
    ) -> int:
        deadline = time.monotonic() + seconds
        with win32.closing(win32.call("CreateEventW", None, True, False, None)) as done:
            operation, count = win32.buffer(_OPERATION.pack(done)), win32.buffer(4)
            finished, error = win32.invoke(function, [self._pipe, data, len(data), None, operation])
            if not finished and error != _PENDING:
                raise Win32Error(function, error)
            try:
                # In slices, since Python acts on Ctrl-C only between calls.
                while not finished and win32.wait([done], _SLICE_MILLISECONDS) is None:
                    if time.monotonic() > deadline:
                        on_silence()
                        deadline = time.monotonic() + seconds
            except BaseException:  # Windows must be done with the buffers before they are freed.
                win32.invoke("CancelIoEx", [self._pipe, operation])
                win32.invoke("GetOverlappedResult", [self._pipe, operation, count, True])
                raise
            win32.call("GetOverlappedResult", self._pipe, operation, count, True)
        return win32.number(count)


def _open(name: str, seconds: int) -> int:
    deadline, flags = time.monotonic() + seconds, OVERLAPPED | _NO_IMPERSONATION
    while True:
        try:
            return win32.call(
                "CreateFileW", name, _READ_AND_WRITE, 0, None, _OPEN_EXISTING, flags, 0
            )
        except Win32Error as error:
            if error.code == win32.FILE_NOT_FOUND:
                raise FileNotFoundError from None
            if error.code == win32.ACCESS_DENIED:
                if security.is_elevated():
                    raise PermissionError from None
                raise CorelotError(f"the agent is elevated, or another user's; {ELEVATE}") from None
            if error.code != _PIPE_BUSY:
                raise
            if time.monotonic() > deadline:
                raise TimeoutError from None
        win32.invoke("WaitNamedPipeW", [name, _SLICE_MILLISECONDS])
