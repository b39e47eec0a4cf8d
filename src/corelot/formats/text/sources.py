"""The bytes of a file or of standard input, and their text."""

import errno
import json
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


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)
