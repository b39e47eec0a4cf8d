"""Read-only trees of small files: what the sysfs reader needs of a folder or an archive."""

import os
import stat
from pathlib import Path
from typing import Protocol

from corelot.model.errors import InputError

MAX_FILE_BYTES = 128 << 10  # A sysfs file holds a page at most, and a page is up to 64 KiB.


class FileTree(Protocol):
    """Paths are relative to the root, with `/` between their parts. Links are followed."""

    live: bool
    """Whether these are the running kernel's files, which may change between two reads."""

    def read(self, path: str) -> bytes | None:
        """Return a file, cut off just past MAX_FILE_BYTES, or None if there is none."""

    def names(self, path: str) -> list[str]:
        """Return the sorted names in a folder; none if there is no such folder."""

    def describe(self, path: str) -> str:
        """Return how a message names a path."""


class FolderTree:
    """The files beneath a folder."""

    def __init__(self, folder: Path) -> None:
        real = Path(os.path.realpath(folder))
        # Given sys/ itself, start above it, where proc/ is.
        is_sys = real.name == "sys" and os.path.isdir(real / "devices")
        self._root = str(real.parent if is_sys else folder)
        self.live = real in (Path("/"), Path("/sys"))

    def read(self, path: str) -> bytes | None:
        file = os.path.join(self._root, path)
        try:
            if not stat.S_ISREG(os.stat(file).st_mode):
                return None  # Opening a pipe would wait for ever.
            with open(file, "rb") as stream:
                return stream.read(MAX_FILE_BYTES + 1)
        except PermissionError:
            if self.live:
                return None  # Sandboxes hide parts of sysfs, and the rest is still of use.
            raise InputError(f"{file}: permission denied; make it readable") from None
        except OSError:
            # Besides vanishing, the files of a CPU that goes offline fail with ENODEV or EBUSY.
            return None

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(os.path.join(self._root, path)))
        except OSError:
            return []

    def describe(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._root, path))
