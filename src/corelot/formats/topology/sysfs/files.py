"""Find sys/ and proc/ in a file tree, and read the kernel's files as values."""

import posixpath
import re
from collections.abc import Callable
from typing import TypeVar

from corelot.formats.text import sources
from corelot.formats.topology.normalise import errors_at, parse_id, parse_mask, parse_number
from corelot.formats.topology.sysfs.file_tree import MAX_FILE_BYTES, FileTree
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

CPUS = "sys/devices/system/cpu"
UNCORE = f"{CPUS}/intel_uncore_frequency"
NODES = "sys/devices/system/node"
HUGEPAGES = "sys/kernel/mm/hugepages"
MEMINFO = "proc/meminfo"
TSC = "sys/corelot/tsc"  # The kernel has no file for it, so a snapshot brings its own.

# Hybrid Intel chips have a device for each kind of core. Fastest first.
CORE_KINDS = ("sys/devices/cpu_core", "sys/devices/cpu_atom", "sys/devices/cpu_lowpower")

RECAPTURE = "capture the machine again with `corelot topology --save FILE`"

Value = TypeVar("Value")


class SysfsFiles:
    """Paths start with `sys/` or `proc/`, wherever those are in the tree.

    Every file is optional, since kernels differ and CPUs come and go; one that is missing or
    empty reads as None. One that holds nonsense is an InputError.
    """

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        sys = _find_sys(tree)
        self._places = {"sys": sys, "proc": posixpath.join(posixpath.dirname(sys), "proc")}

    def names(self, folder: str) -> list[str]:
        return self._tree.names(self._locate(folder))

    def content(self, path: str) -> bytes | None:
        content = self._tree.read(self._locate(path))
        if content and len(content) > MAX_FILE_BYTES:
            raise InputError(f"{self.describe(path)}: too large for a kernel file; {RECAPTURE}")
        return content

    def text(self, path: str) -> str | None:
        # sysfs claims that every file is a page long, so tar pads them with zeros.
        text = sources.decode((self.content(path) or b"").strip(b"\0"), "replace").strip()
        return None if text in ("", "<unknown>") else text

    def parsed(self, path: str, parse: Callable[[str], Value]) -> Value | None:
        text = self.text(path)
        if text is None:
            return None
        with errors_at(self.describe(path), RECAPTURE):
            return parse(text)

    def number(self, path: str) -> int | None:
        return self.parsed(path, parse_number)

    def cpulist(self, path: str) -> CpuSet | None:
        return self.parsed(path, CpuSet.parse)

    def cpuset(self, folder: str, *names: str) -> CpuSet | None:
        """Read the first of several files. Old kernels have masks and no lists."""
        for name in names:
            parse = CpuSet.parse if name.endswith("list") else parse_mask
            if found := self.parsed(f"{folder}/{name}", parse):
                return found
        return None

    def numbered(self, folder: str, stem: str) -> CpuSet:
        """Return the numbers of a folder's entries, such as 0 and 1 for node0 and node1."""
        pattern = re.compile(f"{stem}([0-9]+)")
        entries = filter(None, map(pattern.fullmatch, self.names(folder)))
        with errors_at(self.describe(folder), RECAPTURE):
            return CpuSet.of(parse_id(entry[1]) for entry in entries)

    def describe(self, path: str) -> str:
        return self._tree.describe(self._locate(path))

    def _locate(self, path: str) -> str:
        top, _, rest = path.partition("/")
        place = self._places[top]
        return f"{place}/{rest}" if place else rest


def _find_sys(tree: FileTree) -> str:
    """Return the path of sys/, which may be the root, or lie inside one wrapping folder."""
    cpus = CPUS.removeprefix("sys/")
    for place in ("sys", ""):
        if tree.names(posixpath.join(place, cpus)):
            return place
    candidates = [place for name in tree.names("") for place in (f"{name}/sys", name)]
    wrapped = [place for place in candidates if tree.names(f"{place}/{cpus}")]
    if not wrapped:
        raise InputError(
            f"{tree.describe('')}: there is no {CPUS} in it; "
            "name the root of a Linux machine, or a snapshot from `corelot topology --save FILE`"
        )
    if len(wrapped) > 1:
        raise InputError(
            f"{tree.describe('')}: it holds {len(wrapped)} machines, such as {wrapped[0]} and "
            f"{wrapped[1]}; name the folder of one"
        )
    return wrapped[0]
