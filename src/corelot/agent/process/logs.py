"""Read the end of a log, and keep the logs within bounds."""

import errno
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from corelot.host.cli_platform import cli_platform
from corelot.host.launcher import MAX_LOG_BYTES
from corelot.model.quantity import MIB

MOST_OLD_LOGS, MOST_OLD_BYTES = 1000, 1024 * MIB
PRUNE_SECONDS = 30
_TAIL_BYTES = 600


def older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def is_due(path: Path) -> bool:
    return size(path) > MAX_LOG_BYTES


def last_lines(path: Path, start: int, count: int) -> str:
    """Return the last lines past an offset, as one line that is safe to show."""
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(start, size(path) - _TAIL_BYTES))
        lines = log.read(_TAIL_BYTES).decode(errors="replace").splitlines()
        text = " / ".join([line.strip() for line in lines if line.strip()][-count:])
        return "".join(c if c.isprintable() else "?" for c in text)
    return ""


def surplus(folder: Path, known: Container[str]) -> list[Path]:
    """Return logs of forgotten instances: the oldest if too many, the largest if too large."""
    old = []
    for path in folder.iterdir():
        if (instance := instance_of(path)) and instance not in known:
            with suppress(FileNotFoundError):
                old.append((path.stat(), path))
    old.sort(key=lambda each: each[0].st_mtime_ns, reverse=True)
    kept = sorted(old[:MOST_OLD_LOGS], key=lambda each: each[0].st_size)
    dropped, total = old[MOST_OLD_LOGS:], sum(found.st_size for found, _ in kept)
    while total > MOST_OLD_BYTES:
        dropped.append(kept.pop())
        total -= dropped[-1][0].st_size
    return [path for _, path in dropped]


def instance_of(path: Path) -> str:
    return path.name.rpartition(".log")[0]


def rotate(path: Path) -> None:
    """Copy and truncate a log that its writer holds open. The shim rotates its own by renaming.

    A line that is written between the two is lost. With no room for the copy, the newest stay.
    """
    partial = path.with_name(f"{path.name}.new")
    older(path).unlink(missing_ok=True)  # Windows refuses while it is open: fail before truncating.
    try:
        with path.open("r+b") as log:
            try:
                _copy(log, partial)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                return _keep_end(log)
            log.truncate(0)
        partial.replace(older(path))
    finally:
        partial.unlink(missing_ok=True)


def _keep_end(log: BinaryIO) -> None:
    log.seek(-MIB, os.SEEK_END)
    log.readline(MIB // 2)
    end = log.read(MIB)
    log.seek(0)
    log.truncate(log.write(end))


def _copy(log: BinaryIO, path: Path) -> None:
    # Bounded, since a flood could be written as fast as it is copied.
    left = os.fstat(log.fileno()).st_size + MAX_LOG_BYTES
    with open(cli_platform.open_private(path, os.O_WRONLY | os.O_TRUNC), "wb") as copy:
        while left > 0 and (chunk := log.read(MIB)):
            left -= copy.write(chunk)
