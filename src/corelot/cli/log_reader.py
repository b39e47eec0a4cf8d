"""Read a log and the one rotated from it, in pieces, so that their size does not matter."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from corelot.agent.process.logs import older

_CHUNK = 1 << 16


class LogReader:
    """Remembers how far it has read. It keeps no file open, which Windows could not rotate."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode: int | None = None
        self._offset = 0

    def past(self, lines: int | None) -> Iterator[bytes]:
        """Give all that there is, or only the last so many lines."""
        with ExitStack() as stack:
            files = self._open(stack)
            sizes = [os.fstat(file.fileno()).st_size for file in files]
            starts = [0] * len(files) if lines is None else _starts(files, sizes, lines)
            for file, start, size in zip(files, starts, sizes, strict=True):
                yield from self._read(file, start, size)

    def appended(self) -> Iterator[bytes]:
        """Give what was written since the last call."""
        with ExitStack() as stack:
            files = self._open(stack)
            found = [os.fstat(file.fileno()) for file in files]
            inodes = [each.st_ino for each in found]
            first = inodes.index(self._inode) if self._inode in inodes else None
            start = 0 if first is None else self._offset
            if first is not None and found[first].st_size < start:
                # It was truncated. If that was a rotation, the rest is in the copy.
                was_copied = first > 0 and found[0].st_size >= start
                first, start = (0, start) if was_copied else (first, 0)
            for file, each in list(zip(files, found, strict=True))[first:]:
                yield from self._read(file, start, each.st_size)
                start = 0

    def _open(self, stack: ExitStack) -> list[BinaryIO]:
        """Return them oldest first. Opened newest first, none is missed during a rotation."""
        files: dict[int, BinaryIO] = {}
        for path in (self._path, older(self._path)):
            with suppress(FileNotFoundError):
                file = stack.enter_context(path.open("rb"))
                files[os.fstat(file.fileno()).st_ino] = file
        return list(files.values())[::-1]

    def _read(self, file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
        self._inode, self._offset = os.fstat(file.fileno()).st_ino, file.seek(start)
        while chunk := file.read(min(_CHUNK, end - self._offset)):
            self._offset += len(chunk)
            yield chunk


def _starts(files: list[BinaryIO], sizes: list[int], lines: int) -> list[int]:
    """Return from where to read each, for the last lines of them all."""
    starts, is_last_byte = list(sizes), True
    for index in reversed(range(len(files))):
        while lines and starts[index]:
            end = starts[index]
            starts[index] = files[index].seek(max(end - _CHUNK, 0))
            chunk = files[index].read(end - starts[index])
            position, is_last_byte = len(chunk) - is_last_byte, False  # That starts no line.
            while lines and (position := chunk.rfind(b"\n", 0, position)) >= 0:
                lines -= 1
            if not lines:
                starts[index] += position + 1
    return starts
