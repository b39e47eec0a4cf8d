"""What an empty machine can give."""

from __future__ import annotations

from collections import Counter, defaultdict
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
    amounts: dict[str, int]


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
    """The nodes with RAM to give."""
    any_memory: NumaSet
    """Those and the nodes of GPUs. Their drivers fail in a cpuset that lacks them."""
    reserved_memory: int
    amounts: dict[str, int]
    node_config: NodeConfig
    isolated: CpuSet = EMPTY
    """The CPUs for work that asks for isolated ones."""
    memoryless: CpuSet = EMPTY
    """The CPUs whose own NUMA node has no RAM to give."""

    @classmethod
    def of(cls, topology: Topology, config: NodeConfig) -> Allocatable:
        # The kernel does not balance load over isolated CPUs, so they can be in no pool.
        balanced = topology.cpus - topology.isolated
        if (asked := config.reserved_cpus) is None:
            asked = default_reserved(topology)
        eligible = balanced - asked - config.neighbour_cpus
        nodes, sizes = _nodes_of(topology), memory_sizes(topology, config)
        kept_back = _kept_back(topology, sizes, config)
        memory_nodes = [node for node in nodes if sizes[node.id] > kept_back.get(node.id, 0)]
        memory_nodes = memory_nodes or list(nodes)
        room = {node.id: sizes[node.id] - kept_back.get(node.id, 0) for node in memory_nodes}
        cells, hugepages = {}, _hugepages(topology, memory_nodes, config, room)
        if isinstance(config.reserved_memory, int):
            left = {
                node: max(each - sum(hugepages[node].values()), 0) for node, each in room.items()
            }
            kept_back |= _evenly_within(config.reserved_memory, left)
        totals: Counter[str] = Counter()
        for node in nodes:
            pages = hugepages[node.id]
            ordinary = sizes[node.id] - sum(pages.values()) - kept_back.get(node.id, 0)
            amounts = {MEMORY: max(ordinary, 0), **pages}
            totals.update(amounts)
            amounts |= {name: count for at, name, count in config.numa_resources if at == node.id}
            cells[node.id] = NumaAllocatable(node, node.cpus & eligible, amounts)
        with_ram = NumaSet.of(node.id for node in memory_nodes)
        return cls(
            topology=topology,
            masks=_masks_of(topology),
            reserved=balanced & asked,
            eligible=eligible,
            numa=cells,
            memory_nodes=with_ram,
            any_memory=with_ram | NumaSet.of(node for node in topology.gpu_nodes if sizes[node]),
            reserved_memory=sum(kept_back.get(node, 0) for node in with_ram),
            amounts={
                **totals,
                **dict(config.resources),
                DISK: UNLIMITED if config.disk is None else config.disk,
                SLOTS: config.slots,
            },
            node_config=config,
            isolated=(topology.cpus & topology.isolated) - asked - config.neighbour_cpus,
            memoryless=CpuSet.union(node.cpus for node in nodes if node.id not in with_ram),
        )

    @cached_property
    def among_isolated(self) -> Allocatable:
        """The machine as work with `isolated` sees it: those CPUs are the eligible ones."""
        cells = {n: replace(c, cpus=c.numa_node.cpus & self.isolated) for n, c in self.numa.items()}
        return replace(self, eligible=self.isolated, numa=cells)

    @cached_property
    def cpuless_nodes(self) -> NumaSet:
        return NumaSet.of(node for node, cell in self.numa.items() if not cell.numa_node.cpus)

    def seen_by(self, request: Request) -> Allocatable:
        return self.among_isolated if request.isolated else self

    def numa_amounts(self, request: Request) -> dict[str, int]:
        """Return what bound work takes from its NUMA nodes: memory, and devices where known."""
        if not (request.resources and self.node_config.numa_resources):
            return request.numa_amounts
        by_node = {name for _, name, _ in self.node_config.numa_resources}
        return request.numa_amounts | {name: n for name, n in request.resources if name in by_node}

    def cpuset_mems(self, nodes: NumaSet) -> NumaSet:
        """Work that may use all RAM may use the memory of GPUs too."""
        return self.any_memory if nodes == self.memory_nodes else nodes

    def distance(self, one: int, other: int) -> int:
        return self.topology.distance(self.numa[one].numa_node, self.numa[other].numa_node)

    def cpus_on(self, nodes: NumaSet) -> CpuSet:
        if nodes.mask.bit_count() == 1:
            return self.cpus_of(nodes.mask.bit_length() - 1)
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


def in_proportion(amount: int, weights: Mapping[int, int]) -> dict[int, int]:
    """Split an amount over NUMA nodes. Those that get nothing are left out."""
    parts, left = {}, sum(weight for weight in weights.values() if weight > 0)
    for node, weight in weights.items():
        if weight > 0 and amount:
            parts[node] = -(-amount * weight // left)
            amount, left = amount - parts[node], left - weight
    return parts


def _nodes_of(topology: Topology) -> Sequence[NumaNode]:
    """A kernel without NUMA support still calls its memory node 0."""
    return topology.numa or (NumaNode(0, topology.cpus),)


def memory_sizes(topology: Topology, config: NodeConfig) -> dict[int, int]:
    """A `memory` that is given is all the RAM, and keeps the machine's proportions."""
    nodes = _nodes_of(topology)
    sizes = {node.id: node.memory or 0 for node in nodes}
    ram = [node for node in nodes if node.id not in topology.gpu_nodes]
    unknown = [node for node in ram if node.memory is None]
    if config.memory is not None:
        known = {node.id: node.memory for node in ram if node.memory}
        if unknown or not known:
            known = _evenly([node for node in ram if node.memory != 0] or ram)
        return sizes | in_proportion(config.memory, known)
    if topology.memory is None:
        return sizes | {node.id: UNLIMITED for node in unknown}
    return sizes | in_proportion(max(topology.memory - sum(sizes.values()), 0), _evenly(unknown))


def _kept_back(topology: Topology, sizes: Mapping[int, int], config: NodeConfig) -> dict[int, int]:
    """Return what is reserved of particular nodes: by default, all of a GPU's."""
    stated = () if isinstance(config.reserved_memory, int) else config.reserved_memory
    return {node: sizes[node] for node in topology.gpu_nodes} | dict(stated)


def _hugepages(
    topology: Topology,
    memory_nodes: Sequence[NumaNode],
    config: NodeConfig,
    room: Mapping[int, int],
) -> defaultdict[int, dict[str, int]]:
    """Return the bytes of each size of page, by NUMA node."""
    found: defaultdict[int, dict[str, int]] = defaultdict(dict)
    if not config.hugepages and any(each.hugepages for each in memory_nodes):
        for node in memory_nodes:
            found[node.id] = {hugepages_name(page): size for page, size in node.hugepages.items()}
        return found
    for page, size in config.hugepages or topology.hugepages.items():
        left = {node: max(whole - sum(found[node].values()), 0) for node, whole in room.items()}
        counts = _evenly_within(size // page, {node: each // page for node, each in left.items()})
        for node in _nodes_of(topology):
            found[node.id][hugepages_name(page)] = counts.get(node.id, 0) * page
    return found


def _evenly_within(amount: int, room: Mapping[int, int]) -> dict[int, int]:
    """Split an amount evenly, but pass on to the other nodes what a small one cannot hold."""
    parts = in_proportion(amount, dict.fromkeys(room, 1))
    full = {node: room[node] for node, part in parts.items() if part > room[node]}
    if not full or len(full) == len(room):
        return parts
    others = {node: each for node, each in room.items() if node not in full}
    return full | _evenly_within(amount - sum(full.values()), others)


def _evenly(nodes: Sequence[NumaNode]) -> dict[int, int]:
    return {node.id: 1 for node in nodes}
