"""What an empty machine can give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from corelot.allocate.cpu_selection import TopologyMasks
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.node import NodeConfig
from corelot.model.quantity import MILLI
from corelot.model.topology import NumaNode, Topology
from corelot.model.workload import DISK, MEMORY, SLOTS, Request, hugepages_name

UNLIMITED = 1 << 80  # More than any sum of requests, so it needs no special case.
NO_NODE = -1  # Stands for the node of a CPU that the kernel lists under none.

_MOST_CPUS_WITHOUT_RESERVATION = 4
_masks_of = lru_cache(maxsize=64)(TopologyMasks)  # A cluster has many machines, and few models.


@dataclass(frozen=True)
class NumaAllocatable:
    """What one NUMA node can give."""

    numa_node: NumaNode
    cpus: CpuSet
    """Neither reserved nor isolated by the kernel."""
    amounts: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Allocatable:
    """A machine's CPUs and amounts, less what is reserved."""

    topology: Topology
    masks: TopologyMasks
    reserved: CpuSet
    eligible: CpuSet
    """The CPUs for dedicated work and shared pools."""
    numa: Mapping[int, NumaAllocatable]
    memory_nodes: NumaSet
    amounts: Mapping[str, int]
    node_config: NodeConfig
    isolated: CpuSet = EMPTY
    """The CPUs for work that asks for isolated ones."""

    @classmethod
    def of(cls, topology: Topology, config: NodeConfig) -> Allocatable:
        # The kernel does not balance load over isolated CPUs, so they can be in no pool.
        balanced = topology.cpus - topology.isolated
        if (asked := config.reserved_cpus) is None:
            asked = default_reserved(topology)
        eligible = balanced - asked - config.neighbour_cpus
        # A kernel without NUMA support still calls its memory node 0.
        nodes = topology.numa or (NumaNode(0, topology.cpus),)
        sizes = _memory_sizes(topology, nodes, config)
        memory_nodes = [node for node in nodes if sizes[node.id]] or nodes
        kept_back = _split(config.reserved_memory, memory_nodes)
        cells = {}
        totals: Counter[str] = Counter()
        for node in nodes:
            pages = _hugepages(node, topology, memory_nodes, config)
            ordinary = sizes[node.id] - sum(pages.values()) - kept_back.get(node.id, 0)
            amounts = {MEMORY: max(ordinary, 0), **pages}
            cells[node.id] = NumaAllocatable(node, node.cpus & eligible, amounts)
            totals.update(amounts)
        return cls(
            topology=topology,
            masks=_masks_of(topology),
            reserved=balanced & asked,
            eligible=eligible,
            numa=cells,
            memory_nodes=NumaSet.of(node.id for node in memory_nodes),
            amounts={
                **totals,
                **dict(config.resources),
                DISK: UNLIMITED if config.disk is None else config.disk,
                SLOTS: config.slots,
            },
            node_config=config,
            isolated=(topology.cpus & topology.isolated) - asked - config.neighbour_cpus,
        )

    @cached_property
    def among_isolated(self) -> Allocatable:
        """The machine as work with `isolated` sees it: those CPUs are the eligible ones."""
        cells = {n: replace(c, cpus=c.numa_node.cpus & self.isolated) for n, c in self.numa.items()}
        return replace(self, eligible=self.isolated, numa=cells)

    def seen_by(self, request: Request) -> Allocatable:
        return self.among_isolated if request.isolated else self

    def cpus_on(self, nodes: NumaSet) -> CpuSet:
        if len(nodes) == 1:
            return self.cpus_of(nodes.first)
        return CpuSet.union(map(self.cpus_of, nodes))

    def cpus_of(self, node: int) -> CpuSet:
        """Return the eligible CPUs of a NUMA node, or of `NO_NODE`."""
        if node == NO_NODE:
            return self.eligible - CpuSet.union(cell.cpus for cell in self.numa.values())
        return self.numa[node].cpus if node in self.numa else EMPTY

    def millicores_by_node(self, cpus: CpuSet) -> dict[int, int]:
        """Say how much of some eligible CPUs is on each NUMA node that has any."""
        parts, rest = {}, cpus.mask
        for node, cell in self.numa.items():
            if on_node := cell.cpus.mask & rest:
                parts[node] = on_node.bit_count() * MILLI
                rest ^= on_node
                if not rest:
                    return parts
        return {**parts, NO_NODE: rest.bit_count() * MILLI} if rest else parts


def default_reserved(topology: Topology) -> CpuSet:
    if len(topology.cpus) <= _MOST_CPUS_WITHOUT_RESERVATION:
        return EMPTY
    return next((core for core in topology.cores if core.isdisjoint(topology.isolated)), EMPTY)


def _memory_sizes(
    topology: Topology, nodes: Sequence[NumaNode], config: NodeConfig
) -> dict[int, int]:
    if config.memory is not None:
        return _split(config.memory, nodes)
    unknown = [node for node in nodes if node.memory is None]
    known = {node.id: node.memory for node in nodes if node.memory is not None}
    if topology.memory is None:
        return known | {node.id: UNLIMITED for node in unknown}
    return known | _split(max(topology.memory - sum(known.values()), 0), unknown)


def _hugepages(
    node: NumaNode, topology: Topology, memory_nodes: Sequence[NumaNode], config: NodeConfig
) -> dict[str, int]:
    by_node = not config.hugepages and any(each.hugepages for each in memory_nodes)
    sizes = dict(node.hugepages) if by_node else {}
    if not by_node:
        for page, size in config.hugepages or topology.hugepages.items():
            sizes[page] = _split(size // page, memory_nodes).get(node.id, 0) * page
    return {hugepages_name(page): size for page, size in sizes.items()}


def _split(amount: int, nodes: Sequence[NumaNode]) -> dict[int, int]:
    return {
        node.id: amount // len(nodes) + (position < amount % len(nodes))
        for position, node in enumerate(nodes)
    }
