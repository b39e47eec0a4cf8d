"""Read a topology from the records of Windows' `GetLogicalProcessorInformationEx`."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from corelot.formats.topology import normalise
from corelot.formats.topology.core_types import find_core_types
from corelot.formats.topology.windows_groups import AFFINITY, GROUP_SIZE, cpus_of, unpack_affinities
from corelot.model.cpuset import EMPTY, MAX_ID, CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import NumaNode, Topology

_CORE, _NODE, _CACHE, _PACKAGE, _GROUPS, _NODE_EX = 0, 1, 2, 3, 4, 6
_HEADER = struct.Struct("<II")  # The kind and the size.
_EFFICIENCY_CLASS = struct.Struct("<9xB")
_NODE_NUMBER = struct.Struct("<8xI")
_CACHE_LEVEL_AND_TYPE = struct.Struct("<8xB7xI")
_ACTIVE_GROUPS, _ACTIVE_MASK = struct.Struct("<10xH20x"), struct.Struct("<40xQ")
_COUNT, _CACHE_COUNT = struct.Struct("<30xH"), struct.Struct("<38xH")  # The affinities follow.
_UNIFIED, _DATA = 0, 2


class Capture(NamedTuple):
    """What Windows says of a machine."""

    records: bytes
    memory: int | None = None
    free: Mapping[int, int] = {}
    """Bytes by NUMA node. Empty where Windows does not tell."""


def read_windows(capture: Capture) -> Topology:
    try:
        return _read(capture)
    except struct.error:
        raise InputError("a processor record is cut short") from None


def _read(capture: Capture) -> Topology:
    cores, sockets, caches, active = [], [], [], EMPTY
    nodes: dict[int, CpuSet] = defaultdict(CpuSet)
    classes: dict[int, CpuSet] = defaultdict(CpuSet)
    for kind, record in _records(capture.records):
        if kind == _CORE:
            cores.append(_cpus(record, _COUNT))
            classes[_EFFICIENCY_CLASS.unpack_from(record)[0]] |= cores[-1]
        elif kind == _PACKAGE:
            sockets.append(_cpus(record, _COUNT))
        elif kind in (_NODE, _NODE_EX):
            nodes[_NODE_NUMBER.unpack_from(record)[0]] |= _cpus(record, _COUNT)
        elif kind == _CACHE:
            level, holds = _CACHE_LEVEL_AND_TYPE.unpack_from(record)
            if holds in (_UNIFIED, _DATA):
                caches.append((level, _cpus(record, _CACHE_COUNT)))
        elif kind == _GROUPS:
            active = _active(record)
    if not (cpus := active or CpuSet.union(cores)):
        raise InputError("its processor records name no CPU")
    if max(nodes, default=0) > MAX_ID:
        raise InputError(f"NUMA node {max(nodes)} is beyond the highest, {MAX_ID}")
    all_cores = normalise.covering_cores((core & cpus for core in cores), cpus)
    nodes = nodes or {0: cpus}
    memory = _capacities(capture, dict(sorted(nodes.items())))
    return Topology(
        cpus=cpus,
        cores=all_cores,
        sockets=normalise.covering_sockets((socket & cpus for socket in sockets), cpus),
        llcs=normalise.last_level((level, cache & cpus) for level, cache in caches),
        numa=normalise.disjoint_nodes(NumaNode(n, nodes[n] & cpus, memory.get(n)) for n in nodes),
        core_types=find_core_types(
            all_cores, labelled=[classes[rank] for rank in sorted(classes, reverse=True)]
        ),
        memory=capture.memory,
    )


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(data):
        kind, size = _HEADER.unpack_from(data, start)
        if not _HEADER.size <= size <= len(data) - start:
            raise InputError(f"the processor record at byte {start} claims {size} bytes")
        yield kind, data[start : start + size]
        start += size


def _cpus(record: bytes, count: struct.Struct) -> CpuSet:
    # Before nodes could span groups, the count was a reserved field.
    size = max(count.unpack_from(record)[0], 1) * AFFINITY.size
    [listed] = struct.unpack_from(f"{size}s", record, count.size)
    return _within_range(unpack_affinities(listed))


def _active(record: bytes) -> CpuSet:
    [count] = _ACTIVE_GROUPS.unpack_from(record)
    starts = (_ACTIVE_GROUPS.size + group * _ACTIVE_MASK.size for group in range(count))
    return _within_range(list(enumerate(_ACTIVE_MASK.unpack_from(record, at)[0] for at in starts)))


def _within_range(masks: list[tuple[int, int]]) -> CpuSet:
    for group, _ in masks:
        if group > MAX_ID // GROUP_SIZE:
            raise InputError(f"processor group {group} is beyond the highest CPU id, {MAX_ID}")
    return cpus_of(masks)


def _capacities(capture: Capture, nodes: Mapping[int, CpuSet]) -> dict[int, int]:
    """Windows tells only what is free on a node, and that leaves out even the standby cache.

    So the total is split evenly, except that a node has at least what is free on it, and one
    with neither CPUs nor anything free is taken to have no memory.
    """
    if capture.memory is None:
        return {}
    free = {node: capture.free.get(node, 1) for node in nodes}
    sharing = sorted((n for n in nodes if free[n] or nodes[n]), key=lambda n: -free[n])
    capacities, left = dict.fromkeys(nodes, 0), capture.memory
    for done, node in enumerate(sharing):
        capacities[node] = min(max(free[node], left // (len(sharing) - done)), left)
        left -= capacities[node]
    return capacities
