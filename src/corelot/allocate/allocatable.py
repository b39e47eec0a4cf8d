"""What an empty machine can give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from corelot.allocate.cpu_selection import Units
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.node import Offer
from corelot.model.quantity import MILLI
from corelot.model.topology import NumaNode, Topology
from corelot.model.workload import DISK, MEMORY, SLOTS, Request, hugepages_name

UNLIMITED = 1 << 80  # More than any sum of requests, so it needs no special case.
NO_NODE = -1  # Stands for the node of a CPU that the kernel lists under none.

_MOST_CPUS_WITHOUT_RESERVATION = 4
_units_of = lru_cache(maxsize=64)(Units)  # A fleet has many machines, and few models.


@dataclass(frozen=True)
class Cell:
    """What one NUMA node can give."""

    node: NumaNode
    cpus: CpuSet
    """Neither reserved nor isolated by the kernel."""
    amounts: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Capacity:
    topology: Topology
    units: Units
    reserved: CpuSet
    eligible: CpuSet
    """The CPUs for dedicated work and shared pools."""
    cells: Mapping[int, Cell]
    memory_nodes: NodeSet
    amounts: Mapping[str, int]
    offer: Offer
    isolated: CpuSet = EMPTY
    """The CPUs for work that asks for isolated ones."""

    @classmethod
    def of(cls, topology: Topology, offer: Offer) -> Capacity:
        # The kernel does not balance load over isolated CPUs, so they can be in no pool.
        balanced = topology.cpus - topology.isolated
        asked = default_reserved(topology) if offer.reserved_cpus is None else offer.reserved_cpus
        eligible = balanced - asked - offer.elsewhere
        # A kernel without NUMA support still calls its memory node 0.
        nodes = topology.numa or (NumaNode(0, topology.cpus),)
        sizes = _memory_sizes(topology, nodes, offer)
        memory_nodes = [node for node in nodes if sizes[node.id]] or nodes
        kept_back = _split(offer.reserved_memory, memory_nodes)
        cells = {}
        totals: Counter[str] = Counter()
        for node in nodes:
            pages = _hugepages(node, topology, memory_nodes, offer)
            ordinary = sizes[node.id] - sum(pages.values()) - kept_back.get(node.id, 0)
            amounts = {MEMORY: max(ordinary, 0), **pages}
            cells[node.id] = Cell(node, node.cpus & eligible, amounts)
            totals.update(amounts)
        return cls(
            topology=topology,
            units=_units_of(topology),
            reserved=balanced & asked,
            eligible=eligible,
            cells=cells,
            memory_nodes=NodeSet.of(node.id for node in memory_nodes),
            amounts={
                **totals,
                **dict(offer.resources),
                DISK: UNLIMITED if offer.disk is None else offer.disk,
                SLOTS: offer.slots,
            },
            offer=offer,
            isolated=(topology.cpus & topology.isolated) - asked - offer.elsewhere,
        )

    @cached_property
    def among_isolated(self) -> Capacity:
        """The machine as work with `isolated` sees it: those CPUs are the eligible ones."""
        cells = {n: replace(c, cpus=c.node.cpus & self.isolated) for n, c in self.cells.items()}
        return replace(self, eligible=self.isolated, cells=cells)

    def seen_by(self, request: Request) -> Capacity:
        return self.among_isolated if request.isolated else self

    def cpus_on(self, nodes: NodeSet) -> CpuSet:
        return (
            self.cpus_of(nodes.first) if len(nodes) == 1 else CpuSet.union(map(self.cpus_of, nodes))
        )

    def cpus_of(self, node: int) -> CpuSet:
        """Return the eligible CPUs of a NUMA node, or of `NO_NODE`."""
        if node == NO_NODE:
            return self.eligible - CpuSet.union(cell.cpus for cell in self.cells.values())
        return self.cells[node].cpus if node in self.cells else EMPTY

    def millicores_by_node(self, cpus: CpuSet) -> dict[int, int]:
        """Say how much of some eligible CPUs is on each NUMA node that has any."""
        parts, rest = {}, cpus.mask
        for node, cell in self.cells.items():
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


def _memory_sizes(topology: Topology, nodes: Sequence[NumaNode], offer: Offer) -> dict[int, int]:
    if offer.memory is not None:
        return _split(offer.memory, nodes)
    unknown = [node for node in nodes if node.memory is None]
    known = {node.id: node.memory for node in nodes if node.memory is not None}
    if topology.memory is None:
        return known | {node.id: UNLIMITED for node in unknown}
    return known | _split(max(topology.memory - sum(known.values()), 0), unknown)


def _hugepages(
    node: NumaNode, topology: Topology, memory_nodes: Sequence[NumaNode], offer: Offer
) -> dict[str, int]:
    by_node = not offer.hugepages and any(each.hugepages for each in memory_nodes)
    sizes = dict(node.hugepages) if by_node else {}
    if not by_node:
        for page, size in offer.hugepages or topology.hugepages.items():
            sizes[page] = _split(size // page, memory_nodes).get(node.id, 0) * page
    return {hugepages_name(page): size for page, size in sizes.items()}


def _split(amount: int, nodes: Sequence[NumaNode]) -> dict[int, int]:
    return {
        node.id: amount // len(nodes) + (position < amount % len(nodes))
        for position, node in enumerate(nodes)
    }
