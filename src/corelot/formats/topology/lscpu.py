"""Read a topology from a table of lscpu, `-p` or `-e`, with whichever columns its header names."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from corelot.formats.topology import normalise
from corelot.formats.topology.core_types import find_core_types
from corelot.formats.topology.normalise import errors_at, parse_id, parse_number
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import KHZ_PER_MHZ, Clocks, NumaNode, Scaling, Topology

MAX_LINES, MAX_COLUMNS = 20_000, 64  # lscpu has about 20 columns.

_RUN_AGAIN = "save the whole output of `LC_ALL=C lscpu -p`"
_CACHE = re.compile(r"l([1-9])([di]?)")
_MHZ = re.compile(r"([0-9]{1,6})(?:[.,][0-9]*)?")
_COLUMN = r"(?:[A-Z][A-Z%]+|L[1-9][\w:]*)"
_EXTENDED_HEADER = re.compile(
    rf"^[ \t]*(?=.*\bCPU\b){_COLUMN}(?:[ \t]+{_COLUMN}){{1,{MAX_COLUMNS}}}[ \t]*$", re.MULTILINE
)
_UNKNOWN = ("", "-")
_NO_CORES = "the table has no column CORE, so each CPU counts as a core"


_Lines = Iterable[tuple[str, Callable[[], Mapping[str, str]]]]
"""The place of each CPU's line, and a way to get its known values by column."""


@dataclass(frozen=True)
class _Row:
    cpu: int
    online: bool | None
    core: int | None
    socket: int | None
    node: int | None
    caches: Mapping[int, int]
    """The id of its data or unified cache at each level."""
    min_mhz: int | None
    max_mhz: int | None


def read_lscpu(text: str, name: str) -> Topology:
    """Read the output of `lscpu -p`."""
    _check_length(text, name)
    return _topology(_rows(_parsable_cells(text, name)), name)


def read_extended(text: str, name: str) -> Topology | None:
    """Read the output of `lscpu -e`, if the text has its header."""
    if not (header := _EXTENDED_HEADER.search(text)):
        return None
    _check_length(text, name)
    columns, first = header[0].lower().split(), text.count("\n", 0, header.start()) + 2
    lines = enumerate(text[header.end() :].splitlines()[1:], first)
    table = takewhile(lambda each: not each[1].strip() or each[1].strip()[0].isdigit(), lines)
    cells = (
        (f"{name}:{n}", partial(_cells, columns, line.split())) for n, line in table if line.strip()
    )
    return _topology(_rows(cells), name)


def read_records(records: Sequence[Mapping[str, str]], name: str) -> Topology:
    """Read the entries of `lscpu -e --json`."""
    cells = (
        (f"{name}: cpus[{n}]", partial(_cells, [*map(str.lower, each)], [*each.values()]))
        for n, each in enumerate(records)
    )
    return _topology(_rows(cells), name)


def _topology(listed: Sequence[_Row], name: str) -> Topology:
    rows = _online(listed)
    if not rows:
        raise InputError(f"{name}: it lists no online CPU; {_RUN_AGAIN}")

    cpus = CpuSet.of(row.cpu for row in rows)
    cores = normalise.covering_cores(_cores(rows), cpus)
    sockets = normalise.grouped_by({row.cpu: row.socket for row in rows})
    nodes = normalise.grouped_by({row.cpu: row.node for row in rows if row.node is not None})
    min_mhz = [row.min_mhz for row in rows if row.min_mhz is not None]
    max_mhz = {row.cpu: row.max_mhz for row in rows if row.max_mhz}
    return Topology(
        cpus=cpus,
        cores=cores,
        sockets=normalise.covering_sockets(sockets.values(), cpus),
        llcs=normalise.last_level(_caches(rows)),
        numa=tuple(NumaNode(node, nodes[node]) for node in sorted(nodes)),
        core_types=find_core_types(cores, speeds=[max_mhz]),
        offline=CpuSet.of(row.cpu for row in listed) - cpus,
        mhz=(min(min_mhz), max(max_mhz.values())) if min_mhz and max_mhz else None,
        clocks=_clocks(rows),
        guesses=() if any(row.core is not None for row in rows) else (_NO_CORES,),
    )


def _clocks(rows: Sequence[_Row]) -> Clocks | None:
    """Return the range of each CPU, if they are not all the same."""
    ranges = {
        row.cpu: (row.min_mhz * KHZ_PER_MHZ, row.max_mhz * KHZ_PER_MHZ)
        for row in rows
        if row.min_mhz and row.max_mhz
    }
    scalings = tuple(Scaling(cpus, khz) for khz, cpus in normalise.grouped_by(ranges).items())
    return Clocks(scalings=scalings) if len(scalings) > 1 else None


def _online(rows: Sequence[_Row]) -> list[_Row]:
    if any(row.online is not None for row in rows):
        return [row for row in rows if row.online]
    # Without an Online column, `--all` marks an offline CPU only by giving it no core.
    return [row for row in rows if row.core is not None] or list(rows)


def _cores(rows: Sequence[_Row]) -> list[CpuSet]:
    # Core numbers start again for each kind of core, and with `--physical` for each socket or
    # die. The L2 tells such cores apart. The L1 would too, but some real siblings have one each.
    keys = {
        row.cpu: (row.socket, row.node, row.core, row.caches.get(2, row.caches.get(1)))
        for row in rows
        if row.core is not None
    }
    return list(normalise.grouped_by(keys).values())


def _caches(rows: Sequence[_Row]) -> Iterator[tuple[int, CpuSet]]:
    for level in {level for row in rows for level in row.caches}:
        ids = {row.cpu: row.caches[level] for row in rows if level in row.caches}
        yield from ((level, cpus) for cpus in normalise.grouped_by(ids).values())


def _check_length(text: str, name: str) -> None:
    if max(map(text.count, "\r\n")) > MAX_LINES:
        raise InputError(f"{name}: it has more than {MAX_LINES:,} lines; {_RUN_AGAIN}")


def _rows(lines: _Lines) -> list[_Row]:
    rows: dict[int, _Row] = {}
    for place, cells in lines:
        with errors_at(place, _RUN_AGAIN):
            row = _parse_row(cells())
            if row.cpu in rows:
                raise InputError(f"CPU {row.cpu} is listed twice")
        rows[row.cpu] = row
    return list(rows.values())


def _parsable_cells(text: str, name: str) -> _Lines:
    columns: list[str] = []
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if line.count(",") + line.count(":") >= MAX_COLUMNS:
            raise InputError(f"{name}:{number}: more than {MAX_COLUMNS} columns; {_RUN_AGAIN}")
        if line.startswith("#"):
            words = [word.strip() for word in line.lstrip("#").lower().split(",")]
            if "cpu" in words:
                columns = words
        elif line:
            yield f"{name}:{number}", partial(_cells, columns, [*map(str.strip, line.split(","))])


def _cells(columns: Sequence[str], values: list[str]) -> dict[str, str]:
    """Return the known values of a line by column."""
    if not columns:
        raise InputError("no header with a CPU column, like `# CPU,Core,Socket,Node`, comes first")
    # A CPU that lacks a cache gets no comma for it either.
    caches = [place for place, column in enumerate(columns) if _CACHE.fullmatch(column)]
    missing = len(columns) - len(values)
    if not 0 <= missing <= len(caches):
        raise InputError(f"the header has {len(columns)} columns and this line has {len(values)}")
    for place in caches[len(caches) - missing :]:
        values.insert(place, "")

    cells: dict[str, str] = {}
    for column, value in zip(columns, values, strict=True):
        # Some options put all caches in one column, `L1d:L1i:L2:L3`.
        cells.update(zip(column.split(":"), value.split(":"), strict=False))
    return {column: value for column, value in cells.items() if value not in _UNKNOWN}


def _parse_row(cells: Mapping[str, str]) -> _Row:
    # On Arm machines whose firmware names no sockets, lscpu calls them clusters.
    socket = cells.get("socket", cells.get("cluster"))
    return _Row(
        cpu=parse_id(cells.get("cpu", "")),
        online=cells["online"].lower() not in ("n", "no", "false") if "online" in cells else None,
        core=parse_number(cells["core"]) if "core" in cells else None,
        socket=parse_number(socket) if socket else None,
        node=parse_id(cells["node"]) if "node" in cells else None,
        caches={
            int(cache[1]): parse_number(value)
            for column, value in cells.items()
            if (cache := _CACHE.fullmatch(column)) and cache[2] != "i"
        },
        min_mhz=_parse_mhz(cells["minmhz"]) if "minmhz" in cells else None,
        max_mhz=_parse_mhz(cells["maxmhz"]) if "maxmhz" in cells else None,
    )


def _parse_mhz(text: str) -> int:
    found = _MHZ.fullmatch(text)
    if not found:
        raise InputError(f"{text[:40]!r} is not a clock speed in MHz")
    return int(found[1])
