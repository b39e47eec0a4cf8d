"""Make up a machine that offers what a Node and its zones say is allocatable.

Each zone is a socket. Only our own agent publishes CPU ids and cores. Without those, the CPUs are
numbered zone by zone with siblings adjacent, and a zone's first CPUs are the reserved ones.
"""

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.kubernetes.nodes.nrt import NrtZone
from corelot.formats.kubernetes.resource_list import (
    CPU,
    PODS,
    STORAGE,
    Amounts,
    extended_in,
    hugepages_in,
    is_hugepages,
    page_size,
)
from corelot.model.cpuset import MAX_ID, CpuSet
from corelot.model.node import NodeConfig
from corelot.model.quantity import MILLI, whole_cpus
from corelot.model.topology import Clocks, NumaNode, Scaling, Topology
from corelot.model.workload import MEMORY, hugepages_name

MAX_MILLICORES = (MAX_ID + 1) * MILLI

_KUBELET_MAX_PODS = 110

_Pairs = tuple[tuple[str, int], ...]


@lru_cache(maxsize=REMEMBERED)
def plain_machine(capacity: _Pairs, allocatable: _Pairs) -> tuple[Topology, NodeConfig]:
    has, offered = dict(capacity), dict(allocatable)
    millicores = min(offered.get(CPU, 0), MAX_MILLICORES)
    cpus = whole_cpus(min(max(has.get(CPU, 0), millicores, 1), MAX_MILLICORES))
    reserved, fraction = divmod(cpus * MILLI - millicores, MILLI)
    hugepages = hugepages_in(offered)
    config = replace(
        _common_config(offered),
        reserved_cpus=_run(0, reserved),
        reserved_millicores=fraction,
        hugepages=hugepages,
    )
    if MEMORY in offered:
        # Capacity includes the huge pages, and allocatable memory does not.
        usable = offered[MEMORY] + sum(size for _, size in hugepages)
        memory = max(has.get(MEMORY, 0), usable)
        config = replace(config, memory=memory, reserved_memory=memory - usable)
    return _one_numa_node(cpus), config


@lru_cache(maxsize=REMEMBERED)
def zoned_machine(zones: tuple[NrtZone, ...], allocatable: _Pairs) -> tuple[Topology, NodeConfig]:
    """Each NUMA node offers what its zone does, and the whole no more than the Node."""
    offered = dict(allocatable)
    amounts = _by_zone(zones, offered)
    numa, reserved, first = [], CpuSet(), 0
    cores = _published_cores(zones)
    for zone, own in zip(zones, amounts, strict=True):
        pages = dict(hugepages_in(own))
        memory = own[MEMORY] + sum(pages.values()) if MEMORY in own else None
        cpus = CpuSet.union(zone.cores) if cores else _run(first, zone.cpus)
        numa.append(NumaNode(zone.id, cpus, memory, pages, dict(zone.distances)))
        reserved |= (
            zone.reserved & cpus if cores else _run(first, zone.cpus - whole_cpus(own.get(CPU, 0)))
        )
        first += zone.cpus
    in_zones = {name: sum(own.get(name, 0) for own in amounts) for name in (CPU, MEMORY)}
    on_offer = {name: min(amount, offered.get(name, amount)) for name, amount in in_zones.items()}
    config = replace(
        _common_config(offered),
        reserved_cpus=reserved,
        reserved_millicores=(first - len(reserved)) * MILLI - on_offer[CPU],
        reserved_memory=in_zones[MEMORY] - on_offer[MEMORY],
    )
    return _topology(numa, zones[0].threads, cores), config


def _published_cores(zones: Sequence[NrtZone]) -> tuple[CpuSet, ...]:
    """Return none unless they agree with the amounts."""
    cores = tuple(sorted((core for zone in zones for core in zone.cores if core), key=min))
    agree = all(sum(map(len, zone.cores)) == zone.cpus for zone in zones)
    return cores if agree and len(CpuSet.union(cores)) == sum(map(len, cores)) else ()


def _by_zone(zones: Sequence[NrtZone], offered: Amounts) -> list[dict[str, int]]:
    """Memory is listed only where the kubelet manages it. What is not listed is split evenly."""
    amounts = [dict(zone.allocatable) for zone in zones]
    listed = {name for own in amounts for name in own}
    homes = [own for zone, own in zip(zones, amounts, strict=True) if zone.cpus]
    for name in (MEMORY, *(hugepages_name(page) for page, _ in hugepages_in(offered))):
        if name in offered and name not in listed:
            unit = page_size(name) if is_hugepages(name) else 1
            share, rest = divmod(offered[name] // unit, len(homes))
            for position, own in enumerate(homes):
                own[name] = (share + (position < rest)) * unit
    if MEMORY in offered or MEMORY in listed:
        return [{MEMORY: 0, **own} for own in amounts]
    return amounts


def _common_config(offered: Amounts) -> NodeConfig:
    return NodeConfig(
        disk=offered.get(STORAGE),
        slots=offered.get(PODS, _KUBELET_MAX_PODS),
        resources=extended_in(offered),
    )


@lru_cache(maxsize=256)
def _one_numa_node(cpus: int) -> Topology:
    return _topology([NumaNode(0, _run(0, cpus))])


def _topology(
    numa: Sequence[NumaNode], threads: int = 1, cores: tuple[CpuSet, ...] = ()
) -> Topology:
    cpus = CpuSet.union(node.cpus for node in numa)
    sockets = tuple(node.cpus for node in numa if node.cpus)
    clocks = Clocks(scalings=(Scaling(cpus, None),))  # It may well have cpufreq, but does not say.
    return Topology(
        cpus, cores or _cores(sockets, threads), sockets, numa=tuple(numa), clocks=clocks
    )


@lru_cache(maxsize=256)
def _cores(sockets: tuple[CpuSet, ...], threads: int) -> tuple[CpuSet, ...]:
    return tuple(
        _run(first, min(threads, len(socket))) & socket
        for socket in sockets
        for first in range(socket.first, socket.first + len(socket), threads)
    )


def _run(first: int, count: int) -> CpuSet:
    return CpuSet(((1 << count) - 1) << first)
