"""Read a MACHINE: a shape, or a folder or file whose format is told by its content."""

import importlib
import io
import os
import re
from pathlib import Path

from corelot.formats.text import sources
from corelot.formats.text.json_tree import parse_json_value
from corelot.formats.text.limits import MAX_NUMA_NODES
from corelot.formats.topology.lscpu import read_extended, read_lscpu
from corelot.formats.topology.normalise import errors_at
from corelot.formats.topology.pasted import foreign_format, without_prompts
from corelot.formats.topology.shape import read_shape
from corelot.formats.topology.summaries import (
    facts_in,
    read_lscpu_summary,
    read_numactl,
    split_numactl,
)
from corelot.formats.topology.sysfs.file_tree import FileTree, FolderTree
from corelot.formats.topology.sysfs.topology import read_sysfs
from corelot.formats.topology.windows_snapshot import read_capture
from corelot.model.errors import InputError
from corelot.model.quantity import MIB, format_bytes
from corelot.model.topology import Topology

MAX_INPUT_BYTES = 256 * MIB  # Both as stored and as decompressed.
MAX_TEXT_BYTES = 32 * MIB

_FORMATS = (
    "give a sysfs folder or tar archive, hwloc XML, the output of `LC_ALL=C lscpu -p`, of "
    "`numactl -H` or of `virsh capabilities`, or a shape like 'sockets=2 cores=16 threads=2'"
)
_DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_SHAPE = re.compile(r"[^=/\\]*=[^/\\]*")
_CAPABILITIES_START = re.compile(r"(?:<[?!][^>]*+>\s*+){0,64}+<capabilities\b")
_LSCPU_START = re.compile(r"#|[0-9]+,")
_LSCPU_SUMMARY = re.compile(r"^[ \t]*Thread\(s\) per core:", re.MULTILINE)
_PARSABLE_HEADER = re.compile(r"^# ?CPU,", re.MULTILINE)
_NOT_PARSABLE = re.compile(r"^(?!#|[0-9]+,).+$", re.MULTILINE)
_MOST_PASTED_LINES = 100_000


def read_machine(description: str, *, relative_to: Path | None = None) -> Topology:
    """Return the machine that a shape or a path describes; `-` is standard input.

    A relative path starts from the folder `relative_to`, or else from the working directory.
    Whatever is wrong with the input, the failure is an InputError.
    """
    topology = _read(description, relative_to or Path())
    if len(topology.numa) > MAX_NUMA_NODES:
        raise InputError(
            f"{sources.name_of(description)[:120]}: it has {len(topology.numa):,} NUMA nodes, "
            f"and the most is {MAX_NUMA_NODES:,}"
        )
    return topology


def _read(description: str, folder: Path) -> Topology:
    if not description.strip():
        raise InputError(f"the description of the machine is empty; {_FORMATS}")
    if description == sources.STANDARD_INPUT:
        return _read_file(description)
    path = folder / description
    if _SHAPE.fullmatch(description) and not os.path.exists(path):
        return read_shape(description)
    if os.path.isdir(path):
        return _read_tree(FolderTree(path))
    is_named_dash = str(path) == sources.STANDARD_INPUT  # As ./- is.
    return _read_file(description if is_named_dash else str(path))


def _read_tree(tree: FileTree) -> Topology:
    return read_capture(tree) or read_sysfs(tree)


def _read_file(file: str) -> Topology:
    name = sources.name_of(file)
    try:
        content = sources.load(file, MAX_INPUT_BYTES)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file or folder; {_FORMATS}") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}; check the path and its permissions") from None
    if content is None:
        raise _too_large(name, MAX_INPUT_BYTES)
    if (content := _decompressed(content, name)) is None:
        raise _too_large(f"{name}, decompressed", MAX_INPUT_BYTES)
    return _read_content(content, name)


def _read_content(content: bytes, name: str) -> Topology:
    # tarfile and the XML parser load late, as every command imports this module.
    if content.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        from corelot.formats.topology.sysfs.archive import ArchiveTree

        return _read_tree(ArchiveTree(content, name))

    if len(content) > MAX_TEXT_BYTES:
        raise _too_large(name, MAX_TEXT_BYTES)
    return _read_text(sources.decode(content, "replace"), name)


def _read_text(pasted: str, name: str) -> Topology:
    is_short = max(map(pasted.count, "\r\n")) <= _MOST_PASTED_LINES
    text = without_prompts(pasted) if is_short else pasted
    start = text.lstrip()
    if _CAPABILITIES_START.match(start):
        from corelot.formats.topology.libvirt_capabilities import Capabilities

        return Capabilities(start if start.startswith("<?") else text, name).topology()
    if start.startswith("<") and not foreign_format(start):
        from corelot.formats.topology.hwloc import read_hwloc

        return read_hwloc(start if start.startswith("<?") else text, name)
    if start.startswith("{"):
        from corelot.formats.topology.json_machine import read_json_machine

        with errors_at(name):
            value = parse_json_value(text)
        machine = read_json_machine(value, name)
        return _or_refusal(machine, start, name)
    if not is_short:
        return _or_refusal(
            read_lscpu(text, name) if _LSCPU_START.match(start) else None, start, name
        )
    lscpu, numactl = split_numactl(text)
    has_summary = _LSCPU_SUMMARY.search(lscpu)
    if has_summary and _PARSABLE_HEADER.search(lscpu):  # The table tells more.
        machine = read_lscpu(_NOT_PARSABLE.sub("", lscpu), name)
    elif _LSCPU_START.match(lscpu.lstrip()) and not has_summary and not foreign_format(start):
        machine = read_lscpu(lscpu, name)
    elif not (machine := read_extended(lscpu, name)) and has_summary:
        machine = read_lscpu_summary(facts_in(lscpu), name)
    return read_numactl(numactl, name, machine) if numactl else _or_refusal(machine, start, name)


def _or_refusal(machine: Topology | None, start: str, name: str) -> Topology:
    if machine:
        return machine
    cause = "it is in no format that corelot reads" if start else "it is empty"
    raise InputError(f"{name}: {foreign_format(start) or f'{cause}; {_FORMATS}'}")


def _too_large(name: str, limit: int) -> InputError:
    return InputError(
        f"{name}: it is larger than {format_bytes(limit)}; "
        "make a small snapshot with `corelot topology --save FILE`"
    )


def _decompressed(content: bytes, name: str) -> bytes | None:
    """Undo any compression. None if it expands past the limit, where it is stopped."""
    module = next((m for magic, m in _DECOMPRESSORS.items() if content.startswith(magic)), None)
    if module is None:
        return content
    try:
        with importlib.import_module(module).open(io.BytesIO(content)) as stream:
            return sources.read_at_most(stream, MAX_INPUT_BYTES)
    except ImportError:
        raise InputError(
            f"{name}: this Python has no {module} module; decompress the file first"
        ) from None
    except Exception as error:  # Each module has errors of its own, with no common base.
        raise InputError(f"{name}: it is cut short or damaged ({error}); copy it again") from error
