"""Build a regular machine from a shape such as `sockets=2 numa=2 cores=16 threads=2`."""

import re
from collections.abc import Sequence

from corelot.formats.topology.normalise import errors_at
from corelot.formats.topology.windows_groups import GROUP_SIZE
from corelot.model.cpuset import MAX_ID, CpuSet
from corelot.model.errors import InputError, suggest
from corelot.model.topology import NumaNode, Topology

KEYS = ("sockets", "numa", "cores", "threads", "llcs", "mhz", "groups")
MAX_GROUPS = (MAX_ID + 1) // GROUP_SIZE

_MAY_BE_ZERO = ("numa", "llcs")
_COUNT = re.compile(r"[0-9]{1,9}")
_MHZ_RANGE = re.compile(r"([0-9]{1,5})-([0-9]{1,5})")


def read_shape(text: str) -> Topology:
    with errors_at(f"the shape {text[:120]!r}"):
        settings = _parse_settings(text)
        mhz = _parse_mhz(settings.pop("mhz")) if "mhz" in settings else None
        counts = {key: _parse_count(key, value) for key, value in settings.items()}
        return _build(counts, mhz)


def _parse_settings(text: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in "=".join(side.strip() for side in text.split("=")).replace(",", " ").split():
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"{word[:40]!r} is not key=value; write a shape like 'cores=8 numa=2'")
        if key not in KEYS:
            raise InputError(f"unknown key {key[:40]!r}; {suggest(key, KEYS)}")
        if key in settings:
            raise InputError(f"{key} is given twice; keep one")
        settings[key] = value
    return settings


def _parse_count(key: str, text: str) -> int:
    least = 0 if key in _MAY_BE_ZERO else 1
    if not _COUNT.fullmatch(text) or int(text) < least:
        raise InputError(f"{key}={text[:40]} is not a count; write a whole number from {least} up")
    return int(text)


def _parse_mhz(text: str) -> tuple[int, int]:
    found = _MHZ_RANGE.fullmatch(text)
    if not found or not 0 < int(found[1]) <= int(found[2]):
        raise InputError(
            f"mhz={text[:40]} is not a range in MHz; write the lowest and the highest clock "
            "speed, like mhz=1200-3600"
        )
    return int(found[1]), int(found[2])


def _build(counts: dict[str, int], mhz: tuple[int, int] | None) -> Topology:
    sockets, threads = counts.get("sockets", 1), counts.get("threads", 1)
    nodes, llcs = counts.get("numa", sockets), counts.get("llcs", sockets)
    core_count = sockets * counts.get("cores", 1)
    if core_count * threads > MAX_ID + 1:
        raise InputError(
            f"it has {core_count * threads} CPUs and the most is {MAX_ID + 1}; "
            "note that cores is per socket, and threads per core"
        )

    # Either may split a socket, but only a NUMA node may span several.
    within_sockets = [sockets * parts for parts in _divisors(core_count // sockets)]
    layout = f"{core_count} cores in {sockets} socket{'s' if sockets > 1 else ''}"
    if nodes:
        _check_division("numa", nodes, _divisors(sockets) + within_sockets, layout)
    if llcs:
        _check_division("llcs", llcs, within_sockets, layout)
    if "groups" in counts:
        _check_groups(counts["groups"], core_count, threads)
        cores = _windows_cores(core_count, threads, counts["groups"])
    else:
        cores = _linux_cores(core_count, threads)

    return Topology(
        cpus=CpuSet.union(cores),
        cores=cores,
        sockets=_divide(cores, sockets),
        llcs=_divide(cores, llcs),
        numa=tuple(NumaNode(node, cpus) for node, cpus in enumerate(_divide(cores, nodes))),
        mhz=mhz,
    )


def _check_division(key: str, count: int, possible: Sequence[int], what: str) -> None:
    if count not in possible:
        raise InputError(
            f"{key}={count} does not divide {what} evenly; it counts the whole machine, "
            f"so try {_nearest(key, count, possible)}"
        )


def _check_groups(groups: int, core_count: int, threads: int) -> None:
    possible = [
        count
        for count in _divisors(core_count)
        if count <= MAX_GROUPS and core_count // count * threads <= GROUP_SIZE
    ]
    if groups not in possible:
        remedy = f"try {_nearest('groups', groups, possible)}" if possible else "change cores"
        raise InputError(
            f"groups={groups} does not divide {core_count * threads} CPUs into equal groups of "
            f"whole cores, at most {MAX_GROUPS} groups of at most {GROUP_SIZE} CPUs; {remedy}"
        )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _nearest(key: str, count: int, possible: Sequence[int]) -> str:
    below = [each for each in possible if each < count][-1:]
    above = [each for each in possible if each > count][:1]
    return " or ".join(f"{key}={each}" for each in below + above)


def _linux_cores(count: int, threads: int) -> tuple[CpuSet, ...]:
    """Number all first threads, then all second threads."""
    return tuple(CpuSet.of(range(core, count * threads, count)) for core in range(count))


def _windows_cores(count: int, threads: int, groups: int) -> tuple[CpuSet, ...]:
    """Number siblings side by side, and start each group at a multiple of 64."""
    firsts = (
        group * GROUP_SIZE + core * threads
        for group in range(groups)
        for core in range(count // groups)
    )
    return tuple(CpuSet.of(range(first, first + threads)) for first in firsts)


def _divide(cores: Sequence[CpuSet], parts: int) -> tuple[CpuSet, ...]:
    size = len(cores) // parts if parts else 0
    return tuple(CpuSet.union(cores[part * size : (part + 1) * size]) for part in range(parts))
