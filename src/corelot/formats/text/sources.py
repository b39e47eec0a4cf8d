"""The bytes of a file or of standard input, and the encoding of their text."""

import codecs
import errno
import sys
from typing import IO

from corelot.model.quantity import MIB

STANDARD_INPUT = "-"


def name_of(file: str) -> str:
    return "standard input" if file == STANDARD_INPUT else file


def load(file: str, limit: int) -> bytes | None:
    """Return None if it is longer than `limit`. Any failure is an OSError."""
    if file == STANDARD_INPUT:
        if sys.stdin is None:
            raise OSError(errno.EBADF, "It is closed")
        return read_at_most(sys.stdin.buffer, limit)
    try:
        with open(file, "rb") as stream:
            return read_at_most(stream, limit)
    except ValueError:  # No file can have such a name.
        raise FileNotFoundError(errno.ENOENT, "No such file or directory") from None


def read_at_most(stream: IO[bytes], limit: int) -> bytes | None:
    # One read of `limit` bytes would reserve them all, however short the stream.
    pieces, size = [], 0
    while size <= limit and (piece := stream.read(MIB)):
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces) if size <= limit else None


def encoding_of(content: bytes) -> str:
    # PowerShell's `>` writes UTF-16. With no byte order mark, the first character gives it
    # away, since every format starts with ASCII.
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if content[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if content[1:2] == b"\0" else "utf-8-sig"
