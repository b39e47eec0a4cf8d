"""Append to a log of bounded size. The shim imports this, so it needs no package."""

import errno
import os
from contextlib import suppress

_MOST_UNWRITTEN = 128 << 10
_CHUNK, _KEEP_SIZE = 1 << 20, 1  # The flag FALLOC_FL_KEEP_SIZE.
_DROPPED_PART = 8  # An eighth at a time, so that a full disk does not mean a copy for each line.


class LogWriter:
    """Opens its file for each write, so anyone may delete, move or empty that meanwhile."""

    def __init__(self, path: str, limit: int) -> None:
        self._path, self._older, self._limit = path, f"{path}.1", limit
        self.unwritten = b""
        """The newest output that the disk has refused. The next write tries it again."""

    def create(self) -> None:
        """Make the file, so that `corelot logs` can follow a workload that is silent so far."""
        with suppress(OSError):
            os.close(self._open())

    def write(self, data: bytes = b"") -> None:
        self.unwritten += data
        try:
            while self.unwritten:
                log = self._open()
                try:
                    self._write_some(log)
                finally:
                    os.close(log)
        except OSError:
            self.unwritten = _last_lines(self.unwritten, _MOST_UNWRITTEN)

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            return os.open(self._path, flags, 0o600)
        except FileNotFoundError:
            os.mkdir(os.path.dirname(self._path), 0o700)
            return os.open(self._path, flags, 0o600)

    def _write_some(self, log: int) -> None:
        size, data = os.fstat(log).st_size, self.unwritten
        if len(data) > (room := max(self._limit - size, 0)):
            data = data[: data.rfind(b"\n", 0, room) + 1 or (0 if size else room)]
        if not data:
            os.replace(self._path, self._older)
            return
        try:
            self.unwritten = self.unwritten[os.pwrite(log, data, size) :]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if os.path.exists(self._older):
                os.unlink(self._older)
            elif size:
                self._overwrite_oldest(log, size)
            else:
                raise

    def _overwrite_oldest(self, log: int, size: int) -> None:
        """Make room inside the blocks that the file has. Others would take any that it gave up."""
        data = _last_lines(self.unwritten, size)
        start = max(len(data), size // _DROPPED_PART) if data == self.unwritten else size
        if start < size:  # At the start of a line.
            start += max(os.pread(log, _CHUNK, start - 1).find(b"\n"), 0)
        if start >= size and data == self.unwritten and os.pread(log, 1, size - 1) != b"\n":
            data = data.partition(b"\n")[2] or data  # Its first line began in what is dropped.
        end = 0
        while chunk := os.pread(log, _CHUNK, start + end):
            end += os.pwrite(log, chunk, end)
        os.ftruncate(log, end + os.pwrite(log, data, end))
        self.unwritten = b""
        _keep_blocks(log, size)


def _keep_blocks(log: int, size: int) -> None:
    with suppress(ImportError, AttributeError):
        import ctypes  # Only a full disk is worth its memory.

        ctypes.CDLL(None).fallocate64(log, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def _last_lines(data: bytes, most: int) -> bytes:
    """Return at most so many bytes from the end, from the start of a line if one starts there."""
    if len(data) <= most:
        return data
    return data[data.find(b"\n", -most - 1, -1) + 1 or -most :]
