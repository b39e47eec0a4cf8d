"""A tar archive as a file tree. It is read in memory, and nothing is ever extracted."""

from __future__ import annotations

import io
import tarfile
from dataclasses import dataclass, field

from corelot.formats.topology.sysfs.file_tree import MAX_FILE_BYTES
from corelot.model.errors import InputError

MAX_ENTRIES = 300_000  # A full copy of sysfs has about 140 for each CPU.
MAX_PATH_LENGTH = 1024
MAX_LINKS_FOLLOWED = 16


@dataclass(slots=True)
class _Entry:
    content: memoryview | None = None
    link: list[str] | None = None
    children: dict[str, _Entry] = field(default_factory=dict)


class ArchiveTree:
    """The files of a tar archive, read in memory."""

    live = False

    def __init__(self, tar: bytes, name: str) -> None:
        """Index an archive that is no longer compressed."""
        self._name = name
        self._root = _Entry()
        self._entries = 0
        try:
            self._index(tar)
        except InputError:
            raise
        except Exception as error:  # On a damaged header, tarfile raises more than TarError.
            raise InputError(
                f"{name}: the archive is cut short or damaged ({error}); copy it again"
            ) from error

    def read(self, path: str) -> bytes | None:
        entry = self._find(path)
        if entry is None or entry.content is None:
            return None
        return bytes(entry.content[: MAX_FILE_BYTES + 1])

    def names(self, path: str) -> list[str]:
        entry = self._find(path)
        return sorted(entry.children) if entry else []

    def describe(self, path: str) -> str:
        return f"{self._name}: {path}" if path else self._name

    def _index(self, tar: bytes) -> None:
        if tar.count(b"ustar") > MAX_ENTRIES:  # Each header has it, and tarfile is slow to count.
            raise self._too_many()
        whole = memoryview(tar)
        with tarfile.open(fileobj=io.BytesIO(tar), mode="r:") as archive:
            for member in archive:
                self._add(member, whole)
            # tarfile takes a missing or unreadable header for the end of the archive.
            if not tar.startswith(bytes(tarfile.BLOCKSIZE), archive.offset):
                raise tarfile.ReadError("no end marker")

    def _add(self, member: tarfile.TarInfo, tar: memoryview) -> None:
        self._count_entry()
        too_long = max(len(member.name), len(member.linkname)) > MAX_PATH_LENGTH
        if too_long or not (parts := _parts(member.name)) or ".." in parts:
            return
        *parents, name = parts
        folder = self._root
        for part in parents:
            if part not in folder.children:
                self._count_entry()
                folder.children[part] = _Entry()
            folder = folder.children[part]
        if member.isdir():
            folder.children.setdefault(name, _Entry())
        elif member.issym() and not member.linkname.startswith("/"):
            folder.children[name] = _Entry(link=_parts(member.linkname))
        elif member.islnk() and (original := self._find(member.linkname)):
            folder.children[name] = _Entry(content=original.content)
        elif member.isfile() and member.sparse is None:
            start = member.offset_data
            folder.children[name] = _Entry(content=tar[start : start + member.size])

    def _count_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise self._too_many()

    def _too_many(self) -> InputError:
        return InputError(
            f"{self._name}: the archive has more than {MAX_ENTRIES:,} files and folders; "
            "make a small one with `corelot topology --save FILE`"
        )

    def _find(self, path: str) -> _Entry | None:
        """Walk a path as the kernel would, except that no link leads out of the archive."""
        trail, ahead, links = [self._root], _parts(path)[::-1], 0
        while ahead and trail and links <= MAX_LINKS_FOLLOWED:
            part = ahead.pop()
            if part == "..":
                trail.pop()
            elif (entry := trail[-1].children.get(part)) is None:
                return None
            elif entry.link is None:
                trail.append(entry)
            else:
                ahead += reversed(entry.link)
                links += 1
        return trail[-1] if trail and not ahead else None


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]
