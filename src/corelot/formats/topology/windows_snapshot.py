"""What Windows says of a machine, as an archive that reads back the same on any system."""

from pathlib import Path
from typing import Annotated

import msgspec

from corelot.formats.topology.normalise import errors_at
from corelot.formats.topology.sysfs.file_tree import MAX_FILE_BYTES, FileTree
from corelot.formats.topology.sysfs.snapshot import save_archive
from corelot.formats.topology.windows import Capture, read_windows
from corelot.model.errors import InputError
from corelot.model.topology import Topology

MAX_PIECES = 64  # The records of 8,192 cores fill about 15.

_RECORDS, _MEMORY = "windows/processors", "windows/memory.json"
_RECAPTURE = "capture it again with `corelot topology --save FILE`"
_Bytes = Annotated[int, msgspec.Meta(ge=0)]


class _Memory(msgspec.Struct):
    total: _Bytes | None = None
    free: dict[int, _Bytes] = {}


def save_capture(capture: Capture, destination: Path) -> None:
    memory = msgspec.json.encode(_Memory(capture.memory, dict(capture.free)))
    # A tree reads only small files, and the records of some hundred cores are more than one.
    pieces = {
        f"{_RECORDS}/{start:09}": capture.records[start : start + MAX_FILE_BYTES]
        for start in range(0, len(capture.records), MAX_FILE_BYTES)
    }
    save_archive({**pieces, _MEMORY: memory}, destination)


def read_capture(tree: FileTree) -> Topology | None:
    """Return None for a tree that is not from Windows."""
    if not (pieces := tree.names(_RECORDS)):
        return None
    if len(pieces) > MAX_PIECES:
        raise InputError(f"{tree.describe(_RECORDS)}: more than {MAX_PIECES} files; {_RECAPTURE}")
    records = b"".join(tree.read(f"{_RECORDS}/{piece}") or b"" for piece in pieces)
    try:
        memory = msgspec.json.decode(tree.read(_MEMORY) or b"{}", type=_Memory)
    except msgspec.DecodeError as error:
        raise InputError(f"{tree.describe(_MEMORY)}: {error}; {_RECAPTURE}") from None
    with errors_at(tree.describe(_RECORDS), _RECAPTURE):
        return read_windows(Capture(records, memory.total, memory.free))
